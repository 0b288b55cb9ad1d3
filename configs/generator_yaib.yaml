# A mixture generator for a YAIB cohort.
data:
  class_path: YAIB
  init_args: {batch_size: 32}
model:
  class_path: Generator
  init_args: {kind: mixture}
trainer: {max_epochs: 30}
