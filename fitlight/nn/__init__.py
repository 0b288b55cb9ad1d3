"""Plain PyTorch networks whose sizes are constructor arguments, and the `Forecaster` protocol."""
