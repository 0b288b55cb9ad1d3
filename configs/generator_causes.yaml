# A mixture generator for Challenge 2012, labelled by a rule.
data:
  class_path: KnownCauses
  init_args: {batch_size: 50}
model:
  class_path: Generator
  init_args: {kind: mixture}
trainer: {max_epochs: 15}
