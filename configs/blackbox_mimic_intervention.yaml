# The paper's intervention LSTM (its Table 7), for MIMIC-III or MIMIC-IV.
data:
  class_path: MIMIC
  init_args: {task: intervention, batch_size: 256}
model:
  class_path: BlackBox
  init_args: {cell: lstm, layers: 2, hidden_size: 128, dropout: 0.4, learning_rate: 0.001, weight_decay: 0.0001}
trainer: {max_epochs: 30}
