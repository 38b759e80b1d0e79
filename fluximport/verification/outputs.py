"""Which of PyTorch's outputs each output of the JAX model stands for. Keys, positions and shapes decide, never values.

JAX                       PyTorch                          pairs
{"logits": a}             {"aux": x, "logits": y}          a with y, by key
(a, b)                    (x, y, z)                        a with x and b with y, by position
a                         (x, y)                           a with x, by position
a [2, 10]                 {"loss": [], "logits": [2, 10]}  a with the logits, as nothing else has its shape
a [2, 10]                 {"aux": [2, 10], "logits": ...}  nothing: it could stand for either
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.parity.containers import Key, children_of, is_container, leaves_in
from fluximport.parity.recording import Array, RecordedOutput
from fluximport.patterns import join
from fluximport.text import format_shape, listing

ADVICE = "Pass outputs=lambda ours, theirs: (..., ...) to say what to compare."


class Unpaired(Exception):
    """Why an output of the JAX model stands for none of PyTorch's."""


@dataclass(frozen=True, eq=False)
class AlignedArrays:
    """Two outputs, brought to one shape. `how` says in words what that took."""

    ours: Array
    theirs: Array
    how: str = ""


@dataclass(frozen=True, eq=False)
class Pair:
    """An output of the JAX model, at `place` in its containers, and the one that it stands for."""

    place: str
    output: RecordedOutput
    views: list[AlignedArrays]
    """One for each way in which the shapes can be read. There are two for `[2, 1, 8]` of `[2, 5, 8]`: either end."""


def describe(place: str) -> str:
    return f"the JAX model's output {place}".strip()


def pair_outputs(ours: Any, theirs: Any, is_wanted: Callable[[RecordedOutput], bool], place: str = "") -> list[Pair]:
    """A pair for each array in `ours`, or else `Unpaired`. `is_wanted` is false for a head that the user left out."""
    if not is_container(ours):
        output = _choose(ours, _present(theirs), is_wanted, place, _is_ordered(theirs))
        return [Pair(place, output, list(_views(ours, output)))]
    our_children = {key: child for key, child in children_of(ours).items() if any(leaves_in(child))}
    twins = _twins(ours, theirs, our_children)
    pairs = []
    for key, child in our_children.items():
        inner = join(place, str(key))
        if key in twins:
            pairs += pair_outputs(child, twins[key], is_wanted, inner)
        else:
            # With neither a key nor a position to go by, it must be the only thing that the rest could be.
            rest = _rest(theirs, [*twins.values(), *(pair.output for pair in pairs)], inner)
            pairs += pair_outputs(child, rest, is_wanted, inner)
    if pairs and _is_ordered(ours) and _is_ordered(theirs):
        _require_every_state(pairs, _present(theirs), is_wanted, place)
    return pairs


def _rest(theirs: Any, taken: list[Any], place: str) -> Any:
    """The children of PyTorch's container that are not taken, or the child itself if there is just one."""
    rest = {key: child for key, child in _present(theirs).items() if not any(child is each for each in taken)}
    if not rest:
        raise Unpaired(f"PyTorch's output has nothing for {describe(place)}.")
    return next(iter(rest.values())) if len(rest) == 1 else rest


def _require_every_state(
    pairs: list[Pair], theirs: Mapping[Key, Any], is_wanted: Callable[[RecordedOutput], bool], place: str
) -> None:
    """Refuse a list of hidden states that is shorter than PyTorch's, as that of a model which lacks a block is."""
    last = pairs[-1].output
    for other in theirs.values():
        if isinstance(other, RecordedOutput) and other.array.shape == last.array.shape and is_wanted(other):
            is_compared = any(other is pair.output for pair in pairs)
            if not is_compared and goes_on_from(other.reads, last.reads):
                raise Unpaired(f"{describe(place)} ends at {last.name}, and PyTorch goes on to {other.name}.")


def goes_on_from(reads: int, earlier: int) -> bool:
    """Whether a value depends on all the tensors that an earlier one does, and on more."""
    return reads & earlier == earlier and reads != earlier


def _present(theirs: Any) -> dict[Key, Any]:
    children = children_of(theirs) if is_container(theirs) else {0: theirs}
    return {key: child for key, child in children.items() if child is not None}


def _is_ordered(container: Any) -> bool:
    """Whether it has only positions, and no names."""
    return not isinstance(container, dict) and not hasattr(container, "_fields")


