"""Weights that meet a feature map, which JAX models keep channels last and PyTorch keeps channels first.

Say the data flow shows a map [3, 3, 4] flattened along the inputs of `fc`. The file's `fc.weight` has those 36 inputs
as (c h w), so the fix is the layout `o (c h w) -> (h w c) o`. A pixel shuffle is the same doubt about a convolution:
its outputs are a flattened map [2, 2, c] in JAX, and [c, 2, 2] in PyTorch.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fluximport.errors import LayoutCause
from fluximport.rules.calls import Call, Expression
from fluximport.rules.engine.layouts.origin import Doubt, Origin, as_it_is, edit_with, entries_in, split_name
from fluximport.rules.engine.layouts.widths import is_text_model
from fluximport.rules.layers.conv import Conv
from fluximport.rules.layers.linear import Linear
from fluximport.rules.model import Flow, Slot
from fluximport.rules.steps.layout import Rearrange
from fluximport.rules.uses import FeatureMap
from fluximport.rules.values import Value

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
        """Whether the axis holds other features beside the map."""
        return math.prod(self.entry.shape[axis] for axis in self.axes) != math.prod(self.map.shape)


def reordered_maps(origins: Sequence[Origin], turned: Sequence[Doubt], flow: Flow | None) -> Iterator[Doubt]:
    """One doubt for each module that meets a channels-last map. `turned` are the doubts about square weights."""
    if flow is None or not _may_have_maps(origins, flow):
        return
    by_module: dict[str, list[_Meeting]] = {}
    checked = [origin for origin in origins if not origin.states_order and origin.use is not None]
    uses = flow.uses_with_kernels(_kernels_as_matrices(origins)) if checked else {}
    for origin in checked:
        assert origin.leaf.slot is not None
        for feature_map in uses[origin.leaf.slot].maps:
            for meeting in _meetings(origin, feature_map):
                by_module.setdefault(split_name(meeting.entry)[0], []).append(meeting)
    turned_origins = {doubt.origin for doubt in turned}
    for meetings in by_module.values():
        if not _is_table_of_positions(meetings):
            yield _doubt(meetings, is_turned=any(meeting.origin in turned_origins for meeting in meetings))


def _may_have_maps(origins: Sequence[Origin], flow: Flow) -> bool:
    """Whether to look for maps in the data flow. If so, a model that cannot be traced is refused."""
    if any(len(origin.entry.shape) > 2 or isinstance(origin.layer, Conv) for origin in origins):
        return True
    if is_text_model(origins):
        return False  # Tracing takes time.
    # A model of plain vectors may need a mesh to be traced, and nothing suggests that it has a map.
    return flow.may_take_map or bool(flow.uses)


def _kernels_as_matrices(origins: Sequence[Origin]) -> set[Slot]:
    """The matrices that are filled from a convolution's weight, such as one of size 1 or a patch embedding."""
    found = set()
    for origin in origins:
        is_kernel = origin.tensor == "weight" and len(origin.entry.shape) > 2
        if is_kernel and len(origin.member.shape) == 2 and origin.leaf.slot is not None:
            found.add(origin.leaf.slot)
    return found


def _meetings(origin: Origin, feature_map: FeatureMap) -> Iterator[_Meeting]:
    """Where a map along the leaf's axes lies in the file's tensors."""
    if not set(feature_map.axes) <= set(origin.axes):
        return
    if origin.places is not None:
        axes = tuple(origin.places.index(axis) for axis in feature_map.axes)
        # Where a map keeps its own axes, only equal sizes let the wrong order fit.
        if len(axes) == 1 or len(set(feature_map.shape)) == 1:
            yield _Meeting(origin, origin.entry, axes, feature_map)
        return
    # The leaf is cut, joined or reshaped, so go by where PyTorch keeps a layer's inputs and outputs.
    size = math.prod(origin.shape[axis] for axis in feature_map.axes)
    for entry in entries_in(origin.member):
        is_second_axis = len(entry.shape) > 1 and (feature_map.side == "input") != entry.in_out
        axis = 1 if is_second_axis else 0
        if entry.shape[axis : axis + 1] == (size,) or split_name(entry)[1].startswith(_RECURRENT):
            yield _Meeting(origin, entry, (axis,), feature_map)


