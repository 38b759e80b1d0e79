"""From linked modules to pairs of arrays: which call meets which, and which part of a tuple."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fluximport.parity.align.features import FeatureSubset
from fluximport.parity.align.links import ModuleLink
from fluximport.parity.closeness import Match, line_up
from fluximport.parity.recording import ROOT, Array, ModuleCall, RecordedModule, Recording
from fluximport.tensors import is_floating

NEARBY = 8
"""How many pairs on either side of one count as its neighbours."""


@dataclass(frozen=True, eq=False)
class OutputPair:
    """One output on each side."""

    link: ModuleLink
    a_call: ModuleCall
    b_call: ModuleCall
    a_module: RecordedModule
    b_module: RecordedModule
    a_key: str
    b_key: str
    a: Array
    b: Array
    output: Match | None
    """None if the shapes do not line up."""
    port: str = "Flax"
    """What a hint calls the second side."""

    @cached_property
    def input(self) -> Match | None:
        """The first input against its closest counterpart, or another that fares worse, as a key or a value may."""
        found = []
        for number, ours in enumerate(self.a_call.inputs):
            # A mask may be boolean on one side and additive on the other, so later inputs count only as floats.
            if number == 0 or (is_floating(ours.dtype) and ours.ndim == self.a_call.inputs[0].ndim):
                theirs = (array for array in self.b_call.inputs if is_floating(array.dtype) == is_floating(ours.dtype))
                matches = [m for array in theirs if (m := _line_up(ours, array, self.a_module, broadcast=True))]
                found += sorted(matches, key=lambda match: match.error.rank)[:1]
            if not found:
                break
        return max(found, key=lambda match: match.error.rank, default=None)


def pair_up(a: Recording, b: Recording, links: Sequence[ModuleLink]) -> tuple[list[OutputPair], dict[str, str]]:
    """The pairs in the order of execution, and for each linked module that has none, why."""
    places = {call: place for recording in (a, b) for place, call in enumerate(recording.calls)}
    a_calls, b_calls = _by_module(a), _by_module(b)
    # The layers of a scan are one Flax module, called once for each. The parts of a `concat` share each call.
    groups: dict[tuple[str, bytes], list[ModuleLink]] = defaultdict(list)
    for link in links:
        groups[link.b, link.b_cut.indices.tobytes() if link.b_cut else b""].append(link)
    pairs: list[OutputPair] = []
    reasons: dict[str, str] = {}
    for (twin, _), group in groups.items():
        stacks = max(link.stacks for link in group)
        ours = [(call, link) for link in group if link.stacks == stacks for call in a_calls[link.a]]
        ours.sort(key=lambda entry: places[entry[0]])
        theirs = b_calls[twin]
        if len(ours) == len(theirs):
            for (call, link), other in zip(ours, theirs, strict=True):
                pairs += _pairs(link, call, other, a.module(link.a), b.module(twin))
        elif ours and theirs and len(theirs) % len(ours) == 0:
            run = len(theirs) // len(ours)
            for (call, link), end in zip(ours, range(run, len(theirs) + 1, run), strict=True):
                if stacked := _stacked(theirs[end - run : end]):
                    places[stacked] = places[theirs[end - 1]]
                    pairs += [p for p in _pairs(link, call, stacked, a.module(link.a), b.module(twin)) if p.output]
        if len(ours) != len(theirs):
            reasons |= {link.a: f"{len(ours)} calls against {len(theirs)} of {twin}" for link in group}
    by_b = b.is_ordered and not a.is_ordered
    pairs.sort(key=lambda pair: places[pair.b_call if by_b else pair.a_call])
    return pairs, reasons


def _by_module(recording: Recording) -> dict[str, list[ModuleCall]]:
    calls = defaultdict(list)
    for call in recording.calls:
        calls[call.module].append(call)
    return calls


def _stacked(calls: Sequence[ModuleCall]) -> ModuleCall | None:
    """Calls on each example under `vmap`, or on each time step, as one call on them all."""
    if len({tuple((key, array.shape) for key, array in call.outputs.items()) for call in calls}) != 1:
        return None
    outputs = {key: np.stack([call.outputs[key] for call in calls]) for key in calls[0].outputs}
    is_regular = len({tuple(array.shape for array in call.inputs) for call in calls}) == 1
    inputs = [np.stack(group) for group in zip(*(call.inputs for call in calls), strict=True)] if is_regular else []
    return ModuleCall(calls[0].module, calls[0].label, outputs, inputs)


def _line_up(a: Array, b: Array, module: RecordedModule, *, broadcast: bool) -> Match | None:
    return line_up(a, b, channels_first=module.is_convolution, broadcast=broadcast)


def _cut(outputs: Mapping[str, Array], cut: FeatureSubset | None, channels_first: bool = False) -> Mapping[str, Array]:
    if cut is None:
        return outputs
    return {
        key: part
        for key, array in outputs.items()
        if (part := cut.of(array, channels_first=channels_first)) is not None
    }


def _pairs(
    link: ModuleLink, a: ModuleCall, b: ModuleCall, a_module: RecordedModule, b_module: RecordedModule
) -> Iterator[OutputPair]:
    ours, theirs = _cut(a.outputs, link.a_cut, a_module.is_convolution), _cut(b.outputs, link.b_cut)
    broadcast = "Embed" in a_module.kind or not a_module.has_weights
    # Tuples are ordered differently (PyTorch's LSTM cell gives h, c and Flax's c, h), so parts go by value,
    # unless both sides have the same place for them.
    is_alike = ours.keys() == theirs.keys() and link.a == ROOT
    candidates = [
        (x, y, match)
        for x in ours
        for y in theirs
        if x == y or not (is_alike or _is_shared_name(x, theirs) or _is_shared_name(y, ours))
        if (match := _line_up(ours[x], theirs[y], a_module, broadcast=broadcast))
    ]
    chosen: dict[str, tuple[str, Match | None]] = {}
    for x, y, match in sorted(candidates, key=lambda candidate: candidate[2].error.rank):
        if x not in chosen and all(y != taken for taken, _ in chosen.values()):
            chosen[x] = y, match
    for x in ours:
        if x not in chosen and (_is_shared_name(x, theirs) or (is_alike and x in theirs)):
            chosen[x] = x, None
    if ours and theirs and not chosen:
        chosen[next(iter(ours))] = next(iter(theirs)), None
    for x in ours:
        if x in chosen:
            y, found = chosen[x]
            yield OutputPair(link, a, b, a_module, b_module, x, y, ours[x], theirs[y], found)


def _is_shared_name(key: str, others: Mapping[str, Array]) -> bool:
    return key in others and key.rpartition(".")[2].isidentifier()
