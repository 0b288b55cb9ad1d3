# FIT on the State simulator, with the paper's reference.
data:
  class_path: State
model: {reference: previous}
