"""Atomic writes, file locks, HDF5 files and tensor files."""
