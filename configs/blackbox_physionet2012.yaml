# The paper's mortality GRU (its Table 7), for PhysioNet Challenge 2012. It also reads the observation mask.
data:
  class_path: PhysioNet2012
model:
  class_path: BlackBox
  init_args:
    {cell: gru, hidden_size: 150, dropout: 0.5, reads_mask: true,
     optimizer: adamw, schedule: linear, learning_rate: 0.004, weight_decay: 0.1}
trainer: {max_epochs: 5}
