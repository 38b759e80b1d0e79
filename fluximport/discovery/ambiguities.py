"""The choices that the values of a trace leave open, in words, each with advice on how to decide it."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluximport.discovery.alternatives import Noise, OtherRecipes
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.search import SearchResult
from fluximport.discovery.ties import ambiguous_ties
from fluximport.discovery.weights import ModelWeight
from fluximport.parity.recorded_names import sample_of
from fluximport.rules.model import Slot
from fluximport.text import listing

_RANDOMISE = (
    "Use trained weights, or give every parameter and batch statistic of the PyTorch model random values, "
    "norms and biases too. Then save it and record it again."
)
_RICHER_INPUT = (
    "Record a larger and more varied input: several different tokens, an image larger than the "
    "kernels, and enough tokens that every expert gets some."
)


class Ambiguity(NamedTuple):
    """One choice that is open."""

    text: str
    advice: str


def equal_tensors(recipes: Mapping[ModelWeight, Recipe], inventory: Inventory) -> Iterator[Ambiguity]:
    """Tensors that could trade places unseen, as the norms and biases of a fresh model can."""
    used = {inventory.tensors[name].original for recipe in recipes.values() for name in names_in(recipe.source)}
    tensors = [tensor for tensor in inventory.usable if tensor.name in used and tensor.is_float]
    # Only tensors that agree in a few sampled values are read whole.
    for similar in _groups(tensors, lambda tensor: (tensor.data.shape, sample_of(tensor.data).tobytes())):
        for equal in _groups(similar, lambda tensor: hashlib.sha256(tensor.data.read().tobytes()).digest()):
            names = listing([tensor.name for tensor in equal], 6)
            yield Ambiguity(f"{names} have equal values, so nothing shows which goes where.", _RANDOMISE)


def _groups(tensors: Iterable[Tensor], key: Callable[[Tensor], Hashable]) -> list[list[Tensor]]:
    """The groups of two or more tensors that have the same key."""
    by_key: dict[Hashable, list[Tensor]] = {}
    for tensor in tensors:
        by_key.setdefault(key(tensor), []).append(tensor)
    return [group for group in by_key.values() if len(group) > 1]


def undecided_leaves(undecided: Mapping[Slot, Sequence[str]]) -> Iterator[Ambiguity]:
    """Leaves that the run does not reach, each with the tensors that would fit it."""
    for slot, names in undecided.items():
        yield Ambiguity(
            f"The output does not use {slot.path}, and nothing shows whether or how {listing(names, 3)} fills it.",
            "Run that layer in the blueprint's call, or pass its rule as rules=.",
        )


def undecided_ties(result: SearchResult) -> Iterator[Ambiguity]:
    """The alternatives that give the model's outputs as well as the recipes that were found."""
    for tie in ambiguous_ties(result.ties, result.recipes):
        if isinstance(tie, Noise):
            yield _about_noise(tie, result.recipes[tie.weight].source)
        else:
            yield _about_other_recipes(tie, result.recipes, result.problem.evaluator)


def _about_noise(noise: Noise, source: Source | None) -> Ambiguity:
    if noise.expert is None:
        finding = f"{_named(source)} has no effect on this input"
    else:
        if isinstance(source, Combined) and source.how == "stack":
            expert = _named(source.members[noise.expert])
        else:
            expert = f"Expert {noise.expert} of {_named(source)}"
        finding = f"{expert} has no effect on this input, as when an expert gets no token"
    return Ambiguity(f"{finding}, so nothing confirms its place in {noise.weight.name}.", _RICHER_INPUT)


def _about_other_recipes(tie: OtherRecipes, recipes: Mapping[ModelWeight, Recipe], evaluator: Evaluator) -> Ambiguity:
    weight, other = next(iter(tie.recipes.items()))
    ours = recipes[weight]
    if ours.source == other.source:
        text = f"{_named(ours.source)} fits {weight.name} in more than one layout."
    else:
        text = f"Either {_named(ours.source)} or {_named(other.source)} could fill {weight.name}."
    # No input can tell two recipes apart that give the same array.
    give_same_array = np.array_equal(evaluator.make(weight, ours), evaluator.make(weight, other))
    return Ambiguity(text, _RANDOMISE if give_same_array else _RICHER_INPUT)


def _named(source: Source | None) -> str:
    """The tensors of a source, as in `qkv.weight (part 2)`."""
    names = []
    for piece in source.pieces() if source else ():
        parts = [f"(part {index + 1})" for _, index in piece.cuts]
        names.append(" ".join([piece.name, *parts]))
    return listing(names, 3)
