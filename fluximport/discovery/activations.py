"""The activations that PyTorch recorded, and which of them a JAX value equals.

There are two ways to compare, a quick one for every value and a thorough one for the operands of matrices:

    modules_given(value)       compares three sums that no rearrangement changes, and only suggests what to try next
    match_operand(operand)     compares token by token, finds the order of the features, and can meet a goal
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fluximport.dataflow.execution import as_working
from fluximport.dataflow.factors import Factors
from fluximport.discovery.rows import RowMatch, Rows, match_rows, may_match, row_error
from fluximport.discovery.weights import MatrixUse
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.tensors import is_floating

# Finding another order of features is slow, so it is tried on only the first few inputs that could match.
_MOST_REORDERED = 4
# How much of a value's relative error may show in each figure of its summary.
_SUMMARY_MARGINS = (1, 2, 6)


@dataclass(frozen=True)
class _InputsOfOneSize:
    """The distinct inputs that have one number of elements."""

    summaries: Array
    """A row for each input."""
    modules: Sequence[set[str]]
    """For each input, the modules that were given it."""


class RecordedActivations:
    """The inputs and outputs of PyTorch's modules in one trace.

    Attributes:
        inputs: The floating-point inputs of each module, in at least float32, from all of its calls.
        modules_without_input: The model itself, and the modules that take no activation, such as embeddings.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.inputs = _inputs_by_module(recording)
        self.modules_without_input = {ROOT, *(module for module, arrays in self.inputs.items() if not arrays)}
        self._by_size = _inputs_by_size(self.inputs)
        self._widths: set[int] = set()
        for arrays in self.inputs.values():
            for array in arrays:
                self._widths.update(array.shape[1:2], array.shape[-1:])
        self._rows: dict[tuple[int, int], list[Rows]] = {}

    def modules_given(self, value: Any, tolerance: float) -> set[str]:
        """The modules whose input seems to be this value, in some arrangement."""
        if not _is_float_array(value) or value.size not in self._by_size:
            return set()
        inputs = self._by_size[value.size]
        is_close = np.abs(inputs.summaries - _summary(value)) <= inputs.summaries * tolerance * _SUMMARY_MARGINS
        close = itertools.compress(inputs.modules, is_close.all(axis=1))
        return {module for modules in close for module in modules}

    def match_operand(
        self, operand: Array, product: MatrixUse, modules: Sequence[str], tolerance: float
    ) -> dict[str, RowMatch]:
        """Those of the modules whose input is the operand of this product, if need be without its padding."""
        rows = product.rows(operand)
        found = self._match_rows(Rows(rows), product, modules, tolerance)
        if found or product.groups > 1:
            return found
        for inputs, columns in self._without_padding(rows, product.inputs):
            narrow = replace(product, inputs=inputs, parts=())
            for module, match in self._match_rows(Rows(rows[:, columns]), narrow, modules, tolerance).items():
                found.setdefault(module, replace(match, columns=columns))
        if not found and len(product.inputs) == 1 and (padded := self._padded_parts(rows)):
            length, columns = padded
            narrow = replace(product, inputs=(product.inputs[0]._replace(size=len(columns)),), parts=())
            for module, match in self._match_rows(Rows(rows[:, columns]), narrow, modules, tolerance).items():
                if match.inputs == narrow.inputs and not match.segments:
                    found[module] = replace(match, inputs=product.inputs, columns=columns, padded_length=length)
        return found

    def distance(self, operand: Array, product: MatrixUse, modules: Sequence[str]) -> float:
        """The least error of an operand against the inputs of these modules, with tokens and features in place."""
        as_stored = product.rows(operand)
        as_computed = operand.reshape(as_stored.shape)
        least = np.inf
        for module in modules:
            for theirs in self._input_rows(module, as_stored.shape[1]):
                if theirs.values.shape == as_stored.shape:
                    least = min(least, row_error(as_stored, theirs.values), row_error(as_computed, theirs.values))
        return least

    def equal_output(self, value: Any, tolerance: float) -> Array | None:
        """The output of some module that equals this value, as it is or with channels last, as rows of features."""
        if not _is_float_array(value):
            return None
        ours = value.reshape(-1, value.shape[-1] if value.ndim else 1)
        for array in self._outputs_of_size(value.size):
            if row_error(ours, array.reshape(ours.shape)) <= tolerance:
                return array.reshape(ours.shape)
        return None

    def _outputs_of_size(self, size: int) -> Iterator[Array]:
        """The latest come first. One that may be a feature map also comes with its channels last."""
        for call in reversed(self.recording.calls):
            for array in call.outputs.values():
                if array.size == size and is_floating(array.dtype):
                    yield array
                    if array.ndim > 2:
                        yield np.moveaxis(array, 1, -1)

    def _match_rows(
        self, ours: Rows, product: MatrixUse, modules: Sequence[str], tolerance: float
    ) -> dict[str, RowMatch]:
        if not ours.is_usable:
            return {}
        found: dict[str, RowMatch] = {}
        # Modules often share an input, as the projections of attention do.
        tried: dict[Rows, RowMatch | None] = {}
        for module in modules:
            for theirs in self._input_rows(module, ours.values.shape[1]):
                if theirs not in tried and may_match(ours, theirs, tolerance):
                    reorder = product.groups == 1 and len(tried) < _MOST_REORDERED
                    tried[theirs] = match_rows(
                        ours, theirs, product.inputs, tolerance, reorder=reorder, parts=product.parts
                    )
                if match := tried.get(theirs):
                    found.setdefault(module, match)
        return _closest_matches(found)

    def _input_rows(self, module: str, width: int) -> Iterator[Rows]:
        """Each input of the module as rows of this width, in each way that its shape allows."""
        for array in self.inputs[module]:
            key = (id(array), width)
            if key not in self._rows:
                self._rows[key] = _as_rows(array, width)
            yield from self._rows[key]

    def _without_padding(self, rows: Array, inputs: Factors) -> Iterator[tuple[Factors, Array]]:
        """Each way to drop the end of one input axis, where it is the same for every token, and leave a recorded width.

        Yields:
            The shortened factors, and the columns that are left.
        """
        if len(rows) < 2 or not np.array_equal(rows[0, -1], rows[-1, -1]):
            return
        columns = np.arange(rows.shape[1]).reshape([factor.size for factor in inputs])
        varies = (rows != rows[0]).any(axis=0)
        for axis, factor in enumerate(inputs):
            other_features = rows.shape[1] // factor.size
            for width in sorted(self._widths):
                size, remainder = divmod(width, other_features)
                if remainder or not 0 < size < factor.size:
                    continue
                kept = columns.take(range(size), axis).ravel()
                if varies[kept].sum() == varies.sum():
                    yield (*inputs[:axis], factor._replace(size=size), *inputs[axis + 1 :]), kept

    def _padded_parts(self, rows: Array) -> tuple[int, Array] | None:
        """If equal parts each end in zeros, as padded heads do: their length, and the columns that are left."""
        if len(rows) < 2 or rows[0, -1] or rows[-1, -1]:
            return None
        is_used = rows.any(axis=0)
        starts = np.flatnonzero(is_used[1:] & ~is_used[:-1]) + 1
        if not len(starts) or len(is_used) % starts[0]:
            return None
        length, columns = int(starts[0]), np.flatnonzero(is_used)
        is_regular = is_used[0] and (is_used.reshape(-1, length) == is_used[:length]).all()
        return (length, columns) if is_regular and len(columns) in self._widths else None


