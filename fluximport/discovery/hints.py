"""What names suggest about a source. Hints only choose what is tried first."""

import re
from collections.abc import Mapping, Sequence

from fluximport.dataflow.primitives import Kind
from fluximport.discovery.recipes import Piece, Source
from fluximport.discovery.weights import ModelWeight
from fluximport.patterns import numbers_in

Taken = Mapping[str, Sequence[tuple[Piece, ModelWeight]]]
"""For each tensor, the pieces of it that are in use, and where."""

_PROJECTION = re.compile(r"(?:^|[./_])w?(q|k|v)(?:uery|ey|alue)?s?(?=[./_]|$)")
_FUSED = re.compile(r"query_key|q_k|k_v|key_value")
_RECURRENT = re.compile(r"_([ih]h)([^.]*)$")
_WORDS = {Kind.MULTIPLY: ("weight", "scale", "gamma"), Kind.ADD: ("bias", "beta"), Kind.SUBTRACT: ("mean",)}


def role_of(source: Source) -> str:
    """Whether it seems to make queries, keys or values: "q", "k", "v" or nothing."""
    piece = next(source.pieces())
    if piece.cuts and len((last := piece.cuts[-1])[0].sizes) == 3:
        return "qkv"[last[1]]
    return "" if piece.cuts else _role_in(".".join(piece.name.split(".")[-2:]))


def _role_in(name: str) -> str:
    found = _PROJECTION.search(name)
    return found[1] if found and not _FUSED.search(name) else ""


def is_recurrent(source: Source) -> bool:
    return bool(_RECURRENT.search(next(source.pieces()).name))


def unlikeness(weight: ModelWeight, source: Source | None, taken: Taken) -> tuple[int, ...]:
    """A key that puts the likelier of two sources first."""
    assert source is not None
    piece = next(source.pieces())
    sharers = [other for _, other in taken.get(piece.name, ())]
    is_shared_with_strangers = bool(weight.product and sharers) and not any(
        other in weight.siblings for other in sharers
    )
    is_reshaped = sorted(n for n in source.shape if n > 1) != sorted(n for n in weight.shape if n > 1)
    is_other_expert = len(weight.siblings) > 3 and not set(numbers_in(piece.name)) >= set(numbers_in(weight.slot.path))
    misfit = _recurrent_misfit(weight, source, taken) if is_recurrent(source) else _misfit(weight, source)
    is_odd = is_reshaped and (weight.product is None or len(source.shape) == 3)
    return misfit, is_odd, is_shared_with_strangers, not sharers, is_other_expert


def _misfit(weight: ModelWeight, source: Source) -> int:
    *_, module, leaf = ["", *weight.slot.path.split("/")]
    if weight.product:
        theirs, ours = role_of(source), "v" if weight.is_value else _role_in(f"{module}/{leaf}")
        fits = theirs == ours if ours else theirs != "v" and weight.head > 0
        return 0 if not theirs else -1 if fits else int(bool(ours or weight.head))
    word = next(source.pieces()).name.rpartition(".")[2]
    roles = ("var",) if weight.is_variance else _WORDS.get(weight.node.kind, ())
    if any(role in word and role in leaf for role in ("mean", "var", "bias")):
        return 0
    return 1 if any(role in word for role in roles) else 2


def _recurrent_misfit(weight: ModelWeight, source: Source, taken: Taken) -> int:
    piece = next(source.pieces())
    kind, layer = _RECURRENT.findall(piece.name)[0]
    uses = [(other.bit, name) for name, pieces in taken.items() if _RECURRENT.search(name) for _, other in pieces]
    is_other_layer = bool(uses and _RECURRENT.findall(max(uses)[1])[0][1] != layer)
    # A cell that runs once does not show which operand is its state, but each matrix has just one.
    sharers = [other for _, other in taken.get(piece.name, ())]
    is_for_strangers = (
        len(piece.whole) == 2 and bool(sharers) and not any(other in weight.siblings for other in sharers)
    )
    return 2 * int(is_for_strangers or (kind == "ih" and weight.is_recurrent)) + is_other_layer
