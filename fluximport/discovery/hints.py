"""What names and shapes suggest about a source. Hints only choose what is tried first, and values decide."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fluximport.dataflow.primitives import Kind
from fluximport.discovery.recipes import Piece, Source
from fluximport.discovery.weights import ModelWeight
from fluximport.patterns import numbers_in

Taken = Mapping[str, Sequence[tuple[Piece, ModelWeight]]]
"""For each tensor, the pieces of it that are in use, and where."""

# Finds the q in `q_proj`, `to_q`, `wq` and `query`, and likewise a k or a v.
_PROJECTION = re.compile(r"(?:^|[./_])w?(q|k|v)(?:uery|ey|alue)?s?(?=[./_]|$)")
_FUSED_PROJECTIONS = re.compile(r"query_key|q_k|k_v|key_value")
# Finds `hh` and `_l1_reverse` in `weight_hh_l1_reverse`.
_RECURRENT = re.compile(r"_(?P<operand>[ih]h)(?P<layer>[^.]*)$")
_WORDS_BY_USE = {Kind.MULTIPLY: ("weight", "scale", "gamma"), Kind.ADD: ("bias", "beta"), Kind.SUBTRACT: ("mean",)}
# More matrices than attention's three on one operand are most likely experts.
_MOST_PROJECTIONS = 3


class Unlikeliness(NamedTuple):
    """What speaks against a source for a weight, the weightiest first. The likelier source sorts first."""

    name_mismatch: int
    is_reshaped: bool
    is_used_on_another_operand: bool
    """Whether another part of its tensor fills a matrix that is applied to some other value."""
    starts_a_new_tensor: bool
    is_another_expert: bool


def unlikeness(weight: ModelWeight, source: Source, taken: Taken) -> Unlikeliness:
    """How much speaks against filling the weight from this source."""
    piece = next(source.pieces())
    sharers = [other for _, other in taken.get(piece.name, ())]
    is_used_elsewhere = bool(sharers) and not any(other in weight.siblings for other in sharers)
    if _RECURRENT.search(piece.name):
        name_mismatch = _recurrent_mismatch(weight, piece, taken, is_used_elsewhere)
    elif weight.product:
        name_mismatch = _matrix_mismatch(weight, source)
    else:
        name_mismatch = _vector_mismatch(weight, piece)
    return Unlikeliness(
        name_mismatch,
        is_reshaped=_is_reshaped(weight, source),
        is_used_on_another_operand=weight.product is not None and is_used_elsewhere,
        starts_a_new_tensor=not sharers,
        is_another_expert=_is_another_expert(weight, piece),
    )


def role_of(source: Source) -> str:
    """Whether the source seems to make queries, keys or values: "q", "k", "v" or nothing."""
    piece = next(source.pieces())
    if not piece.cuts:
        module_and_tensor = piece.name.split(".")[-2:]
        return _role_in(".".join(module_and_tensor))
    cut, index = piece.cuts[-1]
    return "qkv"[index] if len(cut.sizes) == 3 else ""


def _role_in(name: str) -> str:
    found = _PROJECTION.search(name)
    return found[1] if found and not _FUSED_PROJECTIONS.search(name) else ""


def _matrix_mismatch(weight: ModelWeight, source: Source) -> int:
    """-1 if the two have the same role in attention, 1 if they have different ones, and 0 if that is unknown."""
    theirs = role_of(source)
    module_and_leaf = weight.slot.path.split("/")[-2:]
    ours = "v" if weight.is_value else _role_in("/".join(module_and_leaf))
    if not theirs:
        return 0
    if ours:
        return -1 if theirs == ours else 1
    if weight.head:
        # The data flow shows that the weight makes queries or keys, but not which.
        return 1 if theirs == "v" else -1
    return 0


def _vector_mismatch(weight: ModelWeight, piece: Piece) -> int:
    """0 if the two have the same telling name, 1 if the tensor's name suits the weight's use, and else 2."""
    ours, theirs = weight.slot.path.rpartition("/")[2], piece.name.rpartition(".")[2]
    if any(word in ours and word in theirs for word in ("mean", "var", "bias")):
        return 0
    suitable = ("var",) if weight.is_variance else _WORDS_BY_USE.get(weight.node.kind, ())
    return 1 if any(word in theirs for word in suitable) else 2


def _recurrent_mismatch(weight: ModelWeight, piece: Piece, taken: Taken, is_used_elsewhere: bool) -> int:
    """2 for a tensor of the wrong operand, input or state, and 1 more for one of another layer than the last."""
    operand, layer = _RECURRENT.findall(piece.name)[0]
    # A cell that runs once does not show which operand is its state, but all parts of one matrix have the same.
    is_matrix_of_other_operand = len(piece.whole) == 2 and is_used_elsewhere
    is_wrong_operand = is_matrix_of_other_operand or (operand == "ih" and weight.is_recurrent)
    is_other_layer = _last_recurrent_layer(taken) not in (None, layer)
    return 2 * is_wrong_operand + is_other_layer


def _last_recurrent_layer(taken: Taken) -> str | None:
    """The layer and direction of the recurrent tensor that fills the latest weight, such as `_l1_reverse`."""
    latest_bit, layer = 0, None
    for name, uses in taken.items():
        if found := _RECURRENT.search(name):
            for _, weight in uses:
                if weight.bit > latest_bit:
                    latest_bit, layer = weight.bit, found["layer"]
    return layer


def _is_reshaped(weight: ModelWeight, source: Source) -> bool:
    """Whether the two have other axes. That says nothing of a matrix, whose heads may be axes of their own."""
    if weight.product is not None and len(source.shape) != 3:
        return False
    return sorted(size for size in source.shape if size > 1) != sorted(size for size in weight.shape if size > 1)


def _is_another_expert(weight: ModelWeight, piece: Piece) -> bool:
    """Whether the weight seems to be one of several experts, and the tensor's name lacks its number."""
    is_expert = len(weight.siblings) > _MOST_PROJECTIONS
    return is_expert and not set(numbers_in(weight.slot.path)) <= set(numbers_in(piece.name))
