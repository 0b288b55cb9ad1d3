# A mixture generator with the hyperparameters of the paper's Table 8, for MIMIC-III or MIMIC-IV.
data:
  class_path: MIMIC
  init_args: {task: intervention, batch_size: 100}
model:
  class_path: Generator
  init_args: {hidden_size: 80, decoder_size: 300, batch_norm: true, learning_rate: 0.0001, weight_decay: 0}
trainer: {max_epochs: 150}
