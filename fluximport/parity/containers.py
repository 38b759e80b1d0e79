"""The containers that a model returns, in one plain form that needs none of the model's classes.

A tuple, a list and a named tuple stay what they are. A dict, a dataclass or any other object becomes `Fields`.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fluximport.patterns import join

Key = str | int


class Fields(dict[Key, Any]):
    """Named values that can be read as `fields["logits"]`, `fields.logits` or `fields[0]`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the output has no field {name!r}, only {list(self)}")
        return self[name]

    def __missing__(self, key: Key) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def is_container(node: Any) -> bool:
    return isinstance(node, dict | list | tuple)


def children_of(container: Any) -> dict[Key, Any]:
    """A plain container's entries, by name if they have names, and else by position."""
    if isinstance(container, dict):
        return dict(container)
    return dict(zip(getattr(container, "_fields", range(len(container))), container, strict=True))


def leaves_in(node: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf in plain containers, with its dotted place, such as `hidden_states.2`."""
    if is_container(node):
        for key, child in children_of(node).items():
            yield from leaves_in(child, join(place, str(key)))
    elif node is not None:
        yield place, node


def named_tuple(fields: Mapping[Key, Any]) -> tuple[Any, ...]:
    kind = collections.namedtuple("Output", [str(name) for name in fields], rename=True)  # type: ignore[misc]
    return kind(*fields.values())


def as_plain(
    node: Any,
    convert: Callable[[str, Any], Any],
    is_leaf: Callable[[Any], bool],
    entries_of: Callable[[Any], Mapping[Key, Any]],
) -> Any:
    """Rebuild `node` in plain containers, with `convert(place, leaf)` for each leaf.

    Whatever holds no leaf, such as a text or a function, becomes None, or is left out if it has a name.
    """

    def rebuild(node: Any, place: str, parents: tuple[int, ...]) -> Any:
        if is_leaf(node):
            return convert(place, node)
        if id(node) in parents:
            return None
        children = {
            key: rebuild(child, join(place, str(key)), (*parents, id(node))) for key, child in entries_of(node).items()
        }
        if isinstance(node, list):
            return list(children.values())
        if isinstance(node, tuple):
            return named_tuple(children) if hasattr(node, "_fields") else tuple(children.values())
        return Fields({key: child for key, child in children.items() if child is not None}) or None

    return rebuild(node, "", ())


def entries_in(node: Any) -> dict[Key, Any]:
    """What any container or object holds."""
    if isinstance(node, Mapping):
        return {key if isinstance(key, int) else str(key): child for key, child in node.items()}
    if isinstance(node, list | tuple):
        return children_of(node)
    if callable(node):
        return {}
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    # Such as a cache or a distribution. Its numbers are settings, and are no outputs.
    attributes = getattr(node, "__dict__", {})
    return {
        name: value
        for name, value in attributes.items()
        if not name.startswith("_") and not isinstance(value, int | float)
    }
