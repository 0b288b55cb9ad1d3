# The paper's mortality GRU (its Table 7), for MIMIC-III or MIMIC-IV.
data:
  class_path: MIMIC
  init_args: {task: mortality, batch_size: 100}
model:
  class_path: BlackBox
  init_args: {cell: gru, hidden_size: 150, dropout: 0.5, learning_rate: 0.001, weight_decay: 0}
trainer: {max_epochs: 80}
