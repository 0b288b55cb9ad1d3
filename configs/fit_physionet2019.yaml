# FIT on PhysioNet Challenge 2019. Set --data.root to its directory.
data:
  class_path: PhysioNet2019
