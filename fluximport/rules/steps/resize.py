"""The steps that shorten or lengthen an axis."""

import itertools
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import RuleError
from fluximport.rules.calls import Call
from fluximport.rules.steps.step import Step, Wanted
from fluximport.rules.values import Mismatch
from fluximport.tensors import Copier, LazyTensor, computed, concatenate, constant, is_floating
from fluximport.text import format_shape

# A leaf may have rounded the value of its padding to a narrow dtype.
_PADDING_ROUNDING = 1e-2
_SLAB_BYTES = 32 << 20


@dataclass(frozen=True, repr=False)
class _Resize(Step):
    axis: int

    @property
    def moves_axes(self) -> bool:
        return False

    def wanted_before(self, wanted: tuple[int | None, ...]) -> Wanted:
        return tuple(None if self.axis in (axis, axis - len(wanted)) else size for axis, size in enumerate(wanted))


@dataclass(frozen=True, repr=False)
class _ToSizeOfLeaf(_Resize):
    """A `take` or a `pad` whose size the model's leaf has yet to give."""

    @abstractmethod
    def with_size(self, size: int) -> Step:
        """The step that makes the axis this long."""

    @property
    def needs_model(self) -> bool:
        return True

    def fit(self, shape: tuple[int, ...], wanted: Wanted) -> Step:
        size = wanted[self.axis] if wanted and -len(wanted) <= self.axis < len(wanted) else None
        return self if size is None else self.with_size(size)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        raise self.mismatch(tensor, "no leaf of like= gives the size. Check the rule's target, or pass a size.")

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return self.do(result)


@dataclass(frozen=True, repr=False)
class _TakeToLeaf(_ToSizeOfLeaf):
    @property
    def call(self) -> Call:
        return Call.of("take", None, axis=self.axis)

    def with_size(self, size: int) -> Step:
        return take(slice(0, size), self.axis)


@dataclass(frozen=True, repr=False)
class _PadToLeaf(_ToSizeOfLeaf):
    value: float

    @property
    def call(self) -> Call:
        return Call.of("pad", None, axis=self.axis, value=self.value or None)

    def with_size(self, size: int) -> Step:
        return pad(size, self.axis, value=self.value)


@dataclass(frozen=True, repr=False)
class _Take(_Resize):
    indices: slice | tuple[int, ...]

    def __hash__(self) -> int:
        # A slice has no hash before Python 3.12.
        if isinstance(self.indices, slice):
            return hash((self.axis, self.indices.start, self.indices.stop, self.indices.step))
        return hash((self.axis, self.indices))

    @property
    def moves_axes(self) -> bool:
        return not isinstance(self.indices, slice) or self.indices.step not in (None, 1)

    @property
    def moves_elements(self) -> bool:
        """Picking some entries in their order, such as a few of a head's classes, reorders nothing."""
        if isinstance(self.indices, slice):
            return (self.indices.step or 1) < 0
        return any(later < earlier for earlier, later in itertools.pairwise(self.indices))

    @property
    def call(self) -> Call:
        indices = self.indices if isinstance(self.indices, slice) else list(self.indices)
        return Call("take", (indices,), {"axis": self.axis})

    def summary(self) -> str:
        if isinstance(self.indices, slice) or len(self.indices) <= 8:
            return repr(self)
        return f"take(<{len(self.indices)} indices>, axis={self.axis})"

    def do(self, tensor: LazyTensor) -> LazyTensor:
        axis = self.axis_of(tensor, self.axis)
        kept = self._kept(tensor, axis)
        return tensor.narrow(axis, kept) if isinstance(kept, range) else tensor.take(axis, kept)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        axis = self.axis_of(original, self.axis)
        kept = np.asarray(self._kept(original, axis))
        counts = np.bincount(kept, minlength=original.shape[axis])
        if counts.max(initial=0) > 1:
            # An entry that was taken several times goes back only if its copies are still equal.
            kept, first_copies, entry_of_copy = np.unique(kept, return_index=True, return_inverse=True)
            values = result.read()
            if not np.array_equal(values, values.take(first_copies[entry_of_copy], axis), equal_nan=True):
                raise Mismatch(
                    f"{self.summary()} takes index {np.argmax(counts > 1)} twice, and the copies that it made now "
                    "differ, so they have no inverse"
                )
            result = result.take(axis, first_copies)
        others = np.flatnonzero(counts == 0)
        both = concatenate([result, original.take(axis, others)], axis) if others.size else result
        return both.take(axis, np.argsort(np.concatenate([kept, others])))

    def _kept(self, tensor: LazyTensor, axis: int) -> range | NDArray[np.intp]:
        size = tensor.shape[axis]
        kept: range | NDArray[np.intp]
        if isinstance(self.indices, slice):
            # Python would clip the bounds, and so hide a tensor that is smaller than the rule expects.
            if any(bound is not None and abs(bound) > size for bound in (self.indices.start, self.indices.stop)):
                raise self.mismatch(tensor, f"axis {axis} has only {size} entries")
            kept = range(size)[self.indices]
        elif outside := [index for index in self.indices if not -size <= index < size]:
            raise self.mismatch(tensor, f"axis {axis} has no index {outside[0]}")
        else:
            kept = np.array(self.indices, np.intp) % max(size, 1)
        if not len(kept):
            raise self.mismatch(tensor, "it selects nothing")
        return kept


