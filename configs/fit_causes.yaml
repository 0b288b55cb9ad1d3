# Challenge 2012, labelled by a rule. Set --data.root to its directory, and --data.rule to the rule.
data:
  class_path: KnownCauses
