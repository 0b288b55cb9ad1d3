# A mixture generator for PhysioNet Challenge 2012.
data:
  class_path: PhysioNet2012
  init_args: {batch_size: 25}
model:
  class_path: Generator
  init_args: {kind: mixture, optimizer: muon, schedule: linear, learning_rate: 0.017}
trainer: {max_epochs: 3}
