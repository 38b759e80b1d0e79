"""Which output features of which PyTorch layers a Flax layer holds, once `split` and `concat` have run.

The rules themselves say so: they are run on stand-in weights that number each layer's features. If `qkv` has six
features, its stand-in is `[0, 1, 2, 3, 4, 5]`. A `split` in three leaves `[2, 3]` under the name of the key, so the
Flax key layer is compared with features 2 and 3 of PyTorch's `qkv`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluximport.parity.recording import Array
from fluximport.rules.edits import Edit, StateDict
from fluximport.rules.rule import Rule
from fluximport.tensors import from_array

_WEIGHT = ".weight"


class FeatureSubset(NamedTuple):
    """Some of the `width` features of an output, in a certain order."""

    indices: Array
    width: int

    def of(self, array: Array, *, channels_first: bool = False) -> Array | None:
        """Those features, on the last axis. None if the array has other features than expected."""
        array = np.moveaxis(array, 1, -1) if channels_first and array.ndim > 2 else array
        for axis in reversed(range(array.ndim)):
            if np.prod(array.shape[axis:]) == self.width:
                return array.reshape(*array.shape[:axis], self.width)[..., self.indices]
        return None


def _subset(indices: Array, width: int) -> FeatureSubset | None:
    """The subset of these indices. It is None if they are all the features, in their own order."""
    return None if np.array_equal(indices, np.arange(width)) else FeatureSubset(indices, width)


class FeatureNumbering:
    """Gives every output feature of the layers a number of its own."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._names, self._widths = list(widths), widths
        self._starts = np.cumsum([0, *widths.values()])

    def edited(self, rules: Sequence[Rule]) -> dict[str, Array]:
        """The layers that the editing rules leave, each with the numbers of its features."""
        bounds = zip(self._names, self._starts, self._starts[1:], strict=False)
        state = StateDict({name + _WEIGHT: from_array(np.arange(start, end)) for name, start, end in bounds})
        for rule in rules:
            if isinstance(rule, Edit):
                rule.edit(state, lambda *_: None)
        return {
            name.removesuffix(_WEIGHT): value.tensor.read()
            for name, value in state.entries.items()
            if name not in state.optional
        }

    def sources(self, numbers: Array) -> Iterator[tuple[str, FeatureSubset | None, FeatureSubset | None]]:
        """Each layer that gives some of these features: which of its own they are, and where they stand here."""
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        for owner in np.unique(owners):
            name, places = self._names[owner], np.flatnonzero(owners == owner)
            own_indices = numbers[places] - self._starts[owner]
            yield name, _subset(own_indices, self._widths[name]), _subset(places, len(numbers))
