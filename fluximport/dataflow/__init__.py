"""Reading a JAX program. Only this package knows the names and parameters of primitives.

There is one graph (`graph.py`), whose nodes other packages know only by their `Kind` (`primitives.py`). One walk
(`walking.py`) enters a jaxpr's calls, loops, branches and `shard_map`s, and builds that graph in three ways:

- `outline.py` has one turn of each loop, and only shapes. The layout checks read it through `uses.py`.
- `unrolled.py` has every turn and every device (`shards.py`), and runs in NumPy (`execution.py`). Discovery reads it.
- `evaluation.py` runs the program on the model's own devices, after `widening.py` has made it float32. That is for
  verification, and `source_lines.py` leads from a node back to the user's code.

There is one way to follow axes. `links.py` says where each operation takes the axes of its operands, and `factors.py`
moves labels along those links. Each of these modules follows its own labels:

- `views.py`: which part of a leaf an array is.
- `uses.py`: which axes of a leaf a product sums over, and which meet a feature map.
- `feature_maps.py` and `shuffles.py`: positions and channels, starting from what `channels.py` finds.
- `features.py`: how a layer's outputs are divided into heads and rotary pairs.

`products.py`, `attention.py` and `low_rank.py` recognise matrix products, attention with its head size, and LoRA.
`stated_settings.py` finds epsilons and the form of GELU.
"""
