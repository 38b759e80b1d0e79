"""LoRA factors among the parameters: merged into their kernels, or put in the layout of the template's weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import LazyTensor, from_array, regionwise, stack
from fluximport.text import format_shape


class Factors(NamedTuple):
    """The layer computes with `kernel + a @ b`. Stacked layers have their axes here too."""

    a: LazyTensor
    b: LazyTensor


class Update(NamedTuple):
    """What a pair of factors adds to one weight of the template, in PEFT's layout."""

    down: NDArray[Any]
    """[rank, in]"""
    up: NDArray[Any]
    """[out, rank]"""
    is_in_out: bool
    """Whether the weight is stored as [in, out], as an embedding and GPT-2's `Conv1D` are."""


def merged(value: Value, kernel: LazyTensor, factors: Factors) -> LazyTensor:
    """The kernel with its update added. `value` is how the import makes that kernel."""
    if isinstance(value.operation, Stack):
        layers = [merged(part, weight, Factors(a, b)) for part, weight, a, b in _unstacked(value, kernel, *factors)]
        return stack(layers, value.operation.axis % kernel.ndim)
    _check_shapes(kernel.shape, factors)

    a, b = factors
    shape = (*a.shape[:-1], b.shape[-1])
    dtype = np.result_type(np.float32, *(t.dtype for t in (kernel, a, b) if t.dtype.itemsize > 4))

    def needs(region: Sequence[slice]) -> list[Sequence[slice]]:
        return [region, region[:-1], (*region[:-2], slice(0, b.shape[-2]), region[-1])]

    def add(_: object, weight: NDArray[Any], down: NDArray[Any], up: NDArray[Any]) -> Any:
        return weight.astype(dtype) + down.astype(dtype) @ up.astype(dtype)

    inputs = [kernel.reshape(shape), a.whole(), b.whole()]
    return regionwise(add, inputs, shape, dtype, needs=needs, name="a merged weight").reshape(kernel.shape)


def updates(value: Value, factors: Factors, template: Mapping[str, LazyTensor]) -> Iterator[tuple[Value, str, Update]]:
    """For each layer of a stack, and each weight that its kernel is made from, the update of that weight.

    The rules may have transposed, cut, joined or reordered the weights. Running them on tensors that hold their own
    row and column numbers shows where each row and column of the kernel came from.
    """
    if isinstance(value.operation, Stack):
        for part, a, b in _unstacked(value, *factors):
            yield from updates(part, Factors(a, b), template)
        return
    _check_shapes(value.shape, factors)
    if factors.a.ndim != 2:
        raise Mismatch("its factors have a batch axis within one tensor of the template, which PEFT's layers lack")
    a, b = factors.a.read(), factors.b.read()
    names = value.sources()
    shapes = {name: template[name].shape for name in names}
    if any(len(shape) < 2 for shape in shapes.values()):
        raise Mismatch("its kernel is not made from matrices")
    sources, rows, columns = (
        _Probe(value, (len(a), b.shape[1]), numbers)
        for numbers in (
            lambda name: np.broadcast_to(np.int32(names.index(name) + 1), shapes[name]),
            lambda name: _numbered(shapes[name], 0, 1),
            lambda name: _numbered(shapes[name], 1, len(shapes[name])),
        )
    )
    is_in_out = rows.along(1) is None or columns.along(0) is None
    inputs, outputs = (rows.along(0), columns.along(1)) if is_in_out else (columns.along(0), rows.along(1))
    homes = sources.along(1)
    if inputs is None or outputs is None or homes is None:
        raise Mismatch("the rules mix the inputs and the outputs of its weight, so the update has no factors there")
    if a[inputs == 0].any() or b[:, outputs == 0].any():
        raise Mismatch("its factors are not zero on the padding, for which the base model has no rows")
    for number, name in enumerate(names, 1):
        sizes = shapes[name][0], math.prod(shapes[name][1:])
        width, height = sizes if is_in_out else sizes[::-1]
        down = _scattered(a, inputs, width).T
        yield value, name, Update(down, _scattered(b.T, np.where(homes == number, outputs, 0), height), is_in_out)


