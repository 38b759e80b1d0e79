"""The last goal of the search: the model's outputs, paired with PyTorch's just as the checker will pair them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.evaluation import Trial
from fluximport.parity.containers import as_plain, entries_in, leaves_in
from fluximport.parity.recording import Array, TorchRun
from fluximport.targets.leaves import is_scalar
from fluximport.verification.limits import is_inexact, relative_error
from fluximport.verification.outputs import Pair, Unpaired, pair_outputs
from fluximport.verification.picked import Picker, pick, picked_pairs


class ComparedOutputs:
    """The outputs of the graph that the checker will compare, and what it will compare them with.

    Where the outputs do not pair, nothing is raised here. The last goal is never met, and the checker says why.

    Args:
        structure: What the model returns, in plain containers, with the number of a result for each array.
        dtypes: The dtype of each result.
        picker: The user's `outputs=`.

    Attributes:
        values: All outputs of the graph, or those that `picker` takes.
    """

    def __init__(
        self, graph: UnrolledGraph, structure: Any, dtypes: Sequence[Any], run: TorchRun, picker: Picker | None
    ) -> None:
        self._graph = graph
        self._structure = structure
        self._dtypes = dtypes
        self._picker = picker
        self._counterparts = self._counterparts_in(run)
        self.values = [graph.outputs[number] for number in self._compared_results(run)]

    def error_of(self, trial: Trial) -> float:
        """How far the outputs that a trial has computed are from PyTorch's. It is infinite if they do not pair."""
        arrays = {value: trial.value(value) for value in self.values}
        return min((_largest_error(self._pairs(arrays, theirs)) for theirs in self._counterparts), default=math.inf)

    def _counterparts_in(self, run: TorchRun) -> list[Any]:
        """The output of the PyTorch model if the shapes allow it, and else those of its backbones that they allow."""
        if self._picker is not None or self._pairs({}, run.output):
            return [run.output]
        return [output for output in run.backbones.values() if self._pairs({}, output)]

    def _compared_results(self, run: TorchRun) -> list[int]:
        numbers = dict(leaves_in(self._structure))
        if self._picker is None:
            return list(numbers.values())
        try:
            picked = pick(self._picker, self._in_containers({}), run.output).our_places
        except Unpaired:
            return list(numbers.values())
        return [number for place, number in numbers.items() if place in picked]

    def _in_containers(self, arrays: Mapping[int, Array]) -> Any:
        """The model's output, with ones for the values that are not given. Shapes alone decide the pairs."""

        def array_of(_: str, number: int) -> Array:
            value = self._graph.outputs[number]
            return arrays[value] if value in arrays else np.ones(self._graph.shapes[value], self._dtypes[number])

        return as_plain(self._structure, array_of, is_scalar, entries_in)

    def _pairs(self, arrays: Mapping[int, Array], theirs: Any) -> list[Pair]:
        ours = self._in_containers(arrays)
        try:
            if self._picker is not None:
                return picked_pairs(self._picker, ours, theirs)
            return pair_outputs(ours, theirs, lambda _: True) if ours is not None else []
        except Unpaired:
            return []


def _largest_error(pairs: list[Pair]) -> float:
    # An integer says nothing of how close a choice is, so it counts only where there is nothing else.
    floats = [pair for pair in pairs if is_inexact(pair.output.array)]
    errors = [min(relative_error(view.ours, view.theirs) for view in pair.views) for pair in floats or pairs]
    return max(errors, default=math.inf)