def _is_table_of_positions(meetings: Sequence[_Meeting]) -> bool:
    """Whether the tensor is a [length, width] table that is added to a sequence, as PyTorch's are too."""
    for meeting in meetings:
        use = meeting.origin.use
        is_norm = meeting.tensor == "weight" and use is not None and use.is_scale
        if len(meeting.axes) != 2 or is_norm:
            return False
    return True


def _doubt(meetings: Sequence[_Meeting], *, is_turned: bool) -> Doubt:
    """The doubt about one module."""
    first = next((meeting for meeting in meetings if meeting.map.side != "each"), meetings[0])
    by_tensor: dict[str, list[_Meeting]] = {}
    for meeting in meetings:
        by_tensor.setdefault(meeting.tensor, []).append(meeting)
    tensors = list(by_tensor)
    cause: LayoutCause = "pixel_shuffle" if first.map.is_shuffle else "feature_map"
    facts = {"map": first.map.shape, "side": first.map.side, "is_partial": first.is_partial, "is_turned": is_turned}
    facts["is_row_major"] = first.map.is_row_major
    if not _can_be_reordered(meetings):
        return Doubt(first.origin, cause, tensors, None, as_it_is(tensors), facts)

    fix_steps = {tensor: _steps(_distinct(group)) for tensor, group in by_tensor.items()}
    other_steps: dict[str, list[Call]] = {tensor: [] for tensor in tensors}
    if is_turned and "weight" in tensors:
        fix_steps["weight"].insert(0, Call.of("transpose"))
        # Unlike fx.transpose, this also states the order along each axis.
        other_steps["weight"] = [Call.of("rearrange", "a b -> b a")]
    linear = None if is_turned else _linear_rule(meetings)
    fix = linear or edit_with(fix_steps)
    return Doubt(first.origin, cause, tensors, fix, edit_with(other_steps), facts)


def _can_be_reordered(meetings: Sequence[_Meeting]) -> bool:
    """False for a recurrent cell's state, for channels that would move between groups, and for an unusual order."""
    for meeting in meetings:
        if not meeting.map.is_row_major:
            return False
        if meeting.tensor.startswith(_RECURRENT):
            is_input = meeting.map.side == "input" and meeting.axes == (1,) and "_hh" not in meeting.tensor
            if not is_input:
                return False
        use = meeting.origin.use
        for product in use.products if use else ():
            # A depthwise convolution has no axis of inputs, and each of its channels moves alone.
            if product.groups > 1 and product.inputs:
                return False
    return True


def _distinct(meetings: Sequence[_Meeting]) -> list[_Meeting]:
    """One meeting for each place in a tensor, which several leaves may share."""
    return list({(meeting.axes, meeting.map.start): meeting for meeting in meetings}.values())


def _axis_names(meeting: _Meeting, number: int) -> list[str]:
    """A name for each axis of the map, channels last. `number` keeps the names of two maps apart."""
    rank = len(meeting.map.shape) - 1
    spatial = list("dhw"[-rank:]) if rank <= 3 else [f"s{axis}_" for axis in range(rank)]
    suffix = str(number + 1) if number else ""
    return [name + suffix for name in [*spatial, "c"]]


def _rearrangement(meetings: Sequence[_Meeting]) -> tuple[list[str], list[str], dict[str, int]]:
    """The einops term for each axis of the tensor, before and after, and the sizes that they need."""
    entry = meetings[0].entry
    before = [f"a{axis}" for axis in range(len(entry.shape))]
    if len(before) == 2:
        before = ["i", "o"] if entry.in_out else ["o", "i"]
    after = list(before)
    sizes: dict[str, int] = {}
    for number, meeting in enumerate(meetings):
        channels_last = _axis_names(meeting, number)
        channels_first = [channels_last[-1], *channels_last[:-1]]
        if len(meeting.axes) == 1:
            (axis,) = meeting.axes
            before[axis] = f"({' '.join(channels_first)})"
            after[axis] = f"({' '.join(channels_last)})"
            size_of = dict(zip(channels_last, meeting.map.shape, strict=True))
            sizes |= {name: size_of[name] for name in channels_first}
        else:
            for axis, old, new in zip(meeting.axes, channels_first, channels_last, strict=True):
                before[axis], after[axis] = old, new
    return before, after, sizes


