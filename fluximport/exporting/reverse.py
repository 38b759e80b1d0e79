"""Running a matching backwards, lazily."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any

import numpy as np

from fluximport.errors import Problem, unsuited
from fluximport.exporting.shared_bytes import SharedBytes
from fluximport.rules.engine.agreement import are_equal
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import Copier, LazyTensor, is_floating
from fluximport.tensors.duplicates import find_duplicates
from fluximport.text import listing, printable

_SLAB_ELEMENTS = 1 << 22


class _TiedTensors(MutableMapping[str, LazyTensor]):
    """A state dict in which the names of a tied group are one entry."""

    def __init__(self, tensors: Mapping[str, LazyTensor], leaders: Mapping[str, str]) -> None:
        self._base = tensors
        self._leaders = leaders
        self.changed: dict[str, LazyTensor] = {}

    def __getitem__(self, name: str) -> LazyTensor:
        return self.changed.get(self._leaders[name]) or self._base[name]

    def __setitem__(self, name: str, tensor: LazyTensor) -> None:
        self.changed[self._leaders[name]] = tensor

    def __delitem__(self, name: str) -> None:
        del self.changed[self._leaders[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)


def reverse(matching: Matching, leaves: Mapping[Slot, LazyTensor]) -> tuple[dict[str, LazyTensor], list[Problem]]:
    """The tensors that must change for an import to give `leaves`, not yet cast, and what stands in the way."""
    template = matching.tensors
    groups = matching.tied_groups()
    leaders = {name: group[0] for group in groups for name in group}
    state = _TiedTensors(template, leaders)
    writes: list[tuple[str, Value, LazyTensor]] = [
        (leaf.path, value, leaves[leaf.slot])
        for leaf in matching.leaves
        for value in (leaf.value, *leaf.twins)
        if leaf.slot in leaves and leaf.slot is not None
    ]
    problems = []
    for path, value, tensor in writes:
        try:
            value.put(tensor, state)
        except Mismatch as mismatch:
            problems.append(unsuited(path, str(mismatch)))
    if not problems:
        views = SharedBytes({group[0]: template[group[0]] for group in groups})
        writers = Counter(leaders[name] for _, value, _ in writes for name in value.sources())
        tied = {group[0] for group in groups if len(group) > 1} | {leaders[s] for s in matching.state.tied_sources}
        contested = {leader: [leader] for leader in tied if writers[leader] > 1}
        for leader, others in views.overlaps.items():
            if any(writers[other] for other in others):
                contested[leader] = [leader, *others]
        state.changed |= views.updated(state.changed)
        problems = list(_broken_ties(writes, state, leaders, contested))
        # The model may have only one side of a tie, and the file both.
        for spare, twin in matching.must_agree:
            if spare.shape == twin.shape and not any(leaders[name] in state.changed for name in spare.sources()):
                spare.put(twin.evaluate(state.__getitem__), state)
        held = {name: tensor.dtype for _, value, tensor in writes for name in value.sources()}
        problems += _stale_copies(template, leaders, state.changed, held)
    return {name: state[name] for name in template if leaders[name] in state.changed}, problems


def _broken_ties(
    writes: list[tuple[str, Value, LazyTensor]],
    state: _TiedTensors,
    leaders: Mapping[str, str],
    contested: Mapping[str, list[str]],
) -> Iterator[Problem]:
    """A leaf that a later one overwrote would change the state dict if it were written again."""
    for path, value, tensor in writes:
        if names := [name for name in value.sources() if leaders[name] in contested]:
            # Untied, so that two parts of one leaf cannot overwrite each other either.
            again = _TiedTensors(state, {name: name for name in value.sources()})
            value.put(tensor, again)
            if not all(are_equal(again[name], state[name]) for name in names):
                group = [name for name, leader in leaders.items() if leader in contested[leaders[names[0]]]]
                yield unsuited(
                    path,
                    "it differs from another leaf, or from another part of itself, and the template has one "
                    f"tied tensor for both ({listing(group)}). Use a template whose weights are not tied.",
                )


def _stale_copies(
    template: Mapping[str, LazyTensor],
    leaders: Mapping[str, str],
    changed: Mapping[str, LazyTensor],
    leaf_dtypes: Mapping[str, np.dtype[Any]],
) -> Iterator[Problem]:
    """A file that stores tied weights as two copies does not say that they are tied.

    If training has moved one and the other is skipped, a tied model would load the old copy over the new.
    """
    copied = {}
    for name, tensor in template.items():
        if leaders[name] not in changed and is_floating(tensor.dtype) and tensor.size > 1:
            copied[name, "as stored"] = tensor
            if tensor.ndim == 2:
                copied[name, "transposed"] = tensor.transpose([1, 0])
    exported = {name: template[name] for name in leaf_dtypes}

    @cache
    def is_trained(name: str) -> bool:
        new, old = changed.get(leaders[name], template[name]), template[name]
        # Fresh biases and scales are all alike, which shows no tie.
        return not (is_as_imported(old, new.astype(leaf_dtypes[name])) or _is_constant(old))

    for (name, form), twins in find_duplicates(copied, exported).items():
        if twin := next(filter(is_trained, twins), None):
            fix = f"add fx.tie({name!r}, {twin!r})" if form == "as stored" else "let them share bytes in the template"
            reason = (
                f"it would be copied from the template, where it equals {twin}, which has changed since. "
                f"If the two are tied, {fix}. If not, import it as a leaf of its own, and do not skip it."
            )
            yield unsuited(name, printable(reason))


def _is_constant(tensor: LazyTensor) -> bool:
    first = tensor[(0,) * tensor.ndim]
    with Copier([tensor]) as copier:
        return all((slab == first).all() for slab in copier.slabs(tensor, _SLAB_ELEMENTS * tensor.dtype.itemsize))


def is_as_imported(original: LazyTensor, leaf: LazyTensor) -> bool:
    """Whether a cast is all that separates the two. A computed value may or may not have been rounded first."""
    for candidate in (original.astype(leaf.dtype), original):
        with Copier([candidate, leaf]) as copier:
            slabs = (copier.slabs(tensor, _SLAB_ELEMENTS * tensor.dtype.itemsize) for tensor in (candidate, leaf))
            if all(a.astype(leaf.dtype).tobytes() == b.tobytes() for a, b in zip(*slabs, strict=True)):
                return True
    return False
