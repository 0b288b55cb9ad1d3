# FIT on your own data. Set --data.path, and for a table also --data.id and --data.time.
data:
  class_path: Table
