"""What the values of a trace leave open, in words."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluximport.discovery.alternatives import Alternative, is_as_good
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.inventory import Inventory, Tensor
from fluximport.discovery.links import sample_of
from fluximport.discovery.outputs import Outputs
from fluximport.discovery.recipes import Combined, Recipe, Source, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.rules.model import Slot
from fluximport.text import listing
from fluximport.verification.limits import LIMIT

_MOST_AMBIGUITIES = 8
_RANDOMISE = (
    "Use trained weights, or give every parameter and batch statistic of the PyTorch model random values, "
    "norms and biases too. Then save it and record it again."
)
_RICHER_INPUT = (
    "Record a larger and more varied input: several different tokens, an image larger than the "
    "kernels, and enough tokens that every expert gets some."
)


class Ambiguity(NamedTuple):
    text: str
    advice: str


def equal_tensors(recipes: Mapping[ModelWeight, Recipe], inventory: Inventory) -> Iterator[Ambiguity]:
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
            yield Ambiguity(f"{listing(names, 6)} have equal values, so nothing shows which goes where.", _RANDOMISE)


def undecided_leaves(undecided: Mapping[Slot, Sequence[str]]) -> Iterator[Ambiguity]:
    for slot, names in undecided.items():
        yield Ambiguity(
            f"The output does not use {slot.path}, and nothing shows whether or how {listing(names, 3)} fills it.",
            "Run that layer in the blueprint's call, or pass its rule as rules=.",
        )


def settle_at_outputs(alternatives: Sequence[Alternative], evaluator: Evaluator, outputs: Outputs) -> list[Alternative]:
    """Try at the outputs the alternatives that did as well inside the model. Adopt a better one; return the ties."""
    if not alternatives:
        return []
    error = outputs.error_of(evaluator.compute(outputs.values))
    standing: list[Alternative] = []
    doubted: set[object] = set()
    for alternative in alternatives if math.isfinite(error) else ():
        subject = (alternative.disturbed or frozenset(alternative.recipes), alternative.entry)
        has_no_effect = any((weight, None) in doubted and not weight.is_vector for weight in alternative.recipes)
        if subject in doubted or has_no_effect:
            continue
        alternatives_error = outputs.error_of(evaluator.compute(outputs.values, alternative.arrays(evaluator)))
        if alternative.recipes and not alternative.is_arithmetic and alternatives_error <= LIMIT < error:
            evaluator.recipes.update(alternative.recipes)
            error = alternatives_error
        elif is_as_good(alternatives_error, error):
            doubted.add(subject)
            standing.append(alternative)
        if len(list(worded(standing, evaluator))) >= _MOST_AMBIGUITIES:
            break
    return standing


def without_effect(standing: Sequence[Alternative]) -> list[ModelWeight]:
    """The vectors and single numbers that do not change the output, such as a scale just before a norm.

    No input need ever show these, so they are no obstacle unless another tensor could take their place.
    """
    return [
        alternative.disturbed for alternative in standing if alternative.disturbed and alternative.disturbed.is_vector
    ]


def worded(standing: Sequence[Alternative], evaluator: Evaluator) -> Iterator[Ambiguity]:
    idle = without_effect(standing)
    for alternative in standing:
        keeps_sources = all(
            recipe.source == evaluator.recipes[weight].source for weight, recipe in alternative.recipes.items()
        )
        if not (keeps_sources and all(weight in idle for weight in alternative.weights)):
            yield _worded(alternative, evaluator)


def _worded(alternative: Alternative, evaluator: Evaluator) -> Ambiguity:
    recipes = evaluator.recipes
    if weight := alternative.disturbed:
        source, part = recipes[weight].source, ""
        if alternative.entry and isinstance(source, Combined) and source.how == "stack":
            source = source.members[alternative.entry[1]]
        elif alternative.entry:
            part = f"Expert {alternative.entry[1]} of "
        why = ", as when an expert gets no token" if alternative.entry else ""
        return Ambiguity(
            f"{part}{_named(source)} has no effect on this input{why}, so nothing confirms its place in {weight.name}.",
            _RICHER_INPUT,
        )
    weight, other = next(iter(alternative.recipes.items()))
    ours = recipes[weight]
    is_equal = np.array_equal(evaluator.make(weight, ours), evaluator.make(weight, other))
    if ours.source == other.source:
        text = f"{_named(ours.source)} fits {weight.name} in more than one layout."
    else:
        text = f"Either {_named(ours.source)} or {_named(other.source)} could fill {weight.name}."
    return Ambiguity(text, _RANDOMISE if is_equal else _RICHER_INPUT)


def _named(source: Source | None) -> str:
    pieces = source.pieces() if source else ()
    return listing([piece.name + "".join(f" (part {index + 1})" for _, index in piece.cuts) for piece in pieces], 3)
