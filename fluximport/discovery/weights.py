"""The model's weights, and what the data flow shows about how each is used.

A weight is what the search fills at once. Most are whole leaves. A leaf that stacks layers has one for each layer,
because those are used one after another:

    leaf                         weights
    head/kernel [32, 50]         head/kernel
    blocks/up [2, 32, 48]        blocks/up[0] and blocks/up[1], if a scan runs over the first axis
    experts/up [4, 32, 48]       experts/up, since experts run side by side

Throughout discovery, a weight belongs to the JAX model and a tensor belongs to the checkpoint.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from fluximport.dataflow.attention import Attention
from fluximport.dataflow.factors import NO_AXIS, Factor, Factors, flat, in_leaf_order, size_of
from fluximport.dataflow.graph import Node, Shape
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import joined_sizes, product_axes
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import LeafView
from fluximport.discovery.axis_orders import longer_than_one
from fluximport.discovery.stacked_axes import mask_of_first_activation, spread_masks, stacked_axes
from fluximport.parity.recording import Array
from fluximport.rules.model import Slot

WeightMask = int
"""A set of weights, as the sum of their `bit`s. Every value of a graph has one, so Python's sets would be too large."""


@dataclass(frozen=True)
class MatrixUse:
    """A use of a weight as a matrix or as a convolution's kernel."""

    operand: int
    """The value that the weight is applied to."""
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
        feature_axes = [axis for axis, _ in self.summed]
        token_axes = [axis for axis in range(operand.ndim) if axis not in feature_axes]
        operand = operand.transpose(token_axes + feature_axes)
        as_computed = tuple(factor for _, factors in self.summed for factor in factors if factor.size > 1)
        as_stored = in_leaf_order(as_computed)
        if self.groups == 1 and as_computed != as_stored:
            operand = operand.reshape(-1, *(factor.size for factor in as_computed))
            operand = operand.transpose(0, *(1 + as_computed.index(factor) for factor in as_stored))
        return operand.reshape(-1, size_of(self.inputs) * self.groups)


@dataclass(eq=False)
class ModelWeight:
    """A leaf, or one layer's entry of a leaf that stacks layers. `ModelWeights` sets what is known of its use."""

    slot: Slot
    box: tuple[range, ...]
    """The indices that it covers along each axis of the leaf."""
    stacked: tuple[int, ...]
    """The axes of the leaf that it is one entry of."""
    bit: WeightMask = 0
    uses: list[tuple[Node, int]] = field(default_factory=list)
    """Each operation that takes it, and the view that it takes."""
    product: MatrixUse | None = None
    """Set if its first use is as a matrix or a kernel."""
    bias_of: "ModelWeight | None" = None
    """The matrix that it is the bias of."""
    siblings: list["ModelWeight"] = field(default_factory=list)
    """The weights that are applied to the same value, itself included."""
    alike: int = 1
    """How many weights of the model have its size."""
    is_recurrent: bool = False
    """Whether it is applied to a value that it helped to make."""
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
        """Its own axes, which are those of the leaf but for the stacked ones."""
        return tuple(Factor(axis, 1, size) for axis, size in enumerate(self.shape) if axis not in self.stacked)

    @property
    def node(self) -> Node:
        """The first operation that takes it."""
        return self.uses[0][0]

    @functools.cached_property
    def place(self) -> Hashable:
        """What the weight has in common with its counterpart in another block."""
        return re.sub(r"\d+", "", self.slot.path), self.shape

    @property
    def name(self) -> str:
        entries = ", ".join(str(self.box[axis].start) for axis in self.stacked)
        return f"{self.slot.path}[{entries}]" if entries else self.slot.path


def mask_of(weights: Iterable[ModelWeight]) -> WeightMask:
    mask = 0
    for weight in weights:
        mask |= weight.bit
    return mask


class ModelWeights:
    """The weights of a graph whose inputs are these leaves.

    Attributes:
        all: The weights in the order of their first use.
        of_view: The weight that each view in the graph shows.
        masks: For each value of the graph, the weights that it depends on.
    """

    def __init__(self, graph: UnrolledGraph, slots: Sequence[Slot]) -> None:
        attention = Attention(graph, graph.views.keys())
        self._graph = graph
        self.of_view = _weights_of_views(graph, slots, stacked_axes(graph, slots, attention))
        self.all = list(dict.fromkeys(self.of_view.values()))
        self.masks = spread_masks(graph, {view: weight.bit for view, weight in self.of_view.items()})
        for weight in self.all:
            weight.product = _product_of(weight, graph)
        self._describe_uses(attention)

    def behind(self, values: Iterable[int]) -> WeightMask:
        """The weights that these values depend on."""
        mask = 0
        for value in values:
            mask |= self.masks[value]
        return mask

    def depends_on(self, value: int, weights: WeightMask) -> bool:
        """Whether the value depends on any of these weights."""
        return bool(self.masks[value] & weights)

    def among(self, mask: WeightMask) -> list[ModelWeight]:
        """The weights in a mask, in the order of their first use."""
        return [weight for weight in self.all if weight.bit & mask]

    def _describe_uses(self, attention: Attention) -> None:
        count_by_size = Counter(weight.size for weight in self.all)
        before_a_matrix = self.behind(weight.product.operand for weight in self.all if weight.product)
        by_operand: dict[Hashable, list[ModelWeight]] = {}
        for weight in self.all:
            weight.bias_of = self._matrix_of_bias(weight)
            weight.siblings = by_operand.setdefault(self._applied_to(weight), [])
            weight.siblings.append(weight)
            weight.alike = count_by_size[weight.size]
            last_node, last_view = weight.uses[-1]
            last_operand = mask_of_first_activation(self._graph, last_node, last_view, self.masks)
            weight.is_recurrent = bool(last_operand & weight.bit)
            weight.is_variance = weight.node.results[0] in self._graph.epsilons
            weight.head, weight.is_value = attention.role_of(weight.node)
            weight.is_last = not weight.bit & before_a_matrix

    def _applied_to(self, weight: ModelWeight) -> Hashable:
        """What a weight has in common with its siblings."""
        if weight.product is None:
            return weight.node
        origin = self._graph.origin(weight.product.operand)
        # Each use of the model's input may be a constant of its own.
        return self._graph.constants[origin].tobytes() if origin in self._graph.constants else origin

    def _matrix_of_bias(self, weight: ModelWeight) -> ModelWeight | None:
        """The matrix to whose product this weight is added, if it has an element for each of that matrix's outputs."""
        node, view = weight.uses[0]
        if node.kind is not Kind.ADD:
            return None
        left, right = node.operands
        other_term = right if left == view else left
        maker = self._graph.makers.get(self._graph.origin(other_term))
        if maker is None or not maker.is_product:
            return None
        for operand in maker.operands:
            matrix = self.of_view.get(operand)
            if matrix and matrix.product and size_of(matrix.product.outputs) == weight.size:
                return matrix
        return None


