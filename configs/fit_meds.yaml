# FIT on a MEDS task. Set --data.root to the data set directory, and --data.labels to the task.
data:
  class_path: MEDS
