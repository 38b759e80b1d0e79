"""Running a matching backwards, lazily.

Each leaf is put back through the steps that made it, into a copy of the template. With `split("qk", ["q", "k"])`:

    template     qk = [old q, old k]
    after q      qk = [new q, old k]
    after k      qk = [new q, new k]

Names that are tied share one entry of that copy. Where several leaves write to one entry, they must agree.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import NamedTuple

from fluximport.errors import Problem, unsuited
from fluximport.exporting.shared_bytes import SharedBytes
from fluximport.loading.on_device import errors_naming
from fluximport.rules.engine.agreement import are_equal
from fluximport.rules.engine.matching import Matching, leaf_problem
from fluximport.rules.model import Slot
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import Copier, LazyTensor, is_floating
from fluximport.tensors.duplicates import find_duplicates

_SLAB_ELEMENTS = 1 << 22


class _TiedTensors(MutableMapping[str, LazyTensor]):
    """A state dict in which the names of a tied group are one entry. A group's first name is its leader."""

    def __init__(self, tensors: Mapping[str, LazyTensor], leaders: Mapping[str, str]) -> None:
        self._base = tensors
        self._leaders = leaders
        self.changed: dict[str, LazyTensor] = {}

    def has_changed(self, name: str) -> bool:
        return self._leaders[name] in self.changed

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


class _Write(NamedTuple):
    """One leaf, and the way in which an import makes it."""

    path: str
    value: Value
    tensor: LazyTensor


Comparison = Callable[[str, LazyTensor, LazyTensor], bool]
"""Whether two versions of the tensor of this name hold the same values."""


def reverse(
    matching: Matching,
    leaves: Mapping[Slot, LazyTensor],
    template: Mapping[str, LazyTensor] | None = None,
    compare: Comparison = lambda name, first, second: are_equal(first, second),
) -> tuple[dict[str, LazyTensor], list[Problem]]:
    """The tensors that must change for an import to give `leaves`, not yet cast, and what stands in the way.

    `template` has the values to start from, where they are not those that the matching was made from.
    """
    start = matching.tensors if template is None else template
    groups = tied_groups(matching)
    leaders = {name: group[0] for group in groups for name in group}
    state = _TiedTensors(start, leaders)
    writes = _writes(matching, leaves)
    # One `derive` rule may change a tensor that the inverse of another reads, so their leaves are written twice.
    derived_from = {name for value in matching.state.derived_from.values() for name in value.sources()}
    derived = [write for write in writes if not derived_from.isdisjoint(write.value.sources())]
    if problems := _put_all(writes, state) or _put_all(derived, state):
        return {}, problems

    views = SharedBytes({group[0]: start[group[0]] for group in groups})
    state.changed |= views.updated(state.changed)
    shared = {*matching.state.tied_sources, *derived_from, *(name for _, *others in groups for name in others)}
    contested = _contested(writes, leaders, shared, views)
    problems = list(_broken_ties(writes, state, leaders, contested, compare))
    _update_unused_twins(matching, state)
    problems += _stale_copies(start, leaders, state.changed, writes)
    return {name: state[name] for name in start if state.has_changed(name)}, problems


def _writes(matching: Matching, leaves: Mapping[Slot, LazyTensor]) -> list[_Write]:
    """A write for each given leaf, and for each further path of a shared one."""
    writes = []
    for leaf in matching.leaves:
        if leaf.slot is not None and leaf.slot in leaves:
            writes += [_Write(leaf.path, value, leaves[leaf.slot]) for value in (leaf.value, *leaf.twins)]
    return writes


def _update_unused_twins(matching: Matching, state: _TiedTensors) -> None:
    """Where the model has only one side of a tie and the file has both, give the other side the new values too."""
    for spare, twin in matching.must_agree:
        if spare.shape == twin.shape and not any(map(state.has_changed, spare.sources())):
            spare.put(twin.evaluate(state.__getitem__), state)


