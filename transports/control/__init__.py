"""The control channel over ZMQ: one inbox, and a bounded outbox for each peer.

With a secret, connections use CURVE, with one key pair that every node derives from it.
"""
