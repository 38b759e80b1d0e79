"""The parts of a model's leaves that are filled one at a time, and how the model uses each."""

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from fluximport.dataflow.attention import Attention
from fluximport.dataflow.graph import Node, Shape
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import joined_sizes, product_axes
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import BROADCAST, Factor, Factors, View, flat, in_leaf_order, size_of
from fluximport.parity.recording import Array
from fluximport.rules.model import Slot


@dataclass(frozen=True)
class Product:
    """A use of a weight as a matrix or as a convolution's kernel."""

    operand: int
    summed: tuple[tuple[int, Factors], ...]
    """Each axis of the operand that is summed over, with the factors of the leaf that meet it."""
    inputs: Factors
    outputs: Factors
    window: Factors = ()
    groups: int = 1
    parts: tuple[int, ...] = ()
    """The numbers of features that the operand joins, if it is a concatenation."""

    def rows(self, operand: Array) -> Array:
        """The operand with a row for each token or pixel, and its features in the leaf's order."""
        axes = [axis for axis, _ in self.summed]
        operand = operand.transpose([axis for axis in range(operand.ndim) if axis not in axes] + axes)
        met = [factor for _, factors in self.summed for factor in factors if factor.size > 1]
        if self.groups == 1 and tuple(met) != in_leaf_order(met):
            order = [1 + met.index(factor) for factor in in_leaf_order(met)]
            operand = operand.reshape(-1, *(factor.size for factor in met)).transpose(0, *order)
        return operand.reshape(-1, size_of(self.inputs) * self.groups)


@dataclass(eq=False)
class ModelWeight:
    """A leaf, or one layer's entry of a leaf that stacks layers."""

    slot: Slot
    box: tuple[range, ...]
    stacked: tuple[int, ...]
    """The axes of the leaf that it is one entry of."""
    views: list[int] = field(default_factory=list)
    uses: list[tuple[Node, int]] = field(default_factory=list)
    """Each operation that takes it, and the view that it takes."""
    bit: int = 0
    product: Product | None = None
    leader: "ModelWeight | None" = None
    """The matrix that it is the bias of."""
    siblings: list["ModelWeight"] = field(default_factory=list)
    """The weights that are applied to the same value, itself included."""
    alike: int = 1
    """How many weights of the model have its size."""
    is_recurrent: bool = False
    is_variance: bool = False
    """Whether an epsilon is added to it before a square root."""
    head: int = 0
    """The size of a head, if it makes attention's queries or keys."""
    is_value: bool = False
    """Whether it makes attention's values, and nothing else."""
    is_last: bool = False
    """Whether no matrix is applied after it."""

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.box))

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.slot.dtype.kind not in "iub"

    @property
    def is_attention(self) -> bool:
        """Whether it makes queries, keys or values."""
        return self.head > 0 or self.is_value

    @property
    def is_vector(self) -> bool:
        return self.product is None and self.size == max(self.shape, default=1)

    @property
    def factors(self) -> Factors:
        return tuple(Factor(axis, 1, size) for axis, size in enumerate(self.shape) if axis not in self.stacked)

    @property
    def node(self) -> Node:
        return self.uses[0][0]

    @functools.cached_property
    def place(self) -> Hashable:
        """What the weight has in common with its counterpart in another block."""
        return re.sub(r"\d+", "", self.slot.path), self.shape

    @property
    def name(self) -> str:
        entries = ", ".join(str(self.box[axis].start) for axis in self.stacked)
        return f"{self.slot.path}[{entries}]" if entries else self.slot.path


