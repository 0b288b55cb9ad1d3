# A mixture generator for your own data.
data:
  class_path: Table
  init_args: {batch_size: 32}
model:
  class_path: Generator
  init_args: {kind: mixture}
trainer: {max_epochs: 30}