def joined(parts: list[Update]) -> Update:
    """The sum of several updates of one weight, as from the q, k and v of a fused layer. Their ranks add up."""
    kept: list[Update] = []
    for part in parts:
        if part.is_in_out != parts[0].is_in_out:
            raise Mismatch("one layer uses it transposed and another does not")
        # Parts that were cut from one adapter share its first factor until they are trained.
        at = next((at for at, other in enumerate(kept) if _are_parts_of_one(other, part)), None)
        if at is None:
            kept.append(part)
        else:
            kept[at] = part._replace(up=kept[at].up + part.up)
    down, up = np.concatenate([part.down for part in kept]), np.concatenate([part.up for part in kept], 1)
    return Update(down, up, parts[0].is_in_out)


def _are_parts_of_one(first: Update, second: Update) -> bool:
    return np.array_equal(first.down, second.down) and not ((first.up != 0) & (second.up != 0)).any()


def _unstacked(value: Value, *tensors: LazyTensor) -> Iterator[Any]:
    assert isinstance(value.operation, Stack)
    axis = value.operation.axis % len(value.shape)
    if any(tensor.ndim <= axis or tensor.shape[axis] != len(value.inputs) for tensor in tensors):
        raise Mismatch(f"its LoRA factors are not stacked along axis {axis}, as the kernel is")
    for at, part in enumerate(value.inputs):
        layers = (t.narrow(axis, range(at, at + 1)).reshape(t.shape[:axis] + t.shape[axis + 1 :]) for t in tensors)
        yield part, *layers


def _check_shapes(kernel: tuple[int, ...], factors: Factors) -> None:
    a, b = factors.a.shape, factors.b.shape
    batch = a[:-2]
    if len(a) == len(b) >= 2 and b[:-1] == (*batch, a[-1]) and kernel[: len(batch)] == batch:
        axes = kernel[len(batch) :]
        if any((math.prod(axes[:at]), math.prod(axes[at:])) == (a[-2], b[-1]) for at in range(1, len(axes))):
            return
    raise Mismatch(
        f"its LoRA factors {format_shape(a)} and {format_shape(b)} do not multiply to the kernel's "
        f"{format_shape(kernel)}"
    )


def _numbered(shape: tuple[int, ...], start: int, stop: int) -> NDArray[np.int32]:
    """Counts through the axes from `start` to `stop`. It starts at 1, since padding gives 0."""
    sizes = [size if start <= axis < stop else 1 for axis, size in enumerate(shape)]
    return np.broadcast_to(np.arange(1, math.prod(sizes) + 1, dtype=np.int32).reshape(sizes), shape)


class _Probe:
    """A few rows and columns of the kernel, had its weights held `numbers`."""

    def __init__(self, value: Value, shape: tuple[int, int], numbers: Callable[[str], NDArray[np.int32]]) -> None:
        try:
            # Only pure rearrangements can carry an optimizer's moments, and the same holds for these numbers.
            kernel = value.evaluate(lambda name: from_array(numbers(name)), moments=True).reshape(shape)
        except Mismatch:
            raise Mismatch(
                "the rules compute its kernel, as fx.apply, fx.scale, a weight norm and unpacking do"
            ) from None
        picks = [sorted({0, 1 % size, size // 2, size - 1}) for size in shape]
        self._lines = np.stack([kernel[:, at] for at in picks[1]]), np.stack([kernel[at] for at in picks[0]])

    def along(self, axis: int) -> NDArray[np.int32] | None:
        """The number at each index of an axis, or None if it depends on the other axis too."""
        lines = self._lines[axis]
        numbers: NDArray[np.int32] = lines.max(0)
        return numbers if ((lines == numbers) | (lines == 0)).all() else None


def _scattered(rows: NDArray[Any], numbers: NDArray[np.int32], count: int) -> NDArray[Any]:
    """`count` rows: each of `rows` at its number, and zeros elsewhere."""
    places = numbers[numbers > 0] - 1
    if len(np.unique(places)) < len(places):
        raise Mismatch("the rules use a row or a column of its weight twice")
    result = np.zeros((count, rows.shape[1]), rows.dtype)
    result[places] = rows[numbers > 0]
    return result
