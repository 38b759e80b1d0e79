"""The ways in which a source of some shape could be laid out in a weight.

Each comes with the assumptions from the plainest way that it needs. A search pays for each assumption once, however
many weights use it, since a model that interleaves its queries interleaves its keys too.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from fluximport.dataflow.factors import Factor, Factors, flat, in_leaf_order, regroup, size_of
from fluximport.dataflow.graph import Shape
from fluximport.dataflow.primitives import Kind
from fluximport.discovery.recipes import Layout, Scale
from fluximport.discovery.weights import MatrixUse, ModelWeight

Assumptions = frozenset[Hashable]
Variant = tuple[Assumptions, Layout]
_PLAIN: Assumptions = frozenset()
_MOST_SWAPS = 3


def layouts(
    weight: ModelWeight, shape: Shape, features: Shape, inputs: Factors | None, is_query: bool
) -> list[Variant]:
    """`features` divides the weight's outputs. `inputs` is the order of its inputs, where the operand shows it."""
    is_padded = weight.product is not None and inputs is not None and size_of(inputs) < size_of(weight.product.inputs)
    if math.prod(shape) != weight.size or is_padded:
        found = list(_resized_matrix(weight, shape, inputs) if weight.product else _resized_table(weight, shape))
        found = found or list(_padded_experts(weight, shape))
    elif weight.product:
        found = list(_of_product(weight.product, shape, features, inputs, weight.head))
        found = found or ([] if inputs and len(shape) < 3 else list(_by_shape(weight, shape)))
    elif sum(factor.size > 1 for factor in weight.factors) < 2:
        found = [
            (tags, Layout(order)) for tags, order in _reorderings(weight.factors, features) if regroup(order, shape)
        ]
        found = found or [(_PLAIN, Layout(weight.factors))]
    else:
        found = list(_by_shape(weight, shape))
    if not found:
        return []
    common = frozenset.intersection(*(tags for tags, _ in found))
    varied = [
        (tags - common | more, replace(layout, scale=scale, offset=offset))
        for more, scale, offset in _arithmetic(weight, is_query)
        for tags, layout in found
    ]
    return sorted(varied, key=lambda variant: len(variant[0]))


def _arithmetic(weight: ModelWeight, is_query: bool) -> Iterator[tuple[Assumptions, Scale | None, int]]:
    yield _PLAIN, None, 0
    sizes = []
    if not weight.is_float:
        return
    if weight.product:
        sizes = [weight.head] if is_query else []
    elif weight.node.kind is Kind.LOOKUP and len(weight.factors) == 2:
        sizes = [weight.factors[-1].size]
    elif sum(factor.size > 1 for factor in weight.factors) < 2 or weight.node.kind in (Kind.MULTIPLY, Kind.ADD):
        yield from ((frozenset({("offset", amount)}), None, amount) for amount in (1, -1))
        # Where queries are normalised, the scale can only be folded into that norm.
        sizes = [weight.head] if weight.node.kind is Kind.MULTIPLY and is_query else []
    for size, power in itertools.product(sizes, (-0.5, 0.5)):
        if size > 1:
            yield frozenset({("scale", weight, size, power)}), Scale(size, power), 0


