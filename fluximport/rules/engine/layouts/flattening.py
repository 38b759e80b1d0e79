"""Weights that meet a feature map, which JAX models keep channels last and PyTorch keeps channels first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fluximport.rules.engine.layouts.advice import Advice, Call, edit_call
from fluximport.rules.engine.layouts.origin import Origin, entries_in, split_name
from fluximport.rules.engine.layouts.widths import guesses_from_widths
from fluximport.rules.layers.conv import Conv
from fluximport.rules.layers.linear import Linear
from fluximport.rules.model import Model
from fluximport.rules.uses import FeatureMap
from fluximport.rules.values import Value
from fluximport.text import format_shape

_RECURRENT = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Meeting(NamedTuple):
    """A feature map along some axes of one of the file's tensors."""

    origin: Origin
    entry: Value
    axes: tuple[int, ...]
    map: FeatureMap

    @property
    def tensor(self) -> str:
        return split_name(self.entry)[1]

    @property
    def is_partial(self) -> bool:
        return math.prod(self.entry.shape[axis] for axis in self.axes) != math.prod(self.map.shape)


def flattened_maps(model: Model, origins: Sequence[Origin], turned: Mapping[Origin, Advice]) -> Iterator[Advice]:
    """`turned` are the square weights that the model also uses the other way round."""
    # A map comes from a convolution, whose weight has at least three axes.
    has_convolution = any(isinstance(layer, Conv) for layer in model.layers.values())
    if not has_convolution and all(len(origin.entry.shape) < 3 for origin in origins):
        return
    modules: dict[str, list[_Meeting]] = {}
    unknown = []
    for origin in origins:
        if origin.is_laid_out_by_hand:
            continue
        if (use := origin.use) is None:
            unknown.append(origin)
        # A plain fx.linear is how a user says that a flattened input has PyTorch's order.
        is_input_settled = origin.is_confirmed and origin.tensor == "weight"
        for feature_map in use.maps if use else ():
            if feature_map.side == "input" and is_input_settled:
                continue
            for meeting in _meetings(origin, feature_map):
                modules.setdefault(split_name(meeting.entry)[0], []).append(meeting)
    for meetings in modules.values():
        if (advice := _advice(meetings, turned)) is not None:
            yield advice
    yield from guesses_from_widths(model, unknown)


def _meetings(origin: Origin, feature_map: FeatureMap) -> Iterator[_Meeting]:
    if not set(feature_map.axes) <= set(origin.axes):
        return
    if origin.places is not None and len(origin.first.entries()) == 1:
        axes = tuple(map(origin.places.index, feature_map.axes))
        # Where a map keeps its own axes, only equal sizes let the wrong order fit.
        if len(axes) == 1 or len(set(feature_map.shape)) == 1:
            yield _Meeting(origin, origin.entry, axes, feature_map)
        return
    size = math.prod(origin.slot.shape[axis] for axis in feature_map.axes)
    for entry in entries_in(origin.first):
        axis = int((feature_map.side == "input") != entry.in_out) if len(entry.shape) > 1 else 0
        if entry.shape[axis : axis + 1] == (size,) or split_name(entry)[1].startswith(_RECURRENT):
            yield _Meeting(origin, entry, (axis,), feature_map)


def _advice(meetings: Sequence[_Meeting], turned: Mapping[Origin, Advice]) -> Advice | None:
    """For one module."""
    first = max(meetings, key=lambda meeting: (meeting.map.side != "each", meeting.map.is_certain))
    origin, shape = first.origin, format_shape(first.map.shape)
    is_recurrent = first.tensor.startswith(_RECURRENT)
    is_certain = any(meeting.map.is_certain for meeting in meetings)
    if all(len(meeting.axes) > 1 for meeting in meetings):
        # A table of positions, unlike a norm's weight, is as often channels last in PyTorch.
        is_norm = any(m.tensor == "weight" and m.origin.use and m.origin.use.is_scale for m in meetings)
        if not is_norm and len(first.map.shape) == 2:
            return None
        is_certain &= is_norm
    if is_recurrent and any(each.map.side != "input" or each.axes != (1,) or "_hh" in each.tensor for each in meetings):
        reason = (
            f"the model reshapes this layer's state into a channels-last feature map {shape}, and PyTorch reshapes "
            "channels first. No rule reorders a state: reshape it channels first in the model, and transpose that."
        )
        return Advice(origin, False, reason)
    if first.map.side == "input" and first.is_partial:
        reason = f"part of this layer's input is a channels-last feature map {shape}"
    elif first.map.side == "input":
        reason = f"the model flattens a channels-last feature map {shape} into this layer"
    elif first.map.side == "output":
        reason = f"the model reshapes this layer's output into a channels-last feature map {shape}"
    else:
        reason = f"the model applies {first.tensor} to each element of a channels-last feature map {shape}"
    may_be_meant = origin.is_lenient or origin.is_confirmed
    is_refusal = is_certain and not origin.is_custom and (origin.leaf.inferred or is_recurrent or not may_be_meant)
    reason += f", and PyTorch {'has' if is_refusal else 'may have'} its channels first."
    by_tensor: dict[str, list[_Meeting]] = {}
    for meeting in meetings:
        by_tensor.setdefault(meeting.tensor, []).append(meeting)
    first_steps: dict[str, list[str]] = {tensor: [] for tensor in by_tensor}
    if turn := next((turned[meeting.origin] for meeting in meetings if meeting.origin in turned), None):
        first_steps["weight"], is_refusal = ["fx.transpose()"], is_refusal or turn.is_refusal
        reason += f" Also, {turn.reason}"
    fix = edit_call({tensor: first_steps[tensor] + _steps(_distinct(group)) for tensor, group in by_tensor.items()})
    otherwise = edit_call(first_steps)
    if (layout := _linear_layout(meetings)) is not None:
        fix = Call("linear", layout)
        if all(meeting.map.side == "input" for meeting in meetings):
            otherwise = Call("linear")
    return Advice(origin, is_refusal, reason, fix, otherwise, "the orders do agree")


