# FIT on the mortality task of MIMIC-III or MIMIC-IV. Set --data.root to its directory.
data:
  class_path: MIMIC
  init_args: {task: mortality}
