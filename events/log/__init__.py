"""The stores that hold a log."""
