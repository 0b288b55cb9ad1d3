"""Finding, training and pairing models."""
