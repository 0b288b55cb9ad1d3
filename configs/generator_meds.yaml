# A mixture generator for a MEDS task.
data:
  class_path: MEDS
  init_args: {batch_size: 32}
model:
  class_path: Generator
  init_args: {kind: mixture}
trainer: {max_epochs: 30}
