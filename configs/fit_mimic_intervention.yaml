# FIT on the intervention task of MIMIC-III or MIMIC-IV. Name the folder with --data.root.
data:
  class_path: MIMIC
  init_args: {task: intervention}
