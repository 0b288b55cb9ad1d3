# FIT on a YAIB or ricu cohort. Set --data.root to its directory.
data:
  class_path: YAIB
