"""What the values of a trace leave open, in words."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.landmarks import Landmarks
from fluximport.discovery.links import sample_of
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.rivals import Rival, is_as_good
from fluximport.text import listing

_MOST_DOUBTS = 8
_RANDOMISE = (
    "Use trained weights, or give every parameter and batch statistic of the PyTorch model random values, "
    "norms and biases too. Then save it and record it again."
)
_RICHER_INPUT = (
    "Record in float32 on a larger and more varied input: several different tokens, an image larger than the "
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


def idle_tensors(skipped: Sequence[str], recipes: Mapping[Cell, Recipe], inventory: Inventory) -> Iterator[Doubt]:
    """Skipped tensors that do nothing only for now, such as a bias of zeros that the JAX model lacks."""
    tensors = inventory.tensors
    owners = {tensors[name].owner for recipe in recipes.values() for name in names_in(recipe.source)}
    turns = {tensor.owner: at for at, tensor in enumerate(tensors.values())}
    last = max((turns[owner] for owner in owners), default=-1)
    idle = []
    for tensor in (tensors[name] for name in skipped):
        is_vector = tensor.is_float and tensor.data.ndim == 1 and tensor.size > 1 and tensor.data.problem is None
        if (
            is_vector
            and turns[tensor.owner] <= last
            and tensor.is_direct
            and set(np.unique(inventory.read(tensor.name))) in ({0}, {1})
        ):
            idle.append(tensor.name)
    if idle:
        text = f"The JAX model has no place for {listing(idle, 6)}, and only zeros or ones there hide that."
        yield Doubt(text, _RANDOMISE)


def standing_rivals(
    rivals: Sequence[Rival], evaluator: Evaluator, landmarks: Landmarks, tolerance: float
) -> Iterator[Doubt]:
    """The rivals that the model's outputs do not rule out either."""
    if not rivals:
        return
    outputs = evaluator.compute(value for value in evaluator.graph.outputs if evaluator.cells.masks[value])
    matches = {value: match for value, array in outputs.items() if (match := landmarks.match_output(array, tolerance))}
    doubted: set[object] = set()
    if not matches:
        return
    for rival in rivals:
        subject = rival.disturbed or frozenset(rival.recipes)
        if len(doubted) >= _MOST_DOUBTS:
            return
        if (subject, rival.entry) in doubted or any((cell, None) in doubted for cell in rival.recipes):
            continue
        values = evaluator.compute(matches, rival.arrays(evaluator))
        if all(is_as_good(match.error_of(values[value]), match.error) for value, match in matches.items()):
            doubted.add((subject, rival.entry))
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
