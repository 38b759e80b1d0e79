"""From linked modules to pairs of arrays: which call meets which, and which part of a tuple.

    PyTorch's calls        Flax's calls           the pairs
    fc, fc#2               fc, fc#2               call by call
    h.0.fc, h.1.fc         layers.fc, twice       each layer with one turn of the scan
    lstm                   cell, at each step     the one call with all the others, stacked

The parts of what two calls return are paired by name where they have names, and otherwise by their values.
"""

import itertools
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
        """How well the two calls' inputs agree. It is None if the first input has no counterpart.

        Of several inputs, such as a query, a key and a value, the one that agrees least counts.
        """
        if not self.a_call.inputs:
            return None
        first, *others = self.a_call.inputs
        if (of_first := self._closest_input(first)) is None:
            return None
        matches = [of_first]
        for array in others:
            # A mask may be boolean on one side and additive on the other, so later inputs count only as floats.
            if is_floating(array.dtype) and array.ndim == first.ndim and (match := self._closest_input(array)):
                matches.append(match)
        return max(matches, key=lambda match: match.error.rank)

    def _closest_input(self, ours: Array) -> Match | None:
        matches = []
        for theirs in self.b_call.inputs:
            is_same_kind = is_floating(theirs.dtype) == is_floating(ours.dtype)
            if is_same_kind and (match := _line_up(ours, theirs, self.a_module, broadcast=True)):
                matches.append(match)
        return min(matches, key=lambda match: match.error.rank, default=None)


def pair_up(a: Recording, b: Recording, links: Sequence[ModuleLink]) -> tuple[list[OutputPair], dict[str, str]]:
    """The pairs in the order of execution, and for each linked module that may have none, why."""
    places = {call: place for recording in (a, b) for place, call in enumerate(recording.calls)}
    a_calls, b_calls = _by_module(a), _by_module(b)
    pairs: list[OutputPair] = []
    reasons: dict[str, str] = {}
    for group in _grouped_by_twin(links):
        twin = group[0].b
        ours, theirs = _calls_in_order(group, a_calls, places), b_calls[twin]
        if len(ours) == len(theirs):
            for (call, link), other in zip(ours, theirs, strict=True):
                pairs += _pair_outputs(link, call, other, a.module(link.a), b.module(twin))
            continue
        for link in group:
            reasons[link.a] = f"{len(ours)} calls against {len(theirs)} of {twin}"
        for (call, link), batch in zip(ours, _equal_batches(theirs, len(ours)), strict=False):
            if stacked := _stacked(batch):
                places[stacked] = places[batch[-1]]
                found = _pair_outputs(link, call, stacked, a.module(link.a), b.module(twin))
                pairs += [pair for pair in found if pair.output]

    if b.is_ordered and not a.is_ordered:
        pairs.sort(key=lambda pair: places[pair.b_call])
    else:
        pairs.sort(key=lambda pair: places[pair.a_call])
    return pairs, reasons


def _grouped_by_twin(links: Sequence[ModuleLink]) -> list[list[ModuleLink]]:
    """Group the links whose PyTorch modules take turns at one Flax module, as the layers of a scan do.

    The parts of a `concat` share each call of their twin, so each part is a group of its own.
    """
    groups: dict[tuple[str, bytes], list[ModuleLink]] = defaultdict(list)
    for link in links:
        features = link.b_features.indices.tobytes() if link.b_features else b""
        groups[link.b, features].append(link)
    return list(groups.values())


def _calls_in_order(
    group: list[ModuleLink], calls: Mapping[str, list[ModuleCall]], places: Mapping[ModuleCall, int]
) -> list[tuple[ModuleCall, ModuleLink]]:
    """The PyTorch calls of a group in the order of execution. Only the most deeply stacked modules count."""
    stacks = max(link.stacks for link in group)
    found = [(call, link) for link in group if link.stacks == stacks for call in calls[link.a]]
    return sorted(found, key=lambda call_and_link: places[call_and_link[0]])


