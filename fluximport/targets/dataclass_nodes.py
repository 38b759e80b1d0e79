"""Treating a dataclass of arrays as a pytree, without registering the user's class with JAX."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
from jax.tree_util import GetAttrKey

from fluximport.targets.leaves import holds_arrays, is_array


@jax.tree_util.register_pytree_with_keys_class
class _DataclassNode:
    """Stands in for an instance of `cls`."""

    def __init__(self, cls: type, attributes: dict[str, Any]) -> None:
        self.cls, self.attributes = cls, attributes

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], Any]:
        children = [(GetAttrKey(name), value) for name, value in self.attributes.items()]
        return children, (self.cls, tuple(self.attributes))

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[Any]) -> "_DataclassNode":
        return cls(static[0], dict(zip(static[1], values, strict=True)))


def to_nodes(tree: Any) -> Any:
    """The tree with a stand-in for each unregistered dataclass that holds arrays. It is `tree` if there is none."""
    leaves, layout = jax.tree.flatten(tree)
    nodes = list(map(_node, leaves))
    return jax.tree.unflatten(layout, nodes) if any(isinstance(node, _DataclassNode) for node in nodes) else tree


def _node(leaf: Any) -> Any:
    if not dataclasses.is_dataclass(type(leaf)) or is_array(leaf):
        return leaf
    names = [*(field.name for field in dataclasses.fields(leaf)), *getattr(leaf, "__dict__", ())]
    node = _DataclassNode(type(leaf), {name: to_nodes(getattr(leaf, name)) for name in names if hasattr(leaf, name)})
    return node if holds_arrays(node) else leaf


def from_nodes(tree: Any) -> Any:
    """The opposite of `to_nodes`. No constructor runs, as it might change the arrays."""

    def instance(node: Any) -> Any:
        if not isinstance(node, _DataclassNode):
            return node
        made: Any = object.__new__(node.cls)
        for name, value in node.attributes.items():
            object.__setattr__(made, name, from_nodes(value))
        return made

    return jax.tree.map(instance, tree, is_leaf=lambda node: isinstance(node, _DataclassNode))
