# Boosted trees that learn a rule on Challenge 2012. They require LightGBM.
data:
  class_path: KnownCauses
  init_args: {batch_size: 50}
model:
  class_path: Trees
trainer: {max_epochs: 1, limit_train_batches: 1, gradient_clip_val: 0}