def _equal_batches(calls: list[ModuleCall], count: int) -> list[list[ModuleCall]]:
    """The calls in `count` batches of one length. There are none if the calls do not divide evenly."""
    if not calls or not count or len(calls) % count:
        return []
    length = len(calls) // count
    return [calls[start : start + length] for start in range(0, len(calls), length)]


def _by_module(recording: Recording) -> dict[str, list[ModuleCall]]:
    calls = defaultdict(list)
    for call in recording.calls:
        calls[call.module].append(call)
    return calls


def _stacked(calls: Sequence[ModuleCall]) -> ModuleCall | None:
    """Join calls on each example under `vmap`, or on each time step, into one. Their outputs must have one shape."""
    output_shapes = {tuple((key, array.shape) for key, array in call.outputs.items()) for call in calls}
    if len(output_shapes) != 1:
        return None
    outputs = {key: np.stack([call.outputs[key] for call in calls]) for key in calls[0].outputs}
    input_shapes = {tuple(array.shape for array in call.inputs) for call in calls}
    inputs = []
    if len(input_shapes) == 1:
        inputs = [np.stack(arrays) for arrays in zip(*(call.inputs for call in calls), strict=True)]
    return ModuleCall(calls[0].module, calls[0].label, outputs, inputs)


def _line_up(a: Array, b: Array, module: RecordedModule, *, broadcast: bool) -> Match | None:
    return line_up(a, b, channels_first=module.is_convolution, broadcast=broadcast)


def _linked_features(
    outputs: Mapping[str, Array], subset: FeatureSubset | None, *, channels_first: bool = False
) -> Mapping[str, Array]:
    """The outputs, cut down to a subset of their features. An output that has other features is left out."""
    if subset is None:
        return outputs
    parts = {key: subset.of(array, channels_first=channels_first) for key, array in outputs.items()}
    return {key: part for key, part in parts.items() if part is not None}


def _pair_outputs(
    link: ModuleLink, a: ModuleCall, b: ModuleCall, a_module: RecordedModule, b_module: RecordedModule
) -> Iterator[OutputPair]:
    """Pair the parts of what two calls returned."""
    ours = _linked_features(a.outputs, link.a_features, channels_first=a_module.is_convolution)
    theirs = _linked_features(b.outputs, link.b_features)
    if link.a == ROOT and ours.keys() == theirs.keys():
        paired_by_key = set(ours)
    else:
        # A place in a tuple says little: PyTorch's LSTM cell gives (h, c), and Flax's gives (c, h).
        paired_by_key = {key for key in ours if key in theirs and _is_name(key)}

    partners = _closest_partners(ours, theirs, paired_by_key, a_module)
    # Outputs that must correspond are paired even where their shapes differ, so that the report shows it.
    for key in paired_by_key:
        partners.setdefault(key, (key, None))
    if ours and theirs and not partners:
        partners[next(iter(ours))] = (next(iter(theirs)), None)

    for a_key in ours:
        if a_key in partners:
            b_key, match = partners[a_key]
            yield OutputPair(link, a, b, a_module, b_module, a_key, b_key, ours[a_key], theirs[b_key], match)


def _closest_partners(
    ours: Mapping[str, Array], theirs: Mapping[str, Array], paired_by_key: set[str], module: RecordedModule
) -> dict[str, tuple[str, Match | None]]:
    """For our outputs, the key of a partner among theirs and how the two agree. The closest are paired first."""
    broadcast = "Embed" in module.kind or not module.has_weights
    candidates = []
    for a_key, b_key in itertools.product(ours, theirs):
        may_pair = a_key == b_key or paired_by_key.isdisjoint((a_key, b_key))
        if may_pair and (match := _line_up(ours[a_key], theirs[b_key], module, broadcast=broadcast)):
            candidates.append((a_key, b_key, match))

    partners: dict[str, tuple[str, Match | None]] = {}
    taken = set()
    for a_key, b_key, match in sorted(candidates, key=lambda candidate: candidate[2].error.rank):
        if a_key not in partners and b_key not in taken:
            partners[a_key] = (b_key, match)
            taken.add(b_key)
    return partners


def _is_name(key: str) -> bool:
    """Whether an output's key is a name, such as `logits`, and not a place in a tuple."""
    return key.rpartition(".")[2].isidentifier()
