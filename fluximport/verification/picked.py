"""Comparing what the user's own `outputs=` function picks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.errors import FluxImportError
from fluximport.parity.containers import as_plain, entries_in, leaves_in
from fluximport.parity.recording import ROOT, Array, RecordedOutput
from fluximport.text import format_shape
from fluximport.verification.outputs import AlignedArrays, Pair, Unpaired

Picker = Callable[[Any, Any], tuple[Any, Any]]


@dataclass(frozen=True)
class Paired:
    """The pairs to compare, and the outputs of both models that they come from."""

    pairs: list[Pair]
    our_places: list[str]
    their_outputs: list[RecordedOutput]
    backbone: str | None = None


def pick(picker: Picker, ours: Any, recorded: Any) -> Paired:
    """Call `picker`, and pair its two results array by array.

    To learn which outputs it uses, and so which tensors matter, it is called again with each of them changed.
    """
    theirs = _mapped(recorded, lambda _, output: output.array)
    our_arrays, their_arrays = _picked(picker, ours, theirs)

    def uses(side: int, place: str) -> bool:
        outputs, before = [ours, theirs], (our_arrays, their_arrays)[side]
        outputs[side] = _mapped(outputs[side], lambda at, array: _changed(array) if at == place else array)
        try:
            with np.errstate(all="ignore"):
                after = _picked(picker, *outputs)[side]
        except (ValueError, IndexError, AssertionError):
            return True  # It has looked at the changed values.
        return len(before) != len(after) or not all(map(_is_same, before.values(), after.values()))

    our_places = [place for place, _ in leaves_in(ours) if uses(0, place)]
    their_outputs = [output for place, output in leaves_in(recorded) if uses(1, place)]
    if not our_places or not their_outputs:
        raise Unpaired("outputs= must return a part of the JAX model's output, and then a part of PyTorch's.")
    name = ", ".join(output.name for output in their_outputs)
    return Paired(_pairs(our_arrays, their_arrays, name), our_places, their_outputs)


def picked_pairs(picker: Picker, ours: Any, recorded: Any) -> list[Pair]:
    """Only the pairs of `pick`, from one call of `picker`."""
    theirs = _mapped(recorded, lambda _, output: output.array)
    return _pairs(*_picked(picker, ours, theirs), ROOT)


def _pairs(ours: dict[str, Array], theirs: dict[str, Array], name: str) -> list[Pair]:
    """By place if both sides have the same places, and else in order."""
    if len(ours) != len(theirs):
        raise Unpaired(f"outputs= gives {len(ours)} arrays of JAX's, and {len(theirs)} of PyTorch's.")
    others = [theirs[place] for place in ours] if ours.keys() == theirs.keys() else theirs.values()
    pairs = []
    for (place, array), other in zip(ours.items(), others, strict=True):
        if array.squeeze().shape != other.squeeze().shape:
            shapes = f"{format_shape(array.shape)} of JAX's, and {format_shape(other.shape)} of PyTorch's"
            raise Unpaired(f"outputs= gives {shapes}.")
        view = AlignedArrays(array.reshape(other.shape), other, "as outputs= picks them")
        pairs.append(Pair(place, RecordedOutput(name, other, 0, False), [view]))
    return pairs


def _picked(picker: Picker, ours: Any, theirs: Any) -> tuple[dict[str, Array], dict[str, Array]]:
    # Each call gets its own copies, in case it changes them in place.
    result = picker(*(_mapped(output, lambda _, array: array.copy()) for output in (ours, theirs)))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise FluxImportError(
            "outputs= must return a pair: what to compare of the JAX model's output, and of PyTorch's"
        )
    first, second = (dict(leaves_in(_mapped(part, lambda _, array: np.asarray(array)))) for part in result)
    return first, second


def _mapped(tree: Any, function: Callable[[str, Any], Any]) -> Any:
    def is_leaf(node: Any) -> bool:
        return isinstance(node, RecordedOutput | int | float) or hasattr(type(node), "__array__")

    return as_plain(tree, function, is_leaf, entries_in)


def _changed(array: Array) -> Array:
    """Another array, with every element changed, and with another order of sizes."""
    if array.dtype == bool:
        return np.asarray(~array)
    noise = np.random.default_rng(0).integers(1, 100, array.shape, np.int8)
    return np.asarray(noise - np.nan_to_num(array, posinf=0, neginf=0)).astype(array.dtype)


def _is_same(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()
