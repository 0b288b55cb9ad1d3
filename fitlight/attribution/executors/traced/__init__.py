"""Linear-time counterfactuals of an unmodified causal module: "the shortcut" of docs/method.md.

`tracer` records one forward pass as a graph of ATen operations. The rule of each operation (`rules`) infers which axes
of its result index series and time (`layout`), and builds a function that recomputes the changed steps from the
recorded earlier ones. Those functions form a `Program`. `length_check` verifies that it holds for every prefix length,
and `executor` compares its outputs with the model's.
"""
