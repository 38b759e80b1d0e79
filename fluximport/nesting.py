"""Building a tree of dicts from its leaves."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any


def nest(items: Iterable[tuple[Sequence[Hashable], Any]]) -> dict[Any, Any]:
    """Nested dicts from `(keys, leaf)` pairs."""
    root: dict[Any, Any] = {}
    for keys, leaf in items:
        node = root
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = leaf
    return root
