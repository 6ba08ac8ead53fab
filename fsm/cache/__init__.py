"""Which KV blocks are free, taken or cached, for live and simulated engines alike."""
