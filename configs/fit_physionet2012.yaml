# FIT on PhysioNet Challenge 2012. Set --data.root to its directory.
data:
  class_path: PhysioNet2012
  init_args: {batch_size: 400}
