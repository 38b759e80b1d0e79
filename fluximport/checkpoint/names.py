"""Giving a tree's tensors flat dotted names, and narrowing those.

In the file `{"epoch": 7, "state_dict": {"module._orig_mod.encoder.fc.weight": ...}}`, the one tensor is called:

    module._orig_mod.encoder.fc.weight   its original name, inside the chosen dict
    encoder.fc.weight                    its name, without what DataParallel and torch.compile added
    fc.weight                            its name after select="encoder"

What is not a weight, here `{"epoch": 7}`, becomes the checkpoint's extras.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fluximport.checkpoint.weights import Path, children, is_optimizer_state
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor
from fluximport.text import listing

Axes = Mapping[str, int | None]
"""For patterns of names, the axis on which tensor-parallel parts cut those tensors."""

_WRAPPER_SEGMENTS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
_PARALLEL = "module."
_NOTHING: Any = object()


class NamedTensor(NamedTuple):
    name: str
    original: str
    """The name inside the chosen dict, before anything was dropped from it."""
    tensor: LazyTensor
    kept: str | None = None
    """For a tied name that the file dropped, the original name of the tensor that it kept."""


def split(tree: Any, path: Path, *, raw: bool) -> tuple[list[NamedTensor], dict[Any, Any]]:
    """The named tensors under `path`, and the rest of the tree."""
    if isinstance(tree, LazyTensor):
        return [NamedTensor("tensor", "tensor", tree)], {}
    if not isinstance(tree, dict | list | tuple):
        return [], {"value": tree}
    if not path:
        entries, rest = _flatten(tree, raw)
        entries = entries if raw else _without_parallel_prefix(entries)
        return entries, {} if rest is _NOTHING else dict(children(rest))
    entries, inner = split(tree[path[0]], path[1:], raw=raw)
    extras = dict(children(tree)) | {path[0]: inner}
    if not inner:
        del extras[path[0]]
    return entries, extras


def _flatten(node: Any, raw: bool) -> tuple[list[NamedTensor], Any]:
    """The tensors under a node with dotted names, and what is left of the node without them, or `_NOTHING`."""
    entries = []
    rest = {}
    for key, child in children(node):
        if isinstance(child, LazyTensor):
            original = str(key)
            entries.append(NamedTensor(original if raw else unwrapped(original), original, child))
        elif not isinstance(child, dict | list | tuple) or (not raw and is_optimizer_state(key, child)):
            rest[key] = child
        else:
            inner, left = _flatten(child, raw)
            prefix = f"{key}." if raw else unwrapped(f"{key}.")
            entries += [NamedTensor(prefix + name, f"{key}.{original}", tensor) for name, original, tensor, _ in inner]
            if left is not _NOTHING:
                rest[key] = left
    if not entries:
        return [], node
    # A dict under the key "module" is not a state dict whose names were all prefixed.
    if not raw and isinstance(node, dict) and "module" not in node:
        entries = _without_parallel_prefix(entries)
    return entries, rest or _NOTHING


def unwrapped(name: str) -> str:
    """The name without the segments that wrappers such as torch.compile and FSDP add."""
    return _WRAPPER_SEGMENTS.sub("", name) if "_mod" in name else name


def _without_parallel_prefix(entries: list[NamedTensor]) -> list[NamedTensor]:
    """Drop `module.` as many times as it leads every name."""
    length = 0
    while entries and all(entry.name.startswith(_PARALLEL, length) for entry in entries):
        length += len(_PARALLEL)
    return [entry._replace(name=entry.name[length:]) for entry in entries] if length else entries


def with_ties(entries: list[NamedTensor], metadata: dict[str, str]) -> list[NamedTensor]:
    """Add the names that `save_model` dropped, which it records among the user's own metadata."""
    if not metadata:
        return entries
    originals = {entry.original: entry for entry in entries}
    taken = {entry.name for entry in entries}
    ties = []
    for dropped, kept in metadata.items():
        if kept in originals and dropped not in originals and dropped != "format":
            entry = originals[kept]
            lead = unwrapped(kept).removesuffix(entry.name)
            name = dropped if entry.name == kept else unwrapped(dropped).removeprefix(lead)
            if name not in taken:
                taken.add(name)
                ties.append(NamedTensor(name, dropped, entry.tensor, kept))
    return entries + ties


def select_subtree(entries: list[NamedTensor], select: str) -> list[NamedTensor]:
    """The entries whose names lie under `select`, without that prefix."""
    prefix = _as_named(select.removesuffix(".") + ".", entries)
    kept = [e._replace(name=e.name[len(prefix) :]) for e in entries if e.name.startswith(prefix)]
    if not kept:
        starts = list(dict.fromkeys(entry.name.partition(".")[0] for entry in entries))
        found = f"The names start with {listing(starts, 12)}." if starts else "It holds no tensors."
        raise Refusal(f"select={select!r} matches no subtree. {found}")
    # A tied name whose twin is outside the subtree is now the only way to that tensor.
    originals = {entry.original for entry in kept}
    return [entry if entry.kept in originals else entry._replace(kept=None) for entry in kept]


def without_prefix(entries: list[NamedTensor], prefix: str) -> list[NamedTensor]:
    """Drop a prefix from the names that have it.

    A prefix that ends in a letter or digit is a whole segment, so `encoder` leaves `encoder_ema.x` alone.
    """
    prefix = _as_named(prefix + "." if prefix[-1].isalnum() else prefix, entries)
    return [entry._replace(name=entry.name.removeprefix(prefix)) for entry in entries]


def _as_named(prefix: str, entries: list[NamedTensor]) -> str:
    """Accept a prefix that is spelt as in the file, with wrapper segments that the names have lost."""
    if not any(entry.name.startswith(prefix) for entry in entries):
        for entry in entries:
            if entry.original.startswith(prefix) and entry.name.endswith(rest := entry.original[len(prefix) :]):
                return entry.name.removesuffix(rest)
    return prefix


def by_name(entries: Iterable[NamedTensor]) -> dict[str, NamedTensor]:
    """The entries by name. Two entries of one name are refused."""
    result: dict[str, NamedTensor] = {}
    for entry in entries:
        if (first := result.setdefault(entry.name, entry)) is not entry:
            raise Refusal(f"the names {first.original} and {entry.original} collide as {entry.name}")
    return result


def replaced(entries: list[NamedTensor], changes: Mapping[str, NamedTensor | None]) -> list[NamedTensor]:
    """Replace or drop entries by name, in their order, and add the new ones. A tie to a changed tensor ends."""
    changed = {entry.original for entry in entries if entry.name in changes}
    result = {entry.name: entry._replace(kept=None) if entry.kept in changed else entry for entry in entries}
    return [entry for entry in {**result, **changes}.values() if entry is not None]
