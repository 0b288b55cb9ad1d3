"""Sampling of counterfactuals: conditional draws, adaptive draw counts, generator rollouts and coalitions."""
