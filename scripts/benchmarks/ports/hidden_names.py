"""A blueprint of a Flax model in which no name says anything, so that only values can place its weights."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import fluximport as fx

# Without vowels, and without the letters that stand for queries, keys and values.
LETTERS = "bcdfghjlmnprstxz"


def hide(name: str) -> str:
    """The name with each word replaced by letters that mean nothing. Numbers stay, since they count the layers."""

    def replacement(word: re.Match[str]) -> str:
        digest = hashlib.sha256(word[0].encode()).digest()
        return "".join(LETTERS[byte % len(LETTERS)] for byte in digest[:6])

    return re.sub(r"[A-Za-z][A-Za-z_]*", replacement, name)


def with_hidden_names(tree: Any) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    return {hide(name): with_hidden_names(child) for name, child in tree.items()}


def with_names_of(original: Any, hidden: Any) -> Any:
    """The leaves of the hidden tree, under the names of the original one."""
    if not isinstance(original, Mapping):
        return hidden
    return {name: with_names_of(child, hidden[hide(name)]) for name, child in original.items()}


def hidden_blueprint(shapes: Any, inputs: Mapping[str, Any], forward: Callable[..., Any]) -> Any:
    """The blueprint of `forward(params=..., **inputs)`, where `shapes` has the shapes of the parameters."""

    def call(hidden: Any, inputs: Mapping[str, Any]) -> Any:
        return forward(params=with_names_of(shapes, hidden), **inputs)

    return fx.blueprint(with_hidden_names(shapes), dict(inputs), call=call)