def _reorderings(factors: Factors, shape: Shape, head: int = 0) -> list[tuple[Assumptions, Factors]]:
    """The orders that a source may keep these features in. An assumption is a pair of factors that swap."""
    parts = [factor for factor in flat(regroup(factors, shape) or [factors]) if factor.size > 1]
    spans = (range(start, stop) for start, stop in itertools.combinations(range(len(parts) + 1), 2))
    heads = [
        set(span)
        for span in spans
        if size_of(parts[span.start : span.stop]) == head
        and parts[span[-1]].stride == 1
        and parts[span[0]].axis == parts[span[-1]].axis
    ]
    found: list[tuple[Assumptions, Factors]] = []
    for order in itertools.permutations(range(len(parts))) if len(parts) < 6 else [range(len(parts))]:
        # Factors that stay side by side move as one.
        runs = [list(run) for _, run in itertools.groupby(enumerate(order), lambda pair: pair[1] - pair[0])]
        blocks = [(run[0][1], size_of(parts[at] for _, at in run)) for run in runs]
        swaps = [(b[1], a[1]) for a, b in itertools.combinations(blocks, 2) if a > b]
        if len(swaps) <= _MOST_SWAPS:
            # PyTorch keeps the features of a head together and innermost, however it pairs them for rotation.
            is_odd = bool(heads) and not any(set(order[-len(span) :]) == span for span in heads)
            found.append(
                (frozenset([*swaps, *[tuple(order)] * is_odd]), _with_units([parts[at] for at in order], factors))
            )
    return found


def _with_units(order: list[Factor], factors: Factors) -> Factors:
    """Put back the axes of size one. No values can place them, so a single head goes before its features."""
    for unit in (factor for factor in factors if factor.size == 1):
        later = [factor.axis for factor in order if factor.axis > unit.axis and factor.size > 1]
        axis = min(later) if later else max((factor.axis for factor in order if factor.size > 1), default=None)
        order.insert(next((at for at, factor in enumerate(order) if factor.axis == axis), len(order)), unit)
    return tuple(order)


def _of_product(
    product: MatrixUse, shape: Shape, features: Shape, inputs: Factors | None, head: int
) -> Iterator[Variant]:
    ends = {1, *itertools.accumulate(shape, operator.mul)}
    window = product.window
    for (out_tags, outs), (in_tags, ins) in itertools.product(
        _reorderings(product.outputs, features, head), [(_PLAIN, inputs)] if inputs else _input_orders(product, shape)
    ):
        ways: list[Variant] = []
        if window and len(shape) == len(window) + 2:
            if shape[2:] != tuple(factor.size for factor in window):
                return
            if shape[0] == size_of(outs):
                ways.append((_PLAIN, Layout(outs + ins + window)))
            if shape[0] == size_of(ins) * product.groups and (by_group := regroup(outs, (product.groups, shape[1]))):
                order = outs + ins if size_of(ins) == shape[1] == 1 else by_group[0] + ins + by_group[1]
                if product.groups == 1:
                    order = ins + outs
                ways.append((frozenset({"in_out"}), Layout(order + window, in_out=True)))
            if size_of(window) > 1:
                axes = tuple(factor.axis for factor in window)
                ways += [(tags | {"flip"}, replace(layout, flipped=axes)) for tags, layout in ways]
            if len(ways) == 4 and ways[0][1].order == ways[1][1].order:
                ways = [ways[0], (frozenset({"flip"}), ways[3][1])]
        else:
            if size_of(outs) in ends:
                ways.append((_PLAIN, Layout(outs + ins + window)))
                if size_of(window) > 1:
                    ways.append((frozenset({"channels last"}), Layout(outs + window + ins)))
            if size_of(ins + window) in ends and (len(shape) == 2 or not inputs or shape[0] == size_of(ins)):
                ways.append((frozenset({"in_out"}), Layout(ins + window + outs, in_out=True)))
            if len(shape) == 3 and shape[1] == size_of(ins) and (split := regroup(outs, (shape[0], shape[2]))):
                ways.append((frozenset({"in_out"}), Layout(split[0] + ins + split[1], in_out=True)))
            if len(shape) == 3 and len(ins) > 1 and shape == (ins[0].size, size_of(outs), size_of(ins[1:])):
                ways.append((_PLAIN, Layout(ins[:1] + outs + ins[1:])))
        seen = set()
        for tags, layout in ways:
            key = (tuple(factor for factor in layout.order if factor.size > 1), layout.flipped)
            if regroup(layout.order, shape) and key not in seen:
                seen.add(key)
                yield tags | out_tags | in_tags, layout


