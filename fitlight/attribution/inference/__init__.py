"""Calling a user's model: its inference context, its signature, its outputs and its checks."""
