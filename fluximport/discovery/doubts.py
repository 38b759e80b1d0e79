"""What the values of a trace leave open, in words."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.links import sample_of
from fluximport.discovery.outputs import Outputs
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.rivals import Rival, is_as_good
from fluximport.rules.model import Slot
from fluximport.text import listing
from fluximport.verification.limits import LIMIT

_MOST_DOUBTS = 8
_RANDOMISE = (
    "Use trained weights, or give every parameter and batch statistic of the PyTorch model random values, "
    "norms and biases too. Then save it and record it again."
)
_RICHER_INPUT = (
    "Record a larger and more varied input: several different tokens, an image larger than the "
    "kernels, and enough tokens that every expert gets some."
)


class Doubt(NamedTuple):
    text: str
    advice: str


def equal_tensors(recipes: Mapping[Cell, Recipe], inventory: Inventory) -> Iterator[Doubt]:
    """Tensors that could trade places unseen, as the norms and biases of a fresh model can."""
    used = {inventory.tensors[name].original for recipe in recipes.values() for name in names_in(recipe.source)}
    alike: dict[object, list[Tensor]] = {}
    for tensor in inventory.usable:
        if tensor.name in used and tensor.is_float:
            alike.setdefault((tensor.data.shape, sample_of(tensor.data).tobytes()), []).append(tensor)
    for tensors in (tensors for tensors in alike.values() if len(tensors) > 1):
        equal: dict[bytes, list[str]] = {}
        for tensor in tensors:
            equal.setdefault(hashlib.sha256(tensor.data.read().tobytes()).digest(), []).append(tensor.name)
        for names in (names for names in equal.values() if len(names) > 1):
            yield Doubt(f"{listing(names, 6)} have equal values, so nothing shows which goes where.", _RANDOMISE)


def undecided_leaves(undecided: Mapping[Slot, Sequence[str]]) -> Iterator[Doubt]:
    for slot, names in undecided.items():
        yield Doubt(
            f"The output does not use {slot.path}, and nothing shows whether or how {listing(names, 3)} fills it.",
            "Run that layer in the blueprint's call, or pass its rule as rules=.",
        )


def settle_at_outputs(rivals: Sequence[Rival], evaluator: Evaluator, outputs: Outputs) -> list[Rival]:
    """Try at the model's outputs the rivals that did as well inside it. Adopt a better one, and return the ties."""
    if not rivals:
        return []
    error = outputs.error_of(evaluator.compute(outputs.values))
    standing: list[Rival] = []
    doubted: set[object] = set()
    for rival in rivals if math.isfinite(error) else ():
        subject = (rival.disturbed or frozenset(rival.recipes), rival.entry)
        has_no_effect = any((cell, None) in doubted and not cell.is_vector for cell in rival.recipes)
        if subject in doubted or has_no_effect:
            continue
        rivals_error = outputs.error_of(evaluator.compute(outputs.values, rival.arrays(evaluator)))
        if rival.recipes and not rival.is_arithmetic and rivals_error <= LIMIT < error:
            evaluator.recipes.update(rival.recipes)
            error = rivals_error
        elif is_as_good(rivals_error, error):
            doubted.add(subject)
            standing.append(rival)
        if len(list(worded(standing, evaluator))) >= _MOST_DOUBTS:
            break
    return standing


def without_effect(standing: Sequence[Rival]) -> list[Cell]:
    """The vectors and single numbers that do not change the output, such as a scale just before a norm.

    No input need ever show these, so they are no obstacle unless another tensor could take their place.
    """
    return [rival.disturbed for rival in standing if rival.disturbed and rival.disturbed.is_vector]


def worded(standing: Sequence[Rival], evaluator: Evaluator) -> Iterator[Doubt]:
    idle = without_effect(standing)
    for rival in standing:
        keeps_sources = all(recipe.source == evaluator.recipes[cell].source for cell, recipe in rival.recipes.items())
        if not (keeps_sources and all(cell in idle for cell in rival.cells)):
            yield _worded(rival, evaluator)


def _worded(rival: Rival, evaluator: Evaluator) -> Doubt:
    recipes = evaluator.recipes
    if cell := rival.disturbed:
        source, part = recipes[cell].source, ""
        if rival.entry and isinstance(source, Combined) and source.how == "stack":
            source = source.members[rival.entry[1]]
        elif rival.entry:
            part = f"Expert {rival.entry[1]} of "
        why = ", as when an expert gets no token" if rival.entry else ""
        return Doubt(
            f"{part}{_named(source)} has no effect on this input{why}, so nothing confirms its place in {cell.name}.",
            _RICHER_INPUT,
        )
    cell, other = next(iter(rival.recipes.items()))
    ours = recipes[cell]
    is_equal = np.array_equal(evaluator.make(cell, ours), evaluator.make(cell, other))
    if ours.source == other.source:
        text = f"{_named(ours.source)} fits {cell.name} in more than one layout."
    else:
        text = f"Either {_named(ours.source)} or {_named(other.source)} could fill {cell.name}."
    return Doubt(text, _RANDOMISE if is_equal else _RICHER_INPUT)


def _named(source: Source | None) -> str:
    pieces = source.pieces() if source else ()
    return listing([piece.name + "".join(f" (part {index + 1})" for _, index in piece.cuts) for piece in pieces], 3)
