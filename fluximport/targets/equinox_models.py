"""What is particular to Equinox. It is never imported here: a model can only be one of its if the user did that."""

import sys
from collections.abc import Iterator
from typing import Any

import jax

from fluximport.rules.model import Path
from fluximport.targets.target import Parts
from fluximport.targets.trees import key_of


def for_inference(model: Any) -> Any:
    """A copy with dropout off and batch statistics fixed."""
    equinox = sys.modules.get("equinox")
    return equinox.nn.inference_mode(model) if equinox and next(_modules(model), None) else model


def _modules(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each Equinox module inside `tree`, outer ones first."""
    base = sys.modules["equinox"].Module
    if isinstance(tree, base):
        yield path, tree
    for keys, node in jax.tree.leaves_with_path(tree, lambda node: node is not tree and isinstance(node, base)):
        if isinstance(node, base):
            yield from _modules(node, (*path, *(str(key_of(key)) for key in keys)))


def describe_modules(parts: Parts) -> None:
    """Note in `parts` the Equinox layers of its tree, if it has any."""
    if "equinox" in sys.modules and next(_modules(parts.tree), None):
        parts.layers, parts.has_settings = {}, True
