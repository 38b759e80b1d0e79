"""Placing the leaves that the run does not reach, such as a mask token or a second head.

No value can confirm these, so names and shapes place them, and the report lists them as unconfirmed. The leaf
`embeddings/mask_token` [1, 768] gets the spare tensor `mask_token` [1, 768]. If `box_token` is spare too and has that
shape, the names decide, and if they do not, the leaf stays undecided.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fluximport.dataflow.factors import Factors
from fluximport.dataflow.graph import Shape
from fluximport.discovery.inventory import Tensor
from fluximport.discovery.recipes import Layout, Recipe
from fluximport.discovery.weights import ModelWeight
from fluximport.patterns import shared_start
from fluximport.rules.model import Slot

# What JAX libraries call the tensor that PyTorch calls a weight.
_SYNONYMS = {"kernel": "weight", "scale": "weight", "embedding": "weight"}


@dataclass
class Placement:
    """What became of the unreached leaves."""

    recipes: dict[ModelWeight, Recipe] = field(default_factory=dict)
    undecided: dict[Slot, list[str]] = field(default_factory=dict)
    """The leaves that several tensors or layouts would fit, with those tensors."""
    without_tensor: list[Slot] = field(default_factory=list)


def place_unreached(
    slots: Sequence[Slot], spare: Sequence[Tensor], confirmed: Mapping[ModelWeight, Recipe]
) -> Placement:
    """Pair leaves with the tensors that are left. A pair stands if each is the other's one best fit."""
    placement = Placement()
    waiting, free = list(slots), list(spare)
    while pair := _surest_pair(waiting, free):
        slot, tensor = pair
        waiting.remove(slot)
        free.remove(tensor)
        weight = _whole_leaf(slot)
        order = _axis_order(weight, tensor.piece.shape, confirmed)
        if order is None:
            placement.undecided[slot] = [tensor.name]
        else:
            placement.recipes[weight] = Recipe(tensor.piece, Layout(order))
    for slot in waiting:
        if candidates := [tensor.name for tensor in free if tensor.size == math.prod(slot.shape)]:
            placement.undecided[slot] = candidates
        else:
            placement.without_tensor.append(slot)
    return placement


def _whole_leaf(slot: Slot) -> ModelWeight:
    return ModelWeight(slot, tuple(map(range, slot.shape)), ())


def _surest_pair(slots: Sequence[Slot], tensors: Sequence[Tensor]) -> tuple[Slot, Tensor] | None:
    """A leaf and a tensor of the same lengths, whose names are more alike than those of any other pair with either."""
    likeness = {}
    for slot, tensor in itertools.product(slots, tensors):
        if sorted(_lengths(slot.shape)) == sorted(_lengths(tensor.piece.shape)):
            likeness[slot, tensor] = _likeness(slot.path, tensor.name)
    for pair in sorted(likeness, key=likeness.__getitem__, reverse=True):
        competing = [score for other, score in likeness.items() if len(set(other) & set(pair)) == 1]
        if likeness[pair] > max(competing, default=-1):
            return pair
    return None


def _lengths(shape: Iterable[int]) -> list[int]:
    """The shape without its axes of length 1."""
    return [length for length in shape if length != 1]


def _likeness(path: str, name: str) -> int:
    """How many words two names have in common, counted from their ends."""
    return len(shared_start([_words(path)[::-1], _words(name)[::-1]]))


def _words(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", name.lower())]


def _axis_order(weight: ModelWeight, shape: Shape, confirmed: Mapping[ModelWeight, Recipe]) -> Factors | None:
    """The weight's axes as the tensor stores them. Where sizes are equal, the model's confirmed leaves must show it."""
    if len(_lengths(shape)) < 2:
        return weight.factors
    # Orders that differ only in an axis of length 1 are the same.
    orders: dict[Factors, Factors] = {}
    for order in itertools.permutations(weight.factors):
        if _lengths(factor.size for factor in order) == _lengths(shape):
            orders.setdefault(tuple(factor for factor in order if factor.size > 1), order)
    if len(orders) == 1:
        return next(iter(orders.values()))
    usual = _confirmed_orders(weight, confirmed)
    return next((order for order in orders.values() if usual == {_stored_axes(order)}), None)


def _confirmed_orders(weight: ModelWeight, confirmed: Mapping[ModelWeight, Recipe]) -> set[tuple[int, ...]]:
    """How the tensors are stored for the confirmed leaves that have this leaf's name and rank."""
    leaf = weight.slot.path.rpartition("/")[2]
    orders = set()
    for other, recipe in confirmed.items():
        if recipe.source and other.slot.path.rpartition("/")[2] == leaf and len(other.shape) == len(weight.shape):
            orders.add(_stored_axes(recipe.layout.order))
    return orders


def _stored_axes(order: Factors) -> tuple[int, ...]:
    """The leaf's axes as a tensor stores them. An axis that the model divides into heads still counts once."""
    return tuple(axis for axis, _ in itertools.groupby(factor.axis for factor in order))
