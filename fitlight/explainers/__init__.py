"""The public explainers. They accept tensors or a data set, and return a result."""
