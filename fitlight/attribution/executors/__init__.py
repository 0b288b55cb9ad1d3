"""One executor for each model type. An executor validates the model and evaluates its counterfactuals."""