def _inputs_by_module(recording: Recording) -> dict[str, list[Array]]:
    """An array that several modules were given stays one array, so that it is compared only once."""
    inputs: dict[str, list[Array]] = {module: [] for module in (ROOT, *recording.modules)}
    widened: dict[int, Array] = {}
    for call in recording.calls:
        for array in call.inputs:
            if is_floating(array.dtype) and array.size:
                if id(array) not in widened:
                    widened[id(array)] = as_working(array)
                inputs.setdefault(call.module, []).append(widened[id(array)])
    return inputs


def _inputs_by_size(inputs: dict[str, list[Array]]) -> dict[int, _InputsOfOneSize]:
    modules_by_id: dict[int, set[str]] = {}
    arrays_by_size: dict[int, list[Array]] = {}
    for module, arrays in inputs.items():
        for array in arrays:
            if id(array) not in modules_by_id:
                arrays_by_size.setdefault(array.size, []).append(array)
            modules_by_id.setdefault(id(array), set()).add(module)
    by_size = {}
    for size, arrays in arrays_by_size.items():
        summaries = np.array([_summary(array) for array in arrays])
        by_size[size] = _InputsOfOneSize(summaries, [modules_by_id[id(array)] for array in arrays])
    return by_size


def _summary(array: Array) -> tuple[float, float, float]:
    """The sum of the absolute values, the sum of the squares, and the largest absolute value."""
    sizes = np.abs(array)
    return float(sizes.sum(dtype=np.float64)), float(np.square(sizes).sum(dtype=np.float64)), float(sizes.max())


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def _as_rows(array: Array, width: int) -> list[Rows]:
    """An input has its features last or, for a convolution, first after any batch axis."""
    feature_axes = list(reversed(range(array.ndim)))
    if array.ndim > 2:
        feature_axes = [array.ndim - 1, 1, 0]
    fitting = [axis for axis in feature_axes if array.shape[axis] == width]
    ways = [Rows(np.moveaxis(array, axis, -1).reshape(-1, width)) for axis in fitting]
    return [rows for rows in ways if rows.is_usable]


def _closest_matches(matches: dict[str, RowMatch]) -> dict[str, RowMatch]:
    """Under a loose tolerance, the inputs of neighbouring layers may all pass. Only the closest ones count."""
    least = min((match.error for match in matches.values()), default=0.0)
    return {module: match for module, match in matches.items() if match.error <= 3 * least + 1e-5}