def tied_groups(matching: Matching) -> list[list[str]]:
    """The template's names, in groups that the export gives one value.

    Rules from a small model with a tied head also import a large one whose head is its own. So `fx.tie` does not join
    tensors that differ in the template, if each of them has a leaf.
    """
    template = matching.tensors
    imported = {name for leaf in matching.leaves for name in leaf.value.sources()}
    groups = []
    for group in matching.tied_groups():
        by_bytes: dict[Hashable, list[str]] = {}
        for name in group:
            by_bytes.setdefault(template[name].identity, []).append(name)
        parts = list(by_bytes.values())
        first, *others = (template[part[0]] for part in parts)
        can_part = all(imported.intersection(part) and template[part[0]].problem is None for part in parts)
        if can_part and not all(are_equal(first, other) for other in others):
            groups += parts
        else:
            groups.append(group)
    return groups


def _put_all(writes: list[_Write], state: _TiedTensors) -> list[Problem]:
    problems = []
    for path, value, tensor in writes:
        try:
            with errors_naming(path, value):
                value.put(tensor, state)
        except Mismatch as mismatch:
            problems.append(unsuited(path, str(mismatch)))
    return problems


def _contested(
    writes: list[_Write], leaders: Mapping[str, str], shared: set[str], views: SharedBytes
) -> dict[str, list[str]]:
    """For each entry whose values more than one write may set, the entries that share those values."""
    writers = Counter(leaders[name] for write in writes for name in write.value.sources())
    tied = {leaders[name] for name in shared}
    contested = {leader: [leader] for leader in tied if writers[leader] > 1}
    for leader, others in views.overlaps.items():
        if any(writers[other] for other in others):
            contested[leader] = [leader, *others]
    return contested


def _broken_ties(
    writes: list[_Write],
    state: _TiedTensors,
    leaders: Mapping[str, str],
    contested: Mapping[str, list[str]],
    compare: Comparison,
) -> Iterator[Problem]:
    """A leaf that a later one overwrote would change the state dict if it were written again."""
    for path, value, tensor in writes:
        if names := [name for name in value.sources() if leaders[name] in contested]:
            # Untied, so that two parts of one leaf cannot overwrite each other either.
            again = _TiedTensors(state, {name: name for name in value.sources()})
            value.put(tensor, again)
            if not all(compare(name, again[name], state[name]) for name in names):
                group = [name for name, leader in leaders.items() if leader in contested[leaders[names[0]]]]
                yield leaf_problem(path, "broken_tie", tensors=tuple(group))


def _stale_copies(
    template: Mapping[str, LazyTensor],
    leaders: Mapping[str, str],
    changed: Mapping[str, LazyTensor],
    writes: list[_Write],
) -> Iterator[Problem]:
    """A file that stores tied weights as two copies does not say that they are tied.

    If training has moved one and the other is skipped, a tied model would load the old copy over the new.
    """
    copied = _both_ways_round({name: tensor for name, tensor in template.items() if leaders[name] not in changed})
    leaf_dtypes = {name: write.tensor.dtype for write in writes for name in write.value.sources()}
    exported = {name: template[name] for name in leaf_dtypes}

    @cache
    def is_trained(name: str) -> bool:
        new, old = changed.get(leaders[name], template[name]), template[name]
        # Fresh biases and scales are all alike, which shows no tie.
        return not (is_as_imported(old, new.astype(leaf_dtypes[name])) or _is_constant(old))

    for (name, form), twins in find_duplicates(copied, exported).items():
        if twin := next(filter(is_trained, twins), None):
            yield leaf_problem(name, "stale_copy" if form == "as stored" else "stale_transposed_copy", original=twin)


def _both_ways_round(tensors: Mapping[str, LazyTensor]) -> dict[tuple[str, str], LazyTensor]:
    """Each tensor that could be a weight as it is stored, and each matrix transposed as well."""
    forms = {}
    for name, tensor in tensors.items():
        if is_floating(tensor.dtype) and tensor.size > 1:
            forms[name, "as stored"] = tensor
            if tensor.ndim == 2:
                forms[name, "transposed"] = tensor.transpose([1, 0])
    return forms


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
