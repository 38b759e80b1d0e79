"""The activations that PyTorch recorded, and which of them a JAX value equals."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.dataflow.execution import as_working
from fluximport.dataflow.views import Factor
from fluximport.discovery.cells import Product
from fluximport.discovery.rows import RowMatch, Rows, match_rows, may_match, row_error
from fluximport.parity.recording import ROOT, Array, Call, Recording
from fluximport.tensors import is_floating

_MOST_REORDERED = 4


@dataclass(frozen=True, eq=False)
class OutputMatch:
    """An output of the JAX model that equals an output of a PyTorch module."""

    call: Call
    key: str
    error_of: Callable[[Array], float]
    error: float

    @property
    def name(self) -> str:
        return self.call.name(self.key)


def summary_of(array: Array) -> tuple[float, float, float]:
    """Figures that no rearrangement changes."""
    sizes = np.abs(array)
    return float(sizes.sum(dtype=np.float64)), float(np.square(sizes).sum(dtype=np.float64)), float(sizes.max())


class Landmarks:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.dtypes: set[np.dtype[Any]] = set()
        self.inputs: dict[str, list[Array]] = {name: [] for name in (ROOT, *recording.modules)}
        widened: dict[int, Array] = {}
        takers: dict[int, set[str]] = {}
        for call in recording.calls:
            for array in call.inputs:
                if is_floating(array.dtype) and array.size:
                    self.dtypes.add(array.dtype)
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
        self._rows: dict[tuple[int, int], list[Rows]] = {}

    def takers_of(self, value: Any, tolerance: float) -> set[str]:
        """The modules whose input seems to be this value, in some arrangement. It is a hint, and no proof."""
        if not isinstance(value, np.ndarray) or value.size not in self._summaries or value.dtype.kind != "f":
            return set()
        summaries, takers = self._summaries[value.size]
        is_close = np.abs(summaries - summary_of(value)) <= summaries * tolerance * (1, 2, 6)
        return {name for at in np.flatnonzero(is_close.all(1)) for name in takers[at]}

    def match_operand(
        self, operand: Array, product: Product, modules: Iterable[str], tolerance: float
    ) -> dict[str, RowMatch]:
        """Those of the modules whose input is the operand of this product, by values in position."""
        ours = Rows(product.rows(operand))
        found: dict[str, RowMatch] = {}
        tried: dict[Rows, RowMatch | None] = {}
        for module in modules if ours.is_usable else ():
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

    def rows_of(self, array: Array, width: int) -> list[Rows]:
        """The array as rows of this width, with its features last or, as for a convolution, first."""
        if (key := (id(array), width)) not in self._rows:
            axes = dict.fromkeys([array.ndim - 1, *([1, 0] if array.ndim > 2 else [0])]) if array.ndim else {}
            options = (Rows(np.moveaxis(array, a, -1).reshape(-1, width)) for a in axes if array.shape[a] == width)
            self._rows[key] = [rows for rows in options if rows.is_usable]
        return self._rows[key]

    def match_output(self, value: Any, tolerance: float, only: str | None = None) -> OutputMatch | None:
        """The outermost, and then the last, module that gave this value. `only` allows one output of the model."""
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
            return None
        for call in self.recording.calls[::-1]:
            for key, array in call.outputs.items():
                if only is not None and (call.module, key) != (ROOT, only):
                    continue
                if is_floating(array.dtype) and array.size and (call.module == ROOT or array.size == value.size):
                    ways = [(way(value), way) for way in _comparisons(value, as_working(array), tolerance)]
                    if ways and (best := min(ways, key=lambda pair: pair[0]))[0] <= tolerance:
                        return OutputMatch(call, key, best[1], best[0])
        return None


def _comparisons(ours: Array, theirs: Array, tolerance: float) -> Iterator[Callable[[Array], float]]:
    """Ways to measure a value against a recorded output: in position, under the usual changes of layout."""
    shape, theirs = ours.squeeze().shape or (1,), np.atleast_1d(theirs.squeeze())
    views = [theirs, np.moveaxis(theirs, 0, -1)] if theirs.ndim > 1 else [theirs]
    views += [np.moveaxis(theirs, 1, -1), theirs.swapaxes(0, 1)] if theirs.ndim > 2 else []
    fitting = [view for view in views if view.shape == shape]
    if not fitting and ours.size == theirs.size and len(shape) != theirs.ndim:
        fitting = [view.reshape(shape) for view in views]
    # A padded vocabulary makes one side's last axis longer.
    if not fitting and shape[:-1] == theirs.shape[:-1] and 4 * min(shape[-1], theirs.shape[-1]) > shape[-1]:
        fitting = [theirs]
    for view in fitting:
        yield _in_position(view, shape[-1])
    if ours.size < theirs.size and shape[-1] == theirs.shape[-1] > 1:
        # The JAX model may return only some tokens, such as the last.
        rows = Rows(ours.reshape(-1, shape[-1])), Rows(theirs.reshape(-1, shape[-1]))
        if rows[0].is_usable and rows[1].is_usable:
            match = match_rows(*rows, (Factor(0, 1, shape[-1]),), tolerance, reorder=False)
            if match is not None:
                yield lambda array: match.error_of(array.reshape(-1, shape[-1]))


def _in_position(theirs: Array, width: int) -> Callable[[Array], float]:
    shared = min(width, theirs.shape[-1])
    expected = theirs[..., :shared].reshape(-1, shared)
    # Masked logits must be masked on both sides, and must not set the scale for the others.
    is_masked = expected < -1e8
    has_mask = bool(is_masked.any())

    def error_of(array: Array) -> float:
        array = array.reshape(-1, width)[:, :shared]
        if has_mask:
            return row_error(np.where(is_masked & (array < -1e8), 0, array), np.where(is_masked, 0, expected))
        return row_error(array, expected)

    return error_of
