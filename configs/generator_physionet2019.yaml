# A mixture generator for PhysioNet Challenge 2019.
data:
  class_path: PhysioNet2019
  init_args: {batch_size: 50}
model:
  class_path: Generator
  init_args: {kind: mixture}
trainer: {max_epochs: 15}
