"""The forward pass of a model over a batch, and the scheduler that divides the work on it."""