def _twins(ours: Any, theirs: Any, our_children: Mapping[Key, Any]) -> dict[Key, Any]:
    """The child of `theirs` for each of `our_children`, by key or else by position."""
    their_children = _present(theirs)
    by_key = {key: their_children[key] for key in our_children if key in their_children}
    # JAX sorts the keys of a dict, so a dict has no positions.
    if isinstance(ours, dict) or (by_key and not _is_ordered(ours)):
        return by_key
    if len(our_children) == 1 and not _is_ordered(theirs):
        return {}
    # In (None, b), the None keeps the place of an output that the port leaves out.
    keeps_places = len(our_children) < len(ours) <= len(their_children)
    if keeps_places and _is_ordered(ours) and _is_ordered(theirs):
        return by_key
    return dict(zip(our_children, their_children.values(), strict=False))


def _choose(
    ours: Array, theirs: Mapping[Key, Any], is_wanted: Callable[[RecordedOutput], bool], place: str, is_ordered: bool
) -> RecordedOutput:
    """The output for a bare array, among the children of one container."""
    fitting = _best_fitting(ours, [child for child in theirs.values() if isinstance(child, RecordedOutput)], is_wanted)
    if fitting and _is_clearly_first(fitting, is_ordered and fitting[0] is theirs.get(0)):
        return fitting[0]
    if fitting:
        raise Unpaired(f"{describe(place)} could stand for any of {listing([output.name for output in fitting])}.")
    offered = [f"{output.name} {format_shape(output.array.shape)}" for _, output in leaves_in(dict(theirs))]
    raise Unpaired(f"{describe(place)} is {format_shape(ours.shape)}, and PyTorch has {listing(offered) or 'none'}.")


def _best_fitting(
    ours: Array, outputs: list[RecordedOutput], is_wanted: Callable[[RecordedOutput], bool]
) -> list[RecordedOutput]:
    """The outputs that an array may stand for. Those that are wanted go first, and then those of just its shape."""
    fitting = [output for output in outputs if any(_views(ours, output))]
    wanted = [output for output in fitting if is_wanted(output)] or fitting
    return [output for output in wanted if _same_shape(ours, output.array)] or wanted


def _is_clearly_first(fitting: list[RecordedOutput], is_at_position_zero: bool) -> bool:
    """Whether a bare array stands for the first of several outputs of its shape."""
    first = fitting[0]
    others = [output for output in fitting if output.array is not first.array]
    if all(goes_on_from(first.reads, other.reads) for other in others):
        return True  # The others are earlier states, as an encoder's is beside a decoder's.
    # If another goes on from the first, the JAX model may simply lack its last block.
    return is_at_position_zero and not any(goes_on_from(other.reads, first.reads) for other in others)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _same_shape(ours: Array, theirs: Array) -> bool:
    return _squeezed(ours.shape) == _squeezed(theirs.shape)


def _views(ours: Array, output: RecordedOutput) -> Iterator[AlignedArrays]:
    """The ways in which an array may stand for an output. Axes of size 1 do not count."""
    theirs = output.array
    if _same_shape(ours, theirs):
        yield AlignedArrays(ours.reshape(theirs.shape), theirs)
    if output.is_feature_map:
        channels_last = np.moveaxis(theirs, 1, -1)
        if _same_shape(ours, channels_last):
            yield AlignedArrays(ours.reshape(channels_last.shape), channels_last, "with channels last")
    elif ours.size < theirs.size and theirs.ndim == 3:
        yield from _some_tokens(ours, theirs)
    elif ours.size > theirs.size > 0 and ours.ndim and theirs.ndim:
        yield from _without_padding(ours, theirs)


def _some_tokens(ours: Array, theirs: Array) -> Iterator[AlignedArrays]:
    batch, length, width = theirs.shape
    count = ours.size // (batch * width)
    if count and ours.shape[-1:] == (width,) and _squeezed(ours.shape) == _squeezed((batch, count, width)):
        tokens = ours.reshape(batch, count, width)
        yield AlignedArrays(tokens, theirs[:, -count:], f"for the last {count} of its {length} tokens")
        yield AlignedArrays(tokens, theirs[:, :count], f"for the first {count} of its {length} tokens")


def _without_padding(ours: Array, theirs: Array) -> Iterator[AlignedArrays]:
    """A vocabulary may be padded to a round size, with logits that are all one number."""
    width = theirs.shape[-1]
    padding = ours[..., width:]
    is_only_wider = _squeezed(ours.shape[:-1]) == _squeezed(theirs.shape[:-1])
    if is_only_wider and padding.size > 1 and (padding == padding.flat[0]).all():
        how = f"apart from {padding.shape[-1]} entries of padding on the last axis, which are {padding.flat[0]:g}"
        yield AlignedArrays(ours[..., :width].reshape(theirs.shape), theirs, how)
