"""Bounds on what a file may ask for. Each is far above real checkpoints, and is in docs/reference/files.md."""

HEADER_BYTES = 100_000_000
"""A safetensors header, a shard index or a zip directory."""
TEXT_BYTES = 256 << 20
"""A pickle apart from its arrays' data; and again all the names and text that it unfolds to."""
PICKLE_STEPS = 1 << 24
OBJECTS = 4_000_000
"""In one pickle or JSON document."""
CONTAINERS = 1_000_000
ITEMS = 8_000_000
"""The containers and tensors in the tree that a pickle unfolds to, and all the items in those."""
REPEATS = 400_000
REPEAT_RATIO = 32
"""Items reached again, through a container that is referenced more than once, may number `REPEATS` plus this
many times the others."""
CHUNKS = 4_000_000
METADATA_FACTOR = 8
"""The `.metadata` of a distributed checkpoint grows with the number of ranks, so it may have this many times
the instructions and objects of another pickle."""
TAR_HEADERS = 4096
BUNDLED_FILES = 64
"""The PyTorch files in a Stable-Baselines3 zip."""
DEPTH = 200
RANK = 32
INTEGER_BYTES = 1024
EXPANSION_BYTES = 1 << 30
EXPANSION_RATIO = 64
"""Together, a checkpoint's tensors may take `EXPANSION_BYTES` plus this many times the size of its files."""
