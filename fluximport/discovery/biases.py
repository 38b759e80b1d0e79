"""The recipe for a bias, from that of its matrix: the same cuts, joins and order, along the outputs."""

import math
from dataclasses import replace

from fluximport.dataflow.factors import Factors, flat, in_leaf_order, regroup, size_of
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Layout, Piece, Recipe, Source
from fluximport.discovery.weights import ModelWeight


def bias_for(weight: ModelWeight, matrix: Recipe, inventory: Inventory) -> Recipe | None:
    """The recipe for a bias that goes with this recipe for its matrix, if PyTorch's layers have biases."""
    assert weight.bias_of is not None and weight.bias_of.product is not None
    if matrix.source is None:
        return None
    output_axis = int(matrix.layout.in_out)
    source = _bias_source(matrix.source, output_axis, inventory)
    if source is None:
        return None
    axes = {factor.axis for factor in weight.bias_of.product.outputs}
    outputs = tuple(factor for factor in matrix.layout.order if factor.axis in axes)
    order = _order_in(weight, outputs)
    if order is None or math.prod(source.shape) != size_of(outputs):
        return None
    return Recipe(source, Layout(order, scale=matrix.layout.scale), follows=True)


def _bias_source(matrix: Source, output_axis: int, inventory: Inventory) -> Source | None:
    if isinstance(matrix, Piece):
        return _bias_piece(matrix, output_axis, inventory)
    members = [bias for member in matrix.members if (bias := _bias_source(member, output_axis, inventory))]
    if matrix.how == "concat" and matrix.axis != output_axis:
        # Matrices that are joined along their inputs give one sum. Any bias stands for it, and `sums.py` adds the rest.
        return members[0] if members else None
    return replace(matrix, axis=0, members=tuple(members)) if len(members) == len(matrix.members) else None


def _bias_piece(weight: Piece, output_axis: int, inventory: Inventory) -> Piece | None:
    tensor = inventory.bias_of(weight.name)
    if tensor is None or tensor.data.ndim != 1 or any(cut.axis != output_axis for cut, _ in weight.cuts):
        return None
    if (weight.cuts or weight.reindex or weight.padding) and tensor.size != weight.whole[output_axis]:
        return None
    cuts = tuple((cut._replace(axis=0), index) for cut, index in weight.cuts)
    reindex = weight.reindex._replace(axis=0) if weight.reindex else None
    padding = weight.padding._replace(axis=0) if weight.padding and weight.padding.axis == output_axis else None
    return Piece(tensor.name, tensor.data.shape, cuts, weight.scale, reindex, padding)


def _order_in(weight: ModelWeight, outputs: Factors) -> Factors | None:
    """The bias's own factors, in the order in which the source keeps the matrix's outputs."""
    stored = in_leaf_order(outputs)
    groups = regroup(weight.factors, [factor.size for factor in stored])
    if groups is None and len(weight.factors) == len(stored):
        # The leaf is padded, as its matrix is.
        groups = [(own._replace(size=factor.size),) for own, factor in zip(weight.factors, stored, strict=True)]
    return None if groups is None else flat(groups[stored.index(factor)] for factor in outputs)
