"""Checks of a cohort: label leakage, and compatibility with the training data of existing models."""
