"""What all of the objects that users hold are built from."""
