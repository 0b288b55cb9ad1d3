"""Statistics over all series of a result."""
