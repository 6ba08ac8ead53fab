"""The engine at work: its lock, its driver, its log and its messages. Nothing here is held by users."""
