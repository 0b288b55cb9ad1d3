# A sepsis GRU for PhysioNet Challenge 2019.
data:
  class_path: PhysioNet2019
model:
  class_path: BlackBox
  init_args: {cell: gru, hidden_size: 64, dropout: 0.5, learning_rate: 0.002, reads_mask: true}
trainer: {max_epochs: 20}