def _linear_rule(meetings: Sequence[_Meeting]) -> Call | None:
    """The `fx.linear` that settles a module, if it is an inferred, plain linear layer."""
    weights = _distinct([meeting for meeting in meetings if meeting.tensor == "weight"])
    if not weights or any(meeting.is_partial or meeting.tensor not in ("weight", "bias") for meeting in meetings):
        return None
    origin = weights[0].origin
    if type(origin.layer) is not Linear or not origin.leaf.inferred or origin.entry.in_out:
        return None
    before, (outputs, inputs), sizes = _rearrangement(weights)
    if len(origin.axes) > 2:
        # The kernel of a general layer may keep the map's axes apart.
        takes_whole_map = weights[0].axes == (1,) and origin.member.shape[:-1] == weights[0].map.shape
        if len(weights) > 1 or not takes_whole_map:
            return None
        inputs = inputs.strip("()")
    return Call.of("linear", layout=f"{' '.join(before)} -> {inputs} {outputs}", **sizes)


def _steps(meetings: Sequence[_Meeting]) -> list[Call]:
    """The steps that put one tensor's maps channels last."""
    steps = []
    if whole := [meeting for meeting in meetings if not meeting.is_partial]:
        before, after, sizes = _rearrangement(whole)
        steps.append(Call.of("rearrange", f"{' '.join(before)} -> {' '.join(after)}", **sizes))
    partial = [meeting for meeting in meetings if meeting.is_partial]
    for axis in sorted({meeting.axes[0] for meeting in partial}):
        maps = [meeting.map for meeting in partial if meeting.axes[0] == axis]
        steps.append(Call.of("take", Expression(_indices(maps, partial[0].entry.shape[axis])), axis=axis))
    return steps


def _indices(maps: Sequence[FeatureMap], size: int) -> str:
    """Source text for the indices that reorder each map along an axis, and leave the features between them."""
    runs, done = [], 0
    for feature_map in sorted(maps, key=lambda feature_map: feature_map.start):
        start, positions, channels = feature_map.start, math.prod(feature_map.shape[:-1]), feature_map.shape[-1]
        if done < start:
            runs.append(f"*range({done}, {start})")
        runs.append(f"*({start} + c * {positions} + s for s in range({positions}) for c in range({channels}))")
        done = start + positions * channels
    if done < size:
        runs.append(f"*range({done}, {size})")
    return f"[{', '.join(runs)}]"


def wrong_channel_counts(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """Layouts that put a flattened map's channels last, with sizes that belong to another model."""
    for origin in origins:
        layout, counts = _channels_moved_last(origin)
        if layout is None or not counts or (use := origin.use) is None:
            continue
        for feature_map in use.maps:
            if len(feature_map.axes) != 1 or math.prod(feature_map.shape) != origin.shape[feature_map.axes[0]]:
                continue
            count = counts.get(feature_map.axes[0])
            if count not in (None, feature_map.shape[-1]):
                facts = {"layout": layout.call, "channels": count, "map": feature_map.shape}
                yield Doubt(origin, "channel_count", [origin.tensor], None, as_it_is([origin.tensor]), facts)


def _channels_moved_last(origin: Origin) -> tuple[Rearrange | None, dict[int, int]]:
    """The entry's last layout, and for each axis of the leaf in which that puts channels last, their number."""
    last = origin.member.operation
    if isinstance(last, Rearrange):
        return last, {origin.axes[axis]: count for axis, count in last.moved_last(origin.member.shape).items()}
    steps = origin.edit_steps
    if steps and isinstance(edit := steps[-1], Rearrange) and origin.places is not None:
        return edit, {origin.places[axis]: count for axis, count in edit.moved_last(origin.entry.shape).items()}
    return None, {}
