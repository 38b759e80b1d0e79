"""Putting computed tensors in the place of stored ones."""

from collections.abc import Mapping

from fluximport.checkpoint.names import NamedTensor
from fluximport.tensors import LazyTensor


def beside(entry: NamedTensor, name: str, tensor: LazyTensor) -> NamedTensor:
    """A new entry in the module of `entry`, whose original name has the same prefix and wrapper segments."""
    module = name[: name.rfind(".") + 1]
    leaf = entry.name.removeprefix(module)
    original = entry.original.removesuffix(leaf) + name.removeprefix(module) if entry.original.endswith(leaf) else name
    return NamedTensor(name, original, tensor)


def replaced(entries: list[NamedTensor], changes: Mapping[str, NamedTensor | None]) -> list[NamedTensor]:
    """Replace or drop entries by name, in their order, and add the new ones. A tie to a changed tensor ends."""
    changed = {entry.original for entry in entries if entry.name in changes}
    result = {entry.name: entry._replace(kept=None) if entry.kept in changed else entry for entry in entries}
    return [entry for entry in {**result, **changes}.values() if entry is not None]
