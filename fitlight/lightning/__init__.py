"""The LightningModules that are trained, those whose `predict_step` explains, and the callbacks."""
