"""The ways in which a source of some shape could be laid out in a weight.

For a [16, 4, 8] kernel of queries and a [32, 16] source, the layouts include

    outputs, then inputs                      no assumption
    the same with rotary pairs interleaved    assumes that two parts of a head swap
    either, times 8 ** -0.5                   assumes a scale

A search pays for each assumption once, however many weights use it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fluximport.dataflow.factors import Factors, flat, regroup, size_of
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.primitives import Kind
from fluximport.discovery.axis_orders import (
    NO_ASSUMPTIONS,
    Assumptions,
    feature_orders,
    leading_sizes,
    longer_than_one,
    orders_for_shape,
)
from fluximport.discovery.recipes import Layout, Scale
from fluximport.discovery.weights import MatrixUse, ModelWeight

Variant = tuple[Assumptions, Layout]
"""A layout, with what it takes for granted."""

_IN_OUT: Assumptions = frozenset({"in_out"})
# Padding rounds a size up, so a source that is off by more than this factor belongs elsewhere.
MOST_RESIZING = 4


def layouts(
    weight: ModelWeight, shape: Shape, features: Shape, inputs: Factors | None, may_scale: bool
) -> list[Variant]:
    """The layouts for a source of this shape, those with the fewest assumptions first.

    Args:
        features: How the model divides the weight's outputs.
        inputs: The order in which PyTorch has the weight's inputs, where the operand shows it.
        may_scale: Whether the scale of attention's scores may be folded into the weight.
    """
    found = _rearrangements(weight, shape, features, inputs)
    if not found:
        return []
    # What every layout needs follows from the shapes, and is no assumption.
    certain = frozenset.intersection(*(assumptions for assumptions, _ in found))
    variants = []
    for more, scale, offset in _arithmetic(weight, may_scale):
        for assumptions, layout in found:
            variants.append((assumptions - certain | more, replace(layout, scale=scale, offset=offset)))
    return sorted(variants, key=lambda variant: len(variant[0]))


def _rearrangements(weight: ModelWeight, shape: Shape, features: Shape, inputs: Factors | None) -> list[Variant]:
    """The layouts that only move, pad or leave out elements."""
    product = weight.product
    has_padded_inputs = product is not None and inputs is not None and size_of(inputs) < size_of(product.inputs)
    if math.prod(shape) != weight.size or has_padded_inputs:
        resized = _resized_matrix(weight, shape, inputs) if product else _resized_table(weight, shape)
        return list(resized) or list(_padded_experts(weight, shape))
    if product:
        found = list(_of_product(product, shape, features, inputs, weight.head))
        # Once the operand has matched, a plain matrix that does not fit its inputs is the wrong one.
        is_settled = bool(inputs) and len(shape) < 3
        return found if found or is_settled else _by_shape(weight, shape)
    return _of_vector(weight, shape, features) if _is_vector(weight) else _by_shape(weight, shape)


def _is_vector(weight: ModelWeight) -> bool:
    return len(longer_than_one(weight.factors)) < 2


def _of_vector(weight: ModelWeight, shape: Shape, features: Shape) -> list[Variant]:
    orders = feature_orders(weight.factors, features)
    found = [(assumptions, Layout(order)) for assumptions, order in orders if regroup(order, shape)]
    return found or [(NO_ASSUMPTIONS, Layout(weight.factors))]


def _by_shape(weight: ModelWeight, shape: Shape) -> list[Variant]:
    # Kernels that are joined for one product are most likely [in, out].
    orders = orders_for_shape(weight.factors, shape, is_transposed=weight.node.kind is Kind.CONCATENATE)
    return [(assumptions, Layout(order)) for assumptions, order in orders]


def _arithmetic(weight: ModelWeight, may_scale: bool) -> Iterator[tuple[Assumptions, Scale | None, int]]:
    """Each scale and offset that a port may fold into the weight, starting with none."""
    yield NO_ASSUMPTIONS, None, 0
    if not weight.is_float:
        return
    kind, size = weight.node.kind, 0
    if weight.product:
        size = weight.head if may_scale else 0
    elif kind is Kind.LOOKUP and len(weight.factors) == 2:
        size = weight.factors[-1].size
    elif _is_vector(weight) or kind in (Kind.MULTIPLY, Kind.ADD):
        for amount in (1, -1):
            yield frozenset({("offset", amount)}), None, amount
        # Where queries are normalised, the scale can only be folded into that norm.
        size = weight.head if kind is Kind.MULTIPLY and may_scale else 0
    if size > 1:
        for power in (-0.5, 0.5):
            yield frozenset({("scale", weight, size, power)}), Scale(size, power), 0


def _of_product(
    product: MatrixUse, shape: Shape, features: Shape, inputs: Factors | None, head: int
) -> Iterator[Variant]:
    """The layouts of a matrix or a kernel: each order of its outputs, with each order of its inputs."""
    input_orders = [(NO_ASSUMPTIONS, inputs)] if inputs else _input_orders(product, shape)
    is_convolution = bool(product.window) and len(shape) == len(product.window) + 2
    for of_outputs, outputs in feature_orders(product.outputs, features, head):
        for of_inputs, ordered_inputs in input_orders:
            ordered = replace(product, outputs=outputs, inputs=ordered_inputs)
            ways = _as_kernel(ordered, shape) if is_convolution else _as_matrix(ordered, shape, bool(inputs))
            for assumptions, layout in _distinct(ways, shape):
                yield assumptions | of_outputs | of_inputs, layout


def _as_kernel(product: MatrixUse, shape: Shape) -> list[Variant]:
    """The source as the weight of a convolution, [out, in, *window], or of a transposed one, [in, out, *window]."""
    if shape[2:] != tuple(factor.size for factor in product.window):
        return []
    ways: list[Variant] = []
    if shape[0] == size_of(product.outputs):
        ways.append((NO_ASSUMPTIONS, Layout(product.outputs + product.inputs + product.window)))
    if (channels := _channels_of_transposed(product, shape)) is not None:
        ways.append((_IN_OUT, Layout(channels + product.window, in_out=True)))
    if size_of(product.window) == 1:
        return ways

    axes = tuple(factor.axis for factor in product.window)
    flipped = [(assumptions | {"flip"}, replace(layout, flipped=axes)) for assumptions, layout in ways]
    if len(ways) == 2 and ways[0][1].order == ways[1][1].order:
        # A depthwise kernel has one order either way, and only the flip tells that it is transposed.
        return [ways[0], (frozenset({"flip"}), flipped[1][1])]
    return ways + flipped


def _channels_of_transposed(product: MatrixUse, shape: Shape) -> Factors | None:
    """A kernel's channels in the order of a transposed convolution's weight, if the shape is that of one."""
    outputs, inputs = product.outputs, product.inputs
    by_group = regroup(outputs, (product.groups, shape[1]))
    if shape[0] != size_of(inputs) * product.groups or not by_group:
        return None
    if product.groups == 1:
        return inputs + outputs
    is_depthwise = size_of(inputs) == shape[1] == 1
    return outputs + inputs if is_depthwise else by_group[0] + inputs + by_group[1]


def _as_matrix(product: MatrixUse, shape: Shape, has_matched: bool) -> list[Variant]:
    """The source as a matrix, or as a matrix for each head or expert. `has_matched` says that the inputs are known."""
    outputs, inputs, window = product.outputs, product.inputs, product.window
    ways: list[Variant] = []
    if size_of(outputs) in leading_sizes(shape):
        ways.append((NO_ASSUMPTIONS, Layout(outputs + inputs + window)))
        if size_of(window) > 1:
            ways.append((frozenset({"channels last"}), Layout(outputs + window + inputs)))
    may_start_with_inputs = len(shape) == 2 or not has_matched or shape[:1] == (size_of(inputs),)
    if size_of(inputs + window) in leading_sizes(shape) and may_start_with_inputs:
        ways.append((_IN_OUT, Layout(inputs + window + outputs, in_out=True)))
    return ways + _as_experts(product, shape) if len(shape) == 3 else ways


def _as_experts(product: MatrixUse, shape: Shape) -> list[Variant]:
    """The source as [experts, in, out], or as [experts, out, in] where the product also sums over the experts."""
    outputs, inputs = product.outputs, product.inputs
    ways: list[Variant] = []
    if shape[1] == size_of(inputs) and (by_expert := regroup(outputs, (shape[0], shape[2]))):
        ways.append((_IN_OUT, Layout(by_expert[0] + inputs + by_expert[1], in_out=True)))
    if len(inputs) > 1 and shape == (inputs[0].size, size_of(outputs), size_of(inputs[1:])):
        ways.append((NO_ASSUMPTIONS, Layout(inputs[:1] + outputs + inputs[1:])))
    return ways


def _distinct(variants: list[Variant], shape: Shape) -> list[Variant]:
    """The variants that fit the shape, without those that differ from an earlier one only in axes of size one."""
    found: dict[object, Variant] = {}
    for assumptions, layout in variants:
        if regroup(layout.order, shape):
            found.setdefault((tuple(longer_than_one(layout.order)), layout.flipped), (assumptions, layout))
    return list(found.values())


def _input_orders(product: MatrixUse, shape: Shape) -> list[tuple[Assumptions, Factors]]:
    # A dense layer on patches usually has channels last, where the convolution that it stands for has them first.
    is_patch = not product.window and len(shape) > 2 and 1 < shape[1] < size_of(product.inputs)
    if is_patch and (groups := regroup(product.inputs, (*shape[2:], shape[1]))):
        return [(NO_ASSUMPTIONS, groups[-1] + flat(groups[:-1])), (frozenset({"channels first"}), product.inputs)]
    return list(feature_orders(product.inputs, tuple(factor.size for factor in product.inputs)))


def _resized_matrix(weight: ModelWeight, shape: Shape, inputs: Factors | None) -> Iterator[Variant]:
    """A matrix with more or fewer outputs than the weight along one axis, or with only the `inputs` that it has."""
    product = weight.product
    assert product is not None
    inputs = inputs or product.inputs
    count, remainder = divmod(math.prod(shape), size_of(inputs + product.window))
    if remainder or len(shape) < 2:
        return
    choices: dict[Factors, None] = {}
    for at, factor in enumerate(product.outputs):
        size, remainder = divmod(count * factor.size, size_of(product.outputs))
        is_whole_axis = factor.size == weight.shape[factor.axis] > 1
        if not remainder and is_whole_axis and max(size, factor.size) <= MOST_RESIZING * min(size, factor.size):
            choices[(*product.outputs[:at], factor._replace(size=size), *product.outputs[at + 1 :])] = None
    for outputs in choices:
        features = tuple(factor.size for factor in outputs)
        yield from _of_product(replace(product, outputs=outputs), shape, features, inputs, 0)


def _padded_experts(weight: ModelWeight, shape: Shape) -> Iterator[Variant]:
    """A matrix for each expert, of which the weight has one axis longer than the source has it."""
    if len(shape) != 3 or len(weight.factors) != 3:
        return
    for order in itertools.permutations(weight.factors):
        stored = tuple(factor._replace(size=size) for size, factor in zip(shape, order, strict=True))
        resized = [factor for factor in stored if factor not in order]
        is_padded = size_of(stored) < weight.size <= MOST_RESIZING * size_of(stored)
        if stored[0] == order[0] and len(resized) == 1 and is_padded:
            yield NO_ASSUMPTIONS, Layout(stored)


def _resized_table(weight: ModelWeight, shape: Shape) -> Iterator[Variant]:
    """A table with more or fewer rows than the weight, as with a padded vocabulary."""
    factors = longer_than_one(weight.factors)
    sizes = [size for size in shape if size > 1] if len(shape) > 2 else shape
    if len(sizes) != 2 or len(factors) != 2 or sizes[1] != factors[1].size:
        return
    units = tuple(factor for factor in weight.factors if factor.size == 1)
    layout = Layout((*units, factors[0]._replace(size=sizes[0]), factors[1]))
    yield NO_ASSUMPTIONS, layout
    # OPT and BART keep unused rows before their first position.
    if sizes[0] > factors[0].size:
        yield frozenset({"skipped rows"}), replace(layout, skipped=sizes[0] - factors[0].size)
