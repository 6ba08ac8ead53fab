"""The coordinator, its routers and its workers, and the requests between them."""
