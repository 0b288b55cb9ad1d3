"""Additive attribution of the change of a prediction between two steps."""
