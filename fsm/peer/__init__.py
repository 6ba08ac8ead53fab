"""Which peers are alive, and telling the entities that depend on them."""