def _distinct(meetings: Sequence[_Meeting]) -> list[_Meeting]:
    """One for each place in a tensor, which several leaves may share."""
    return list({(meeting.axes, meeting.map.start): meeting for meeting in meetings}.values())


def _axis_names(meeting: _Meeting, number: int) -> list[str]:
    """A name for each axis of the map, channels last. `number` keeps the names of two maps apart."""
    rank = len(meeting.map.shape) - 1
    names = [*("dhw"[-rank:] if rank <= 3 else (f"s{axis}_" for axis in range(rank))), "c"]
    return [f"{name}{number + 1}" if number else name for name in names]


def _rearrangement(meetings: Sequence[_Meeting]) -> tuple[list[str], list[str], str]:
    """The einops term for each axis of the tensor, before and after, and the sizes that they need."""
    entry = meetings[0].entry
    before = [f"a{axis}" for axis in range(len(entry.shape))]
    if len(before) == 2:
        before = ["i", "o"] if entry.in_out else ["o", "i"]
    after, sizes = list(before), ""
    for number, meeting in enumerate(meetings):
        names = _axis_names(meeting, number)
        stored = [names[-1], *names[:-1]]
        if len(meeting.axes) == 1:
            before[meeting.axes[0]], after[meeting.axes[0]] = f"({' '.join(stored)})", f"({' '.join(names)})"
            size_of = dict(zip(names, meeting.map.shape, strict=True))
            sizes += "".join(f", {name}={size_of[name]}" for name in stored)
        else:
            for axis, old, new in zip(meeting.axes, stored, names, strict=True):
                before[axis], after[axis] = old, new
    return before, after, sizes


def _linear_layout(meetings: Sequence[_Meeting]) -> str | None:
    """The options of an `fx.linear` that settles a module, if it is an inferred, plain linear layer."""
    weights = _distinct([meeting for meeting in meetings if meeting.tensor == "weight"])
    if not weights or any(meeting.is_partial or meeting.tensor not in ("weight", "bias") for meeting in meetings):
        return None
    origin = weights[0].origin
    if type(origin.layer) is not Linear or not origin.leaf.inferred or origin.entry.in_out:
        return None
    before, (outputs, inputs), sizes = _rearrangement(weights)
    if len(origin.axes) > 2:
        if len(weights) > 1 or weights[0].axes != (1,) or len(origin.axes) != len(weights[0].map.shape) + 1:
            return None
        if origin.first.shape[:-1] != weights[0].map.shape:
            return None
        inputs = inputs.strip("()")
    return f"layout='{' '.join(before)} -> {inputs} {outputs}'{sizes}"


def _steps(meetings: Sequence[_Meeting]) -> list[str]:
    """The steps that put one tensor's maps channels last."""
    steps = []
    if whole := [meeting for meeting in meetings if not meeting.is_partial]:
        before, after, sizes = _rearrangement(whole)
        steps.append(f"fx.rearrange('{' '.join(before)} -> {' '.join(after)}'{sizes})")
    partial = sorted((meeting for meeting in meetings if meeting.is_partial), key=lambda meeting: meeting.map.start)
    for axis in sorted({meeting.axes[0] for meeting in partial}):
        runs, done = [], 0
        for feature_map in (meeting.map for meeting in partial if meeting.axes[0] == axis):
            start, positions, channels = feature_map.start, math.prod(feature_map.shape[:-1]), feature_map.shape[-1]
            runs += [f"*range({done}, {start})"] * (done < start)
            runs.append(f"*({start} + c * {positions} + s for s in range({positions}) for c in range({channels}))")
            done = start + positions * channels
        size = partial[0].entry.shape[axis]
        runs += [f"*range({done}, {size})"] * (done < size)
        steps.append(f"fx.take([{', '.join(runs)}], axis={axis})")
    return steps
