"""What is particular to Equinox. It is never imported here: a model can only be one of its if the user did that."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from fluximport.rules.layers.kind import describe
from fluximport.rules.model import Path
from fluximport.targets.target import Parts
from fluximport.targets.trees import entries_of, key_of

_BATCH_NORM_STATE = {
    "ema_state_index": ("mean", "var"),
    "batch_state_index": ("mean", "var"),
    "ema_first_time_index": ("progress",),
    "batch_counter": ("progress",),
}


def for_inference(model: Any) -> Any:
    """A copy with dropout off and batch statistics fixed."""
    equinox = sys.modules.get("equinox")
    return equinox.nn.inference_mode(model) if equinox and next(_nodes(model, equinox.Module), None) else model


def _nodes(tree: Any, cls: type, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each instance of `cls` in `tree`, outer ones first."""
    if isinstance(tree, cls):
        yield path, tree
    for keys, node in jax.tree.leaves_with_path(tree, lambda node: node is not tree and isinstance(node, cls)):
        if isinstance(node, cls):
            yield from _nodes(node, cls, (*path, *(str(key_of(key)) for key in keys)))


def _paths(tree: Any, path: Path) -> list[Path]:
    return [(*path, *map(str, entry.keys)) for entry in entries_of(tree)]


def describe_modules(parts: Parts) -> None:
    """Note in `parts` the Equinox layers of its tree, if it has any, and whose state each leaf of a `State` is."""
    equinox, tree = sys.modules.get("equinox"), parts.tree
    if equinox is None or not (modules := dict(_nodes(tree, equinox.Module))):
        return
    # The pair from `make_with_state` stands for its model, so that PyTorch's names need no prefix.
    is_pair = isinstance(tree, tuple) and len(tree) == 2 and isinstance(tree[1], equinox.nn.State)
    start = int(is_pair)
    parts.has_settings = True
    parts.layers = {path[start:]: layer for path, module in modules.items() if (layer := describe(module))}
    if is_pair:
        parts.places.update({path: path[start:] for path in _paths(tree[0], ("0",))})
    _describe_state(parts, modules, start)


def _describe_state(parts: Parts, modules: Mapping[Path, Any], start: int) -> None:
    """State is optional, apart from a batch norm's statistics, which rules find below that norm."""
    equinox = sys.modules["equinox"]
    in_states: dict[Any, list[Path]] = {}
    for path, state in _nodes(parts.tree, equinox.nn.State):
        values, markers = state.tree_flatten()
        for number, marker in enumerate(markers):
            in_states[marker] = _paths(values[number], (*path, str(number)))
    for path, index in modules.items():
        if not isinstance(index, equinox.nn.StateIndex):
            continue
        initial = _paths(index.init, (*path, "init"))
        leaves = in_states.get(index.marker, initial)
        parts.optional.update(initial, leaves)
        if path and isinstance(modules.get(path[:-1]), equinox.nn.BatchNorm):
            for leaf, name in zip(leaves, _BATCH_NORM_STATE[path[-1]], strict=False):
                parts.places[leaf] = (*path[start:-1], name)
                if name != "progress":
                    parts.optional.discard(leaf)
