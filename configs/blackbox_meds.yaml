# A GRU for a MEDS task.
data:
  class_path: MEDS
  init_args: {batch_size: 32}
model:
  class_path: BlackBox
  init_args: {cell: gru, hidden_size: 64, dropout: 0.3, learning_rate: 0.003}
trainer: {max_epochs: 50}
