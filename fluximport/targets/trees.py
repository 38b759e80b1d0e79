"""Walking a pytree by path, with Flax's boxes counted as part of the leaf."""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey, SequenceKey

from fluximport.targets.dataclass_nodes import to_nodes
from fluximport.targets.flax_types import is_nnx, loaded_classes
from fluximport.targets.keras_names import is_keras, tree_of

Keys = tuple[Hashable, ...]


class Entry(NamedTuple):
    keys: Keys
    leaf: Any
    box: Any
    """The `nnx.Variable` or linen metadata box around the leaf, or None."""

    @property
    def path(self) -> str:
        return path_of(self.keys)


def path_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def is_box(node: Any) -> bool:
    return _is_box_type(node.__class__)


# NNX's instance checks run in Python, and would dominate a walk of a large tree.
@lru_cache(maxsize=256)
def _is_box_type(cls: type) -> bool:
    boxes = (*loaded_classes("flax.nnx", "Variable"), *loaded_classes("flax.core.meta", "AxisMetadata"))
    return issubclass(cls, boxes)


def is_random_key(leaf: Any) -> bool:
    dtype = None if isinstance(leaf, type) else getattr(leaf, "dtype", None)
    return dtype is not None and not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def key_of(entry: Any) -> Any:
    if isinstance(entry, GetAttrKey):
        return entry.name
    if isinstance(entry, SequenceKey):
        return entry.idx
    if hasattr(entry, "key"):
        return entry.key
    # JAX allows any hashable as a key. One that only wraps a name or a number stands for that.
    fields = list(getattr(entry, "__dict__", {}).values())
    if len(fields) == 1 and isinstance(fields[0], str | int):
        return fields[0]
    return re.sub(r"\W+", "_", str(entry)).strip("_")


def entries_of(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Entry]:
    """The tree's leaves, in the order of `jax.tree.leaves`."""
    entries = []
    for path, node in jax.tree.leaves_with_path(tree, lambda n: is_box(n) or (is_leaf is not None and is_leaf(n))):
        keys = tuple(map(key_of, path))
        if not is_box(node):
            entries.append(Entry(keys, node, None))
            continue
        inside = jax.tree.leaves_with_path(node, is_leaf)
        for inner_path, leaf in inside:
            entries.append(Entry(keys + tuple(map(key_of, inner_path[1:] if len(inside) > 1 else ())), leaf, node))
    return entries


def as_tree(params: Any) -> Any:
    """Any model as a pytree, which for an NNX module is its state, and for a Keras model its weights."""
    if is_keras(params, "Layer"):
        return tree_of(params)
    if is_nnx(params, "Pytree"):
        from flax import nnx

        return nnx.state(params)
    return to_nodes(params)
