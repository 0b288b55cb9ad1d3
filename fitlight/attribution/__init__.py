"""Tensors in, scores out. Nothing here imports Lightning, DuckDB or h5py."""
