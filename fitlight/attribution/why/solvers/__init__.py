"""Solvers that divide the change of a prediction among the inputs that changed."""
