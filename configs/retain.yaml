# RETAIN, for State or for any data set selected with --data.
data:
  class_path: State
model:
  class_path: Retain
trainer: {max_epochs: 25}
