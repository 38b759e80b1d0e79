"""The activations that PyTorch recorded, and which of them a JAX value equals."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fluximport.dataflow.execution import as_working
from fluximport.dataflow.views import Factors
from fluximport.discovery.rows import RowMatch, Rows, match_rows, may_match, row_error
from fluximport.discovery.weights import Product
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.tensors import is_floating

_MOST_REORDERED = 4


def summary_of(array: Array) -> tuple[float, float, float]:
    """Figures that no rearrangement changes."""
    sizes = np.abs(array)
    return float(sizes.sum(dtype=np.float64)), float(np.square(sizes).sum(dtype=np.float64)), float(sizes.max())


class RecordedActivations:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.inputs: dict[str, list[Array]] = {name: [] for name in (ROOT, *recording.modules)}
        widened: dict[int, Array] = {}
        takers: dict[int, set[str]] = {}
        for call in recording.calls:
            for array in call.inputs:
                if is_floating(array.dtype) and array.size:
                    if id(array) not in widened:
                        widened[id(array)] = as_working(array)
                    self.inputs.setdefault(call.module, []).append(widened[id(array)])
                    takers.setdefault(id(array), set()).add(call.module)
        self.always_ready = frozenset({ROOT, *(name for name, arrays in self.inputs.items() if not arrays)})
        """The modules that take no activation, such as embeddings."""
        by_size: dict[int, list[int]] = {}
        for key, array in widened.items():
            by_size.setdefault(array.size, []).append(key)
        with np.errstate(all="ignore"):
            self._summaries = {
                size: (np.array([summary_of(widened[key]) for key in keys]), [takers[key] for key in keys])
                for size, keys in by_size.items()
            }
        self._widths = {size for array in widened.values() for size in (*array.shape[1:2], *array.shape[-1:])}
        self._rows: dict[tuple[int, int], list[Rows]] = {}

    def takers_of(self, value: Any, tolerance: float) -> set[str]:
        """The modules whose input seems to be this value, in some arrangement. It is only a hint."""
        if not isinstance(value, np.ndarray) or value.size not in self._summaries or value.dtype.kind != "f":
            return set()
        summaries, takers = self._summaries[value.size]
        is_close = np.abs(summaries - summary_of(value)) <= summaries * tolerance * (1, 2, 6)
        return {name for at in np.flatnonzero(is_close.all(1)) for name in takers[at]}

    def match_operand(
        self, operand: Array, product: Product, modules: Sequence[str], tolerance: float
    ) -> dict[str, RowMatch]:
        """Those of the modules whose input is the operand of this product, by values in position."""
        rows = product.rows(operand)
        found = self._match_rows(Rows(rows), product, modules, tolerance)
        if found or product.groups > 1:
            return found
        for inputs, columns in self._without_padding(rows, product.inputs):
            narrow = replace(product, inputs=inputs, parts=())
            for module, match in self._match_rows(Rows(rows[:, columns]), narrow, modules, tolerance).items():
                found.setdefault(module, replace(match, columns=columns))
        return found

    def _match_rows(
        self, ours: Rows, product: Product, modules: Sequence[str], tolerance: float
    ) -> dict[str, RowMatch]:
        if not ours.is_usable:
            return {}
        found: dict[str, RowMatch] = {}
        tried: dict[Rows, RowMatch | None] = {}
        for module in modules:
            for theirs in (r for array in self.inputs[module] for r in self.rows_of(array, ours.values.shape[1])):
                if theirs not in tried and may_match(ours, theirs, tolerance):
                    reorder = product.groups == 1 and len(tried) < _MOST_REORDERED
                    tried[theirs] = match_rows(
                        ours, theirs, product.inputs, tolerance, reorder=reorder, parts=product.parts
                    )
                if match := tried.get(theirs):
                    found.setdefault(module, match)
        best = min((match.error for match in found.values()), default=0)
        return {module: match for module, match in found.items() if match.error <= 3 * best + 1e-5}

    def _without_padding(self, rows: Array, inputs: Factors) -> Iterator[tuple[Factors, Array]]:
        """Each way to drop the end of one input axis, where it is the same for every token, and leave a recorded width.

        It gives the shortened factors, and the columns that are left.
        """
        if len(rows) < 2 or not np.array_equal(rows[0, -1], rows[-1, -1]):
            return
        columns = np.arange(rows.shape[1]).reshape([factor.size for factor in inputs])
        varies = (rows != rows[0]).any(0)
        for at, factor in enumerate(inputs):
            others = rows.shape[1] // factor.size
            for size in sorted(width // others for width in self._widths if width % others == 0):
                kept = columns.take(range(size), at).ravel() if 0 < size < factor.size else None
                if kept is not None and varies[kept].sum() == varies.sum():
                    yield (*inputs[:at], factor._replace(size=size), *inputs[at + 1 :]), kept

    def distance(self, operand: Array, product: Product, modules: Sequence[str]) -> float:
        """The least error of an operand against the inputs of these modules, with tokens and features in place."""
        in_leaf_order = product.rows(operand)
        as_computed = operand.reshape(in_leaf_order.shape)
        arrays = (array for name in modules for array in self.inputs[name])
        theirs = [rows.values for array in arrays for rows in self.rows_of(array, in_leaf_order.shape[1])]
        fitting = [rows for rows in theirs if rows.shape == in_leaf_order.shape]
        return min((row_error(ours, rows) for ours in (in_leaf_order, as_computed) for rows in fitting), default=np.inf)

    def rows_of(self, array: Array, width: int) -> list[Rows]:
        """The array as rows of this width, with its features last or, as for a convolution, first."""
        if (key := (id(array), width)) not in self._rows:
            axes = dict.fromkeys([array.ndim - 1, *([1, 0] if array.ndim > 2 else [0])]) if array.ndim else {}
            options = (Rows(np.moveaxis(array, a, -1).reshape(-1, width)) for a in axes if array.shape[a] == width)
            self._rows[key] = [rows for rows in options if rows.is_usable]
        return self._rows[key]

    def recorded_output(self, value: Any, tolerance: float) -> Array | None:
        """The output of some module that equals this value, as it is or with channels last, as rows of features."""
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
            return None
        ours = value.reshape(-1, value.shape[-1] if value.ndim else 1)
        for call in reversed(self.recording.calls):
            for array in call.outputs.values():
                if array.size == value.size and is_floating(array.dtype):
                    for view in (array, np.moveaxis(array, 1, -1)) if array.ndim > 2 else (array,):
                        if row_error(ours, theirs := view.reshape(ours.shape)) <= tolerance:
                            return theirs
        return None
