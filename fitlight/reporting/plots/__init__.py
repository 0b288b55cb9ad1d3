"""Matplotlib figures of results and of generators."""
