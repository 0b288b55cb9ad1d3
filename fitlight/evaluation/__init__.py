"""Evaluating attributions: against ground truth, by perturbing the inputs, and by randomising the model."""