def _weights_of_views(
    graph: UnrolledGraph, slots: Sequence[Slot], stacked: dict[int, tuple[int, ...]]
) -> dict[int, ModelWeight]:
    """The weight behind each view, with its uses, in the order of their first use."""
    by_box: dict[tuple[int, tuple[range, ...]], ModelWeight] = {}
    of_view = {}
    for node in graph.nodes:
        for operand in node.operands:
            if view := graph.views.get(operand):
                slot, axes = slots[view.leaf], stacked[view.leaf]
                box = tuple(view.box[axis] if axis in axes else range(size) for axis, size in enumerate(slot.shape))
                weight = by_box.setdefault((view.leaf, box), ModelWeight(slot, box, axes, bit=1 << len(by_box)))
                weight.uses.append((node, operand))
                of_view[operand] = weight
    return of_view


def _product_of(weight: ModelWeight, graph: UnrolledGraph) -> MatrixUse | None:
    """The weight's first use, if that applies all of its inputs to some value."""
    node, value = weight.uses[0]
    axes = product_axes(graph, node, value)
    if axes is None or not axes.summed:
        return None
    # Of two weights that are multiplied, the right one counts as the matrix.
    if value == node.operands[0] and axes.operand in graph.views:
        return None

    view = graph.views[value]
    summed = tuple((operand_axis, view.axes[view_axis]) for operand_axis, view_axis in axes.summed)
    inputs = _own_factors(weight, view, [view_axis for _, view_axis in axes.summed])
    window = _own_factors(weight, view, axes.window)
    if inputs is None or window is None:
        return None
    lengths = [graph.shapes[axes.operand][axis] for axis, _ in summed]
    if size_of(inputs) * axes.groups != math.prod(lengths):
        return None

    outputs = _other_factors(weight, view, inputs + window)
    parts = _joined_parts(graph, axes.operand, lengths[0]) if len(inputs) == len(summed) == 1 else ()
    return MatrixUse(axes.operand, summed, in_leaf_order(inputs), outputs, window, axes.groups, parts)


def _own_factors(weight: ModelWeight, view: LeafView, axes: Iterable[int]) -> Factors | None:
    """The weight's factors along these axes of the view, or None if the view has only a slice of one of them."""
    factors = flat(view.axes[axis] for axis in axes)
    own = tuple(factor for factor in factors if factor.axis not in (NO_AXIS, *weight.stacked))
    are_whole = all(view.box[factor.axis] == weight.box[factor.axis] for factor in own)
    return own if are_whole else None


def _other_factors(weight: ModelWeight, view: LeafView, taken: Factors) -> Factors:
    """What is left of the weight: its other axes, and the rest of any axis that the view divides.

    They come in the leaf's order, unless the model rearranges the leaf before it applies it. The order that it then
    makes is most likely PyTorch's.
    """
    taken_axes = {factor.axis for factor in taken}
    other_axes = [factor for factor in weight.factors if factor.axis not in taken_axes]
    rest_of_taken_axes = [factor for factor in flat(view.axes) if factor.axis in taken_axes and factor not in taken]
    in_leaf = in_leaf_order(other_axes + rest_of_taken_axes)
    in_view = tuple(f for f in flat(view.axes) if f.axis not in (NO_AXIS, *weight.stacked) and f not in taken)
    is_whole = size_of(in_view) == size_of(in_leaf)
    is_rearranged = longer_than_one(in_view) != longer_than_one(in_leaf_order(in_view))
    return in_view if is_whole and is_rearranged else in_leaf


def _joined_parts(graph: UnrolledGraph, operand: int, features: int) -> tuple[int, ...]:
    """The sizes of the values whose concatenation gives the operand its features, if one does."""
    sizes = joined_sizes(graph, operand)
    return sizes if sum(sizes) == features and 0 not in sizes else ()
