# A GRU that learns a rule on Challenge 2012.
data:
  class_path: KnownCauses
  init_args: {batch_size: 50}
model:
  class_path: BlackBox
  init_args: {cell: gru, hidden_size: 64, dropout: 0, batch_norm: false, reads_mask: true, learning_rate: 0.005}
trainer: {max_epochs: 30}
