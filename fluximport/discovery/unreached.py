"""Placing the leaves that the run does not reach, such as a mask token or a second head.

No value can confirm these, so names and shapes place them, and the report lists them as unconfirmed.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fluximport.dataflow.factors import Factors
from fluximport.dataflow.graph import Shape
from fluximport.discovery.inventory import Tensor
from fluximport.discovery.recipes import Layout, Recipe
from fluximport.discovery.weights import ModelWeight
from fluximport.rules.model import Slot

# What JAX libraries call the tensor that PyTorch calls a weight.
_SYNONYMS = {"kernel": "weight", "scale": "weight", "embedding": "weight"}


@dataclass
class Placement:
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
        weight = ModelWeight(slot, tuple(map(range, slot.shape)), ())
        order = _axis_order(weight, tensor.piece.shape, confirmed)
        if order is None:
            placement.undecided[slot] = [tensor.name]
        else:
            placement.recipes[weight] = Recipe(tensor.piece, Layout(order))
    for slot in waiting:
        size = ModelWeight(slot, tuple(map(range, slot.shape)), ()).size
        if candidates := [tensor.name for tensor in free if tensor.size == size]:
            placement.undecided[slot] = candidates
        else:
            placement.without_tensor.append(slot)
    return placement


def _surest_pair(slots: Sequence[Slot], tensors: Sequence[Tensor]) -> tuple[Slot, Tensor] | None:
    fitting = [
        (slot, t) for slot in slots for t in tensors if sorted(_sizes(slot.shape)) == sorted(_sizes(t.piece.shape))
    ]
    likeness = {(slot, tensor): _likeness(slot.path, tensor.name) for slot, tensor in fitting}
    for slot, tensor in sorted(likeness, key=likeness.__getitem__, reverse=True):
        alternatives = [score for (s, t), score in likeness.items() if (s is slot) != (t is tensor)]
        if likeness[slot, tensor] > max(alternatives, default=-1):
            return slot, tensor
    return None


def _sizes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _likeness(path: str, name: str) -> int:
    """How many words two names have in common, counted from their ends."""
    ours, theirs = ([_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+|\d+", n.lower())] for n in (path, name))
    pairs = zip(reversed(ours), reversed(theirs), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _axis_order(weight: ModelWeight, shape: Shape, confirmed: Mapping[ModelWeight, Recipe]) -> Factors | None:
    """The weight's axes as the tensor stores them. Where sizes are equal, the model's confirmed leaves must show it."""
    if len(_sizes(shape)) < 2:
        return weight.factors
    orders = [o for o in itertools.permutations(weight.factors) if _sizes(tuple(f.size for f in o)) == _sizes(shape)]
    if len({tuple(factor for factor in order if factor.size > 1) for order in orders}) == 1:
        return orders[0]
    usual = _usual_axes(weight, confirmed)
    return next((order for order in orders if _stored_axes(order) == usual), None)


def _usual_axes(weight: ModelWeight, confirmed: Mapping[ModelWeight, Recipe]) -> tuple[int, ...] | None:
    """How the tensors store the confirmed leaves of this name and rank, if they all do so in one way."""
    leaf = weight.slot.path.rpartition("/")[2]
    ways = set()
    for other, recipe in confirmed.items():
        if recipe.source and other.slot.path.rpartition("/")[2] == leaf and len(other.shape) == len(weight.shape):
            ways.add(_stored_axes(recipe.layout.order))
    return ways.pop() if len(ways) == 1 else None


def _stored_axes(order: Factors) -> tuple[int, ...]:
    """The leaf's axes as a tensor stores them. An axis that the model divides into heads still counts once."""
    return tuple(axis for axis, _ in itertools.groupby(factor.axis for factor in order))
