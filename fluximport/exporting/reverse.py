"""Running a matching backwards, lazily."""

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping

from fluximport.errors import Problem, unsuited, warn
from fluximport.exporting.shared_bytes import SharedBytes
from fluximport.rules.engine.agreement import are_equal
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import LazyTensor
from fluximport.text import listing, printable

_SAMPLE_BYTES = 4096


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
    _warn_about_stale_copies(template, leaders, state.changed)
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


def _warn_about_stale_copies(
    template: Mapping[str, LazyTensor], leaders: Mapping[str, str], changed: Mapping[str, LazyTensor]
) -> None:
    """A file that stored tied weights as two copies does not say that they are tied."""
    copied = [name for name in template if leaders[name] not in changed and template[name].ndim == 2]
    shapes = {template[name].shape for name in copied}

    def sample(name: str) -> tuple[object, ...] | None:
        tensor = template[name]
        if tensor.shape not in shapes or not tensor.size or tensor.problem:
            return None
        values = next(tensor.slabs(_SAMPLE_BYTES)).read().ravel()
        return (tensor.shape, values.tobytes()) if (values != values[0]).any() else None

    exported = {key: name for name in changed if (key := sample(name))}
    for name in copied:
        if (twin := exported.get(sample(name) or ())) and are_equal(template[name], template[twin]):
            warn(
                printable(
                    f"{name} is copied from the template, where it equals {twin}, which is exported. "
                    f"If the two are tied, add fx.tie({name!r}, {twin!r}), or it will be out of date."
                )
            )
            return
