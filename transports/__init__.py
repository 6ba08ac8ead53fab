"""What moves: the control channel and the plugins that carry blocks."""