class ModelWeights:
    """The weights of a graph in the order of their first use. `masks` has the bits of those behind each value."""

    def __init__(self, graph: UnrolledGraph, slots: Sequence[Slot]) -> None:
        self._graph = graph
        self.attention = Attention(graph, graph.views.keys())
        stacked = self._stacked_axes(slots)
        found: dict[tuple[int, tuple[range, ...]], ModelWeight] = {}
        self.of_view: dict[int, ModelWeight] = {}
        for node in graph.nodes:
            for value in filter(graph.views.__contains__, node.operands):
                view = graph.views[value]
                slot, axes = slots[view.leaf], stacked[view.leaf]
                box = tuple(view.box[axis] if axis in axes else range(size) for axis, size in enumerate(slot.shape))
                weight = found.setdefault((view.leaf, box), ModelWeight(slot, box, axes, bit=1 << len(found)))
                weight.uses.append((node, value))
                if value not in self.of_view:
                    weight.views.append(value)
                    self.of_view[value] = weight
        self.all = list(found.values())
        self.masks = self._spread({value: weight.bit for value, weight in self.of_view.items()})
        families: dict[object, list[ModelWeight]] = {}
        sizes = Counter(weight.size for weight in self.all)
        for weight in self.all:
            weight.alike = sizes[weight.size]
            weight.is_variance = weight.node.results[0] in graph.epsilons
            weight.product = self._product(weight)
            weight.leader = self._leader(weight)
            weight.is_recurrent = bool(self._met(*weight.uses[-1], self.masks) & weight.bit)
            weight.siblings = families.setdefault(self._applied_to(weight), [])
            weight.siblings.append(weight)
            weight.head, weight.is_value = self.attention.role_of(weight.node)
        inner = self.behind(weight.product.operand for weight in self.all if weight.product)
        for weight in self.all:
            weight.is_last = not weight.bit & inner

    def behind(self, values: Iterable[int]) -> int:
        """The bits of the weights that these values depend on."""
        return functools.reduce(operator.or_, (self.masks[value] for value in values), 0)

    def among(self, mask: int) -> list[ModelWeight]:
        return [weight for weight in self.all if weight.bit & mask]

    def _applied_to(self, weight: ModelWeight) -> Hashable:
        """What a weight has in common with its siblings."""
        if weight.product is None:
            return weight.node
        origin = self._graph.origin(weight.product.operand)
        # Each use of the model's input may be a constant of its own.
        return self._graph.constants[origin].tobytes() if origin in self._graph.constants else origin

    def _spread(self, bits: dict[int, int]) -> list[int]:
        masks = [bits.get(value, 0) for value in range(len(self._graph.shapes))]
        for node in self._graph.nodes:
            mask = 0
            for operand in node.operands:
                mask |= masks[operand]
            for result in node.results:
                masks[result] = mask
        return masks

    def _met(self, node: Node, value: int, masks: Sequence[int]) -> int:
        """The mask of the first activation that a weight is combined with."""
        graph = self._graph
        for _ in range(8):
            mask = 0
            for other in node.operands:
                if other != value and other not in graph.views:
                    mask |= masks[other]
            value = node.results[0]
            if mask or node.is_product or value not in graph.users:
                return mask
            node = graph.users[value][0]
        return 0

    def _stacked_axes(self, slots: Sequence[Slot]) -> dict[int, tuple[int, ...]]:
        """The axes whose entries are used one after another. Experts run side by side, and stay in one weight."""
        views = self._graph.views
        masks = self._spread({value: 1 << number for number, value in enumerate(views)})
        entries: dict[tuple[int, int], set[range]] = {}
        lines: dict[object, dict[range, int]] = {}
        for number, view in enumerate(views.values()):
            for axis, span in enumerate(view.box):
                entries.setdefault((view.leaf, axis), set()).add(span)
                spans = lines.setdefault(_line(view, axis), {})
                spans[span] = spans.get(span, 0) | 1 << number
        serial = set()
        for value, view in views.items():
            met = self._met(self._graph.users[value][0], value, masks) if value in self._graph.users else 0
            for axis, span in enumerate(view.box):
                others = (bits for other, bits in lines[_line(view, axis)].items() if other != span)
                is_lone_step = slots[view.leaf].shape[axis] == 1 and axis in dict(view.scans)
                # Keys and values in one leaf may each need a layout of their own.
                is_key = len(span) < slots[view.leaf].shape[axis] <= 3 and self._makes_keys(value)
                if is_lone_step or is_key or any(met & bits for bits in others):
                    serial.add((view.leaf, axis))
        scanned = {(view.leaf, axis, scan) for view in views.values() for axis, scan in view.scans}
        serial_scans = {scan for leaf, axis, scan in scanned if (leaf, axis) in serial}
        serial |= {(leaf, axis) for leaf, axis, scan in scanned if scan in serial_scans}
        return {
            leaf: tuple(
                axis
                for axis, size in enumerate(slots[leaf].shape)
                if (leaf, axis) in serial and [len(span) for span in entries[leaf, axis]] == [1] * size
            )
            for leaf in {view.leaf for view in views.values()}
        }

    def _makes_keys(self, view: int) -> bool:
        users = self._graph.users.get(view, [])
        return any(node.kind is Kind.MATMUL and self.attention.role_of(node)[0] for node in users[:1])

    def _product(self, weight: ModelWeight) -> Product | None:
        node, value = weight.uses[0]
        axes = product_axes(self._graph, node, value)
        # Of two weights that are multiplied, the right one counts as the matrix.
        if axes is None or (value == node.operands[0] and axes.operand in self._graph.views):
            return None
        operand, view, groups = axes.operand, self._graph.views[value], axes.groups
        summed = [(theirs, view.axes[ours]) for theirs, ours in axes.summed]
        window = [view.axes[axis] for axis in axes.window]
        inputs, window_factors = (_own(weight, view, flat(g)) for g in ([factors for _, factors in summed], window))
        if inputs is None or window_factors is None or not summed:
            return None
        taken = {factor.axis for factor in (*inputs, *window_factors)}
        rest = [factor for factor in flat(view.axes) if factor.axis in taken and factor not in inputs + window_factors]
        outputs = in_leaf_order([*rest, *(factor for factor in weight.factors if factor.axis not in taken)])
        if size_of(inputs) * groups != math.prod(self._graph.shapes[operand][axis] for axis, _ in summed):
            return None
        parts = self._parts(operand, summed[0][0]) if len(inputs) == len(summed) == 1 else ()
        return Product(operand, tuple(summed), in_leaf_order(inputs), outputs, window_factors, groups, parts)

    def _parts(self, operand: int, axis: int) -> tuple[int, ...]:
        sizes = joined_sizes(self._graph, operand)
        is_whole_axis = sum(sizes) == self._graph.shapes[operand][axis]
        return sizes if is_whole_axis and 0 not in sizes else ()

    def _leader(self, weight: ModelWeight) -> ModelWeight | None:
        node, value = weight.uses[0]
        if node.kind is not Kind.ADD:
            return None
        maker = self._graph.makers.get(self._graph.origin(node.operands[node.operands[0] == value]))
        for operand in maker.operands if maker and maker.is_product else ():
            if (other := self.of_view.get(operand)) and other.product and size_of(other.product.outputs) == weight.size:
                return other
        return None


def _line(view: View, axis: int) -> object:
    """What the views that differ only along this axis have in common."""
    return view.leaf, axis, view.box[:axis], view.box[axis + 1 :]


def _own(weight: ModelWeight, view: View, factors: Factors) -> Factors | None:
    """The factors that are the weight's, or None if the view has only part of one of their axes."""
    own = tuple(factor for factor in factors if factor.axis not in (BROADCAST, *weight.stacked))
    return own if all(view.box[factor.axis] == weight.box[factor.axis] for factor in own) else None
