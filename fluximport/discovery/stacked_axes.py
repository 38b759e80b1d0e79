"""Which axes of a leaf stack layers, so that the search fills its entries one at a time.

An axis stacks layers if the model uses its entries in series, and not if it uses them side by side:

    tanh(x @ w[0]) @ w[1]      w[1] is applied to a value that depends on w[0], so axis 0 stacks layers
    x @ w[0] + x @ w[1]        neither depends on the other, so w is one weight

Dependence is tracked with masks: each view of a leaf gets one bit, and a value has the bits of all views behind it.
"""

from collections.abc import Hashable, Mapping, Sequence

from fluximport.dataflow.attention import Attention
from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import LeafView
from fluximport.rules.model import Slot

_MOST_NODES_TO_ACTIVATION = 8

LeafAxis = tuple[int, int]
"""The number of a leaf, and one of its axes."""


def spread_masks(graph: UnrolledGraph, bits: Mapping[int, int]) -> list[int]:
    """For each value of the graph, the union of the bits of the values that it depends on."""
    masks = [bits.get(value, 0) for value in range(len(graph.shapes))]
    for node in graph.nodes:
        mask = 0
        for operand in node.operands:
            mask |= masks[operand]
        for result in node.results:
            masks[result] = mask
    return masks


def mask_of_first_activation(graph: UnrolledGraph, node: Node, view: int, masks: Sequence[int]) -> int:
    """The mask of the first activation that a view is combined with, from this use on. In `x * (1 + w)` it is `x`."""
    value = view
    for _ in range(_MOST_NODES_TO_ACTIVATION):
        mask = 0
        for other in node.operands:
            if other != value and other not in graph.views:
                mask |= masks[other]
        value = node.results[0]
        if mask or node.is_product or value not in graph.users:
            return mask
        node = graph.users[value][0]
    return 0


def stacked_axes(graph: UnrolledGraph, slots: Sequence[Slot], attention: Attention) -> dict[int, tuple[int, ...]]:
    """The axes that stack layers, for each leaf that the graph uses."""
    candidates = _axes_in_series(graph) | _axes_to_fill_apart(graph, slots, attention)
    candidates |= _scanned_together_with(candidates, graph)

    spans: dict[LeafAxis, set[range]] = {}
    for view in graph.views.values():
        for axis, span in enumerate(view.box):
            spans.setdefault((view.leaf, axis), set()).add(span)
    stacked: dict[int, tuple[int, ...]] = {view.leaf: () for view in graph.views.values()}
    for leaf, axis in sorted(candidates):
        single_entries = {range(index, index + 1) for index in range(slots[leaf].shape[axis])}
        if spans[leaf, axis] == single_entries:
            stacked[leaf] += (axis,)
    return stacked


def _axes_in_series(graph: UnrolledGraph) -> set[LeafAxis]:
    """The axes along which some entry is applied to a value that depends on another entry."""
    bits = {value: 1 << number for number, value in enumerate(graph.views)}
    masks = spread_masks(graph, bits)
    bits_by_span: dict[Hashable, dict[range, int]] = {}
    for value, view in graph.views.items():
        for axis, span in enumerate(view.box):
            spans = bits_by_span.setdefault(_all_but_axis(view, axis), {})
            spans[span] = spans.get(span, 0) | bits[value]

    found = set()
    for value, view in graph.views.items():
        if value in graph.users:
            applied_to = mask_of_first_activation(graph, graph.users[value][0], value, masks)
            for axis, own_span in enumerate(view.box):
                spans = bits_by_span[_all_but_axis(view, axis)]
                if any(applied_to & mask for span, mask in spans.items() if span != own_span):
                    found.add((view.leaf, axis))
    return found


def _all_but_axis(view: LeafView, axis: int) -> Hashable:
    """What the views that differ only along this axis have in common."""
    return view.leaf, axis, view.box[:axis], view.box[axis + 1 :]


def _axes_to_fill_apart(graph: UnrolledGraph, slots: Sequence[Slot], attention: Attention) -> set[LeafAxis]:
    """The axes whose entries are not in series, but are still filled one at a time."""
    found = set()
    for value, view in graph.views.items():
        users = graph.users.get(value)
        for axis, length in enumerate(slots[view.leaf].shape):
            # A scan over one layer still stacks layers.
            if length == 1 and axis in dict(view.scans):
                found.add((view.leaf, axis))
            # Queries, keys and values in one leaf may each need a layout of their own.
            if users and len(view.box[axis]) < length <= 3 and _makes_scores(users[0], attention):
                found.add((view.leaf, axis))
    return found


def _makes_scores(use: Node, attention: Attention) -> bool:
    if use.kind is not Kind.MATMUL:
        return False
    head_size, _ = attention.role_of(use)
    return head_size > 0


def _scanned_together_with(known: set[LeafAxis], graph: UnrolledGraph) -> set[LeafAxis]:
    """If a scan runs over the layers of one leaf, it runs over the layers of all its leaves."""
    by_scan: dict[int, set[LeafAxis]] = {}
    for view in graph.views.values():
        for axis, scan in view.scans:
            by_scan.setdefault(scan, set()).add((view.leaf, axis))
    return {axis for axes in by_scan.values() if not known.isdisjoint(axes) for axis in axes}