def _input_orders(product: MatrixUse, shape: Shape) -> list[tuple[Assumptions, Factors]]:
    orders = _reorderings(product.inputs, tuple(factor.size for factor in product.inputs))
    # A dense layer on patches usually has channels last, where the convolution that it stands for has them first.
    is_patch = not product.window and len(shape) > 2 and 1 < shape[1] < size_of(product.inputs)
    if is_patch and (groups := regroup(product.inputs, (*shape[2:], shape[1]))):
        return [(_PLAIN, groups[-1] + flat(groups[:-1])), (frozenset({"channels first"}), product.inputs)]
    return orders


def _by_shape(weight: ModelWeight, shape: Shape) -> Iterator[Variant]:
    """The orders of the weight's axes that give the source's shape, or else that merge or split into it."""
    factors = [factor for factor in weight.factors if factor.size > 1]
    if weight.node.kind is Kind.CONCATENATE and len(factors) == 2:
        factors.reverse()  # Kernels that are joined for one product are most likely [in, out].
    sizes = [size for size in shape if size > 1]
    orders = list(itertools.permutations(factors)) if len(factors) < 6 else [tuple(factors)]
    exact = [order for order in orders if [factor.size for factor in order] == sizes]
    ends = set(itertools.accumulate(sizes, operator.mul))
    merged = (o for o in orders if ends <= set(itertools.accumulate((factor.size for factor in o), operator.mul)))
    for number, order in enumerate(exact or list(merged) or [o for o in orders[:1] if regroup(o, shape)]):
        assumption = ("axes", *(factors.index(factor) for factor in order))
        yield frozenset({assumption} if number else ()), Layout(_with_units_in_place(order, weight.factors, shape))


def _with_units_in_place(order: Sequence[Factor], factors: Factors, shape: Shape) -> Factors:
    if tuple(order) == in_leaf_order(order):
        return factors
    units, rest = [factor for factor in factors if factor.size == 1], list(order)
    if len(shape) != len(factors) or shape.count(1) != len(units):
        return _with_units(rest, factors)
    return tuple((units if size == 1 else rest).pop(0) for size in shape)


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
        # Padding rounds a size up, so a source of quite another size belongs elsewhere.
        if not remainder and is_whole_axis and factor.size <= 4 * size <= 16 * factor.size:
            choices[(*product.outputs[:at], factor._replace(size=size), *product.outputs[at + 1 :])] = None
    for outputs in choices:
        features = tuple(factor.size for factor in outputs)
        yield from _of_product(replace(product, outputs=outputs), shape, features, inputs, 0)


def _padded_experts(weight: ModelWeight, shape: Shape) -> Iterator[Variant]:
    """A matrix for each expert, of which the weight has one axis longer than the source has it."""
    if len(shape) != 3 or len(weight.factors) != 3:
        return
    for order in itertools.permutations(weight.factors):
        padded = [(size, factor.size) for size, factor in zip(shape, order, strict=True) if size != factor.size]
        if order[0].size == shape[0] and len(padded) == 1 and padded[0][0] < padded[0][1] <= 4 * padded[0][0]:
            yield _PLAIN, Layout(tuple(factor._replace(size=size) for size, factor in zip(shape, order, strict=True)))


def _resized_table(weight: ModelWeight, shape: Shape) -> Iterator[Variant]:
    """A table with more or fewer rows than the weight, as with a padded vocabulary."""
    factors = [factor for factor in weight.factors if factor.size > 1]
    sizes = [size for size in shape if size > 1] if len(shape) > 2 else shape
    if len(sizes) != 2 or len(factors) != 2 or sizes[1] != factors[1].size:
        return
    units = tuple(factor for factor in weight.factors if factor.size == 1)
    layout = Layout((*units, factors[0]._replace(size=sizes[0]), factors[1]))
    yield _PLAIN, layout
    # OPT and BART keep unused rows before their first position.
    if sizes[0] > factors[0].size:
        yield frozenset({"skipped rows"}), replace(layout, skipped=sizes[0] - factors[0].size)
