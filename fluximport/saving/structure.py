"""The record of a tree's structure that is saved beside its arrays.

A node is `{"dict" | "frozen_dict": [[key, node], ...]}`, `{"list" | "tuple": [node, ...]}` or `null`. A leaf is
`"array"`, `"int"`, `"float"`, `"bool"` or `{"random_key": implementation}`, and its array is stored under its path.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax

from fluximport.dependencies import explaining_imports
from fluximport.errors import CheckpointError, RuleError
from fluximport.formats.safetensors import PARAMS_FORMAT
from fluximport.targets.flax_types import loaded_classes
from fluximport.targets.leaves import is_array, is_scalar, require_no_weights
from fluximport.targets.trees import Keys, as_tree, is_box, is_random_key, key_of, path_of

VERSION = 1
SCALARS: dict[str, type] = {"bool": bool, "int": int, "float": float}


def flatten(params: Any) -> tuple[Any, dict[str, Any]]:
    """The structure of a model or any other pytree, and its arrays by path.

    `{"fc": [array, 0.5]}` gives `{"dict": [["fc", {"list": ["array", "float"]}]]}`, and the paths `fc/0` and `fc/1`.
    """
    leaves: dict[str, Any] = {}
    return _describe(as_tree(params), (), leaves, in_model=False), leaves


def _describe(node: Any, keys: Keys, leaves: dict[str, Any], *, in_model: bool) -> Any:
    """The record of one node, whose leaves are added to `leaves`. `in_model` says that it lies inside a module."""
    if is_box(node) and len(inside := jax.tree.leaves(node)) <= 1:
        node = inside[0] if inside else None
    if node is None:
        return None
    children, layout = jax.tree.flatten_with_path(node, lambda child: child is not node)
    if jax.tree_util.treedef_is_leaf(layout) and children:
        return _describe_leaf(node, keys, leaves, in_model=in_model)
    if is_box(node):
        return _describe(children[0][1], keys, leaves, in_model=in_model)

    in_model = in_model or not isinstance(node, Mapping | list | tuple)
    items = []
    for path, child in children:
        key = _checked_key(key_of(path[0]), keys)
        items.append([key, _describe(child, (*keys, key), leaves, in_model=in_model)])
    if type(node) in (list, tuple):
        return {type(node).__name__: [record for _, record in items]}
    if isinstance(node, loaded_classes("flax.core", "FrozenDict")):
        return {"frozen_dict": items}
    return {"dict": items}


def _describe_leaf(leaf: Any, keys: Keys, leaves: dict[str, Any], *, in_model: bool) -> Any:
    if not keys:
        raise RuleError("parameters are a tree, not one array")
    path = path_of(keys)
    is_value = is_array(leaf) or is_scalar(leaf)
    if not is_value and (in_model or callable(leaf)):
        require_no_weights(leaf, path)
        # A function or a setting belongs to the model's code, and `like=` brings it back.
        return None
    if path in leaves:
        raise RuleError(f"two leaves have the path {path!r}")

    if is_random_key(leaf):
        leaves[path] = jax.random.key_data(leaf)
        return {"random_key": str(jax.random.key_impl(leaf))}
    leaves[path] = leaf
    return type(leaf).__name__ if type(leaf) in SCALARS.values() else "array"


def _checked_key(key: Any, parent: Keys) -> str | int:
    if not isinstance(key, str | int):
        raise RuleError(f"the key {key!r} under {path_of(parent)!r} cannot be saved: keys are strings or integers")
    return key


def unflatten(structure: Any, leaf: Callable[[str, Any], Any], keys: Keys = (), *, freeze: bool = True) -> Any:
    """Build the tree, calling `leaf(path, record)` for each leaf."""
    match structure:
        case None:
            return None
        case {"dict": items} | {"frozen_dict": items}:
            tree = {key: unflatten(child, leaf, (*keys, key), freeze=freeze) for key, child in items}
            return _frozen(tree) if freeze and "frozen_dict" in structure else tree
        case {"list": items} | {"tuple": items}:
            children = [unflatten(child, leaf, (*keys, at), freeze=freeze) for at, child in enumerate(items)]
            return children if "list" in structure else tuple(children)
    return leaf(path_of(keys), structure)


def _frozen(tree: dict[Any, Any]) -> Any:
    with explaining_imports():
        from flax.core import FrozenDict
    return FrozenDict(tree)


def to_metadata(structure: Any) -> dict[str, str]:
    return {
        "format": PARAMS_FORMAT,
        "format_version": str(VERSION),
        "structure": json.dumps(structure, separators=(",", ":")),
    }


def from_metadata(metadata: Mapping[str, Any], source: str, paths: set[str]) -> Any:
    """The structure that `save_params` recorded, or None for a file that something else wrote."""
    if metadata.get("format") != PARAMS_FORMAT:
        return None
    if metadata.get("format_version") != str(VERSION):
        raise CheckpointError(
            f"{source}: its parameter format is version {metadata.get('format_version')!r}, and this fluximport "
            f"reads version {VERSION}. Upgrade fluximport."
        )
    recorded: set[str] = set()
    try:
        structure = json.loads(metadata["structure"])
        unflatten(structure, lambda path, _: recorded.add(path))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{source}: the record of its structure is damaged ({error!r})") from error
    if recorded != paths:
        raise CheckpointError(f"{source}: its arrays differ from its recorded structure at {min(recorded ^ paths)!r}")
    return structure
