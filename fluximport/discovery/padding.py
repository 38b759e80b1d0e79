"""The sources with zeros within an axis, as a server pads each head or each fused layer to suit its hardware.

A flat [16, 32] kernel for 4 heads of 8 may be a [24, 16] tensor with two zeros after every 6 outputs. The projection
after attention then has the same zeros among its inputs. Zeros at the end of an axis are a layout (`layouts.py`).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fluximport.dataflow.factors import size_of
from fluximport.discovery.joins import Join, WantedJoin, concatenations
from fluximport.discovery.layouts import MOST_RESIZING
from fluximport.discovery.recipes import Padding, Piece
from fluximport.discovery.weights import MatrixUse


def with_padded_outputs(piece: Piece, product: MatrixUse, length: int) -> Iterator[Piece]:
    """A matrix whose outputs fill all of the product's, once each of their parts is padded to this length."""
    parts, remainder = divmod(size_of(product.outputs), length)
    if parts > 1 and not remainder and len(product.outputs) == 1:
        yield from _padded(piece, length, parts, size_of(product.inputs))


def with_padded_inputs(piece: Piece, product: MatrixUse, length: int) -> Iterator[Piece]:
    """The same for the inputs."""
    yield from _padded(piece, length, size_of(product.inputs) // length, size_of(product.outputs))


def padded_joins(pieces: Sequence[Piece], product: MatrixUse, length: int, wanted: WantedJoin) -> list[Join]:
    """Some matrices joined, each with its outputs padded to this length."""
    padded = [each for piece in pieces for each in _padded(piece, length, 1, size_of(product.inputs))]
    joins = concatenations([padded], wanted)
    return [join for join in joins if all(_is_padded_along(piece, join.source.axis) for piece in join.source.pieces())]


def length_of_equal_spans(spans: Sequence[range]) -> int:
    """The length of the parts that the model takes of a product, if it takes several of one length. Otherwise 0."""
    lengths = {len(span) for span in spans}
    return lengths.pop() if len(spans) > 1 and len(lengths) == 1 else 0


def _padded(piece: Piece, length: int, parts: int, other_length: int) -> Iterator[Piece]:
    """The matrix with one axis padded, where its other axis has `other_length`."""
    for axis in (0, 1):
        size, remainder = divmod(piece.shape[axis], parts)
        is_whole = not remainder and math.prod(piece.shape) == piece.shape[axis] * other_length
        if is_whole and size < length <= MOST_RESIZING * size:
            yield replace(piece, padding=Padding(axis, length, parts))


def _is_padded_along(piece: Piece, axis: int) -> bool:
    return piece.padding is not None and piece.padding.axis == axis
