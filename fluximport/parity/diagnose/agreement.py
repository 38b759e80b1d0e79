"""Which of the arrays that PyTorch recorded turn up among the values of a JAX program, in any layout.

This needs no names and no modules on the JAX side, so it serves a plain function as well as a Flax model.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fluximport.dataflow.evaluation import Evaluation
from fluximport.dataflow.graph import Program
from fluximport.dataflow.primitives import Kind
from fluximport.parity.recording import Array, ModuleCall
from fluximport.tensors import is_floating


def activations_in(arrays: Iterable[Array]) -> list[Array]:
    return [array for array in arrays if is_floating(array.dtype) and array.size]


class Agreement:
    """Runs a widened program, and looks for each input and output of `calls` among its values.

    Attributes:
        graph: The program's operations.
        confirmed: The nodes behind a value that PyTorch also had, which are therefore right.
    """

    def __init__(self, calls: Sequence[ModuleCall], program: Program, leaves: Sequence[Any], tolerance: float) -> None:
        self._program, self._leaves, self._tolerance = program, leaves, tolerance
        arrays = {
            id(array): array for call in calls for array in activations_in([*call.inputs, *call.outputs.values()])
        }
        self._by_size: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
        for array in arrays.values():
            self._by_size[array.size].append((array, _extremes(array)))
        self._twins: dict[int, int] = {}
        self._agreeing: list[int] = []

        evaluation = Evaluation(program, leaves, self._watch)
        self.graph = evaluation.graph
        evaluation.run()
        for value, constant in self.graph.constants.items():
            if math.prod(self.graph.shapes[value]) > 1:
                self._watch(value, constant, False)
        self.confirmed = set(self.graph.ancestors(self._agreeing))

    def twin_of(self, array: Array) -> int | None:
        """The JAX value that has the elements of a recorded array."""
        return self._twins.get(id(array))

    def arrays_of(self, values: Iterable[int]) -> dict[int, Array]:
        """Run the program again, as far as these values. Those inside a `shard_map` are left out."""
        wanted = set(values)
        found = {value: np.asarray(self.graph.constants[value]) for value in wanted & self.graph.constants.keys()}
        last = max(wanted, default=-1)

        def keep(value: int, array: Any, is_per_device: bool) -> None:
            if value in wanted and _is_readable(array) and (not is_per_device or len(array) == 1):
                found[value] = np.asarray(array[0] if is_per_device else array)
            if value > last:
                raise _FarEnough

        try:
            Evaluation(self._program, self._leaves, keep).run()
        except _FarEnough:
            return found
        return found

    def _watch(self, value: int, array: Any, is_per_device: bool) -> None:
        if not _is_readable(array):
            return
        if is_per_device:
            # Devices that hold the same part count once, and the others' parts make up the whole.
            array = np.stack(list({part.tobytes(): part for part in np.asarray(array)}.values()))
        if array.size not in self._by_size or self._only_moves(value):
            return
        ours = np.asarray(array, np.float32)
        extremes, in_order = _extremes(ours), None
        for theirs, their_extremes in self._by_size[ours.size]:
            if self._are_close(extremes, their_extremes):
                in_order = np.sort(ours, axis=None) if in_order is None else in_order
                if self._are_close(in_order, np.sort(theirs, axis=None)):
                    self._twins.setdefault(id(theirs), value)
                    self._agreeing.append(value)

    def _only_moves(self, value: int) -> bool:
        """Whether a value has just the elements of an earlier one that was looked at."""
        node = self.graph.makers.get(value)
        if node is None or node.kind is not Kind.REARRANGEMENT or node.operands[0] not in self.graph.makers:
            return False
        return math.prod(self.graph.shapes[node.operands[0]]) == math.prod(self.graph.shapes[value])

    def _are_close(self, ours: Array, theirs: Array) -> bool:
        finite = theirs[np.isfinite(theirs)]
        typical = float(np.abs(finite).mean(dtype=np.float64)) if finite.size else 0.0
        return bool(np.allclose(ours, theirs, rtol=self._tolerance, atol=self._tolerance * typical))


class _FarEnough(Exception):
    """Ends a run early."""


def _is_readable(array: Any) -> bool:
    dtype = getattr(array, "dtype", None)
    return isinstance(dtype, np.dtype) and is_floating(dtype) and getattr(array, "is_fully_addressable", True)


def _extremes(array: Array) -> Array:
    return np.array([array.min(), array.max()], np.float64)
