"""Implementations of recurrent layers and conditional sampling, behind one protocol."""