def take(indices: slice | Sequence[int] | NDArray[np.integer] | None, axis: int = 0) -> Step:
    """Keep a slice of one axis, or the listed indices in that order.

    An export takes the rest from its template. It refuses if an index is taken twice and the copies now differ.

    Args:
        indices: A slice, whose bounds must lie within the axis, or a list of indices. `None` keeps as many leading
            entries as the leaf in `like` has.
        axis: The axis to take from.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.arange(5.0)}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.take(slice(2, None))])])["params"]["w"].tolist()
        [2.0, 3.0, 4.0]
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.take([4, 0])])])["params"]["w"].tolist()
        [4.0, 0.0]
    """
    if indices is None:
        return _TakeToLeaf(axis)
    if isinstance(indices, slice):
        # `slice(5)` and `slice(0, 5)` make one step.
        return _Take(axis, slice(indices.start or 0, indices.stop) if indices.step is None else indices)
    listed = np.asarray(indices)
    if listed.ndim != 1 or listed.dtype.kind not in "iu":
        raise RuleError(f"take needs a slice or a list of integers, such as slice(0, 10), not {indices!r}")
    return _Take(axis, tuple(listed.tolist()))


@dataclass(frozen=True, repr=False)
class Pad(_Resize):
    """The step `pad`, with its size known."""

    size: int
    value: float

    @property
    def call(self) -> Call:
        return Call.of("pad", size=self.size, axis=self.axis, value=self.value or None)

    def do(self, tensor: LazyTensor) -> LazyTensor:
        return self._padded(tensor, self.value)

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        # Only an export needs this module.
        from fluximport.tensors.array_reader import is_traced

        axis = self.axis_of(original, self.axis)
        dropped = result.narrow(axis, range(original.shape[axis], result.shape[axis]))
        kept = result.narrow(axis, range(original.shape[axis]))
        if is_traced(dropped):
            return computed(self._nan_unless_padding, [kept, dropped], kept.shape, kept.dtype, name=repr(self))
        if dropped.dtype.kind != "c" and not self._is_padding(dropped.astype(np.float64)):
            raise Mismatch(
                f"what {self!r} appended to {format_shape(original.shape)} has changed, and the export would drop it. "
                f"To keep it, pass resize=True to fx.export_torch_ckpt. To drop it, set those entries to {self.value}."
            )
        return kept

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return self._padded(inputs[0], 0)

    def _nan_unless_padding(self, kept: Any, dropped: Any) -> Any:
        """A compiled function cannot raise, and must not give a plausible wrong weight. Integers are not trained."""
        if not is_floating(kept.dtype):
            return kept
        library = kept.__array_namespace__()
        is_padding = library.allclose(dropped.astype("float32"), self.value, _PADDING_ROUNDING, 0, equal_nan=True)
        return library.where(is_padding, kept, library.asarray(np.nan, kept.dtype))

    def _is_padding(self, tensor: LazyTensor) -> bool:
        with Copier([tensor]) as copier:
            parts = copier.slabs(tensor, _SLAB_BYTES)
            return all(np.allclose(part, self.value, rtol=_PADDING_ROUNDING, atol=0, equal_nan=True) for part in parts)

    def _padded(self, tensor: LazyTensor, value: float) -> LazyTensor:
        axis = self.axis_of(tensor, self.axis)
        shape = list(tensor.shape)
        shape[axis] = self.size - shape[axis]
        if shape[axis] < 0:
            raise self.mismatch(tensor, f"axis {axis} is already longer than {self.size}; take() shortens it")
        return concatenate([tensor, constant(value, shape, tensor.dtype, f"the padding of {self!r}")], axis)


def pad(size: int | None, axis: int = 0, *, value: float = 0) -> Step:
    """Extend one axis at its end.

    An export drops what was appended if it is unchanged, and else refuses unless it is told to `resize`.

    Args:
        size: The new length of the axis. `None` stands for that of the leaf in `like`.
        axis: The axis to extend.
        value: What to append.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.ones(2)}
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [fx.pad(4)])])["params"]["w"].tolist()
        [1.0, 1.0, 0.0, 0.0]
    """
    # A scalar array has no hash, and may be changed later.
    number = np.asarray(value).item()
    return _PadToLeaf(axis, number) if size is None else Pad(axis, operator.index(size), number)
