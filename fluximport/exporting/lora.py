"""LoRA factors among the parameters: merged into their kernels, or put in the layout of the template's weights.

With `split("qkv", ["q", "k", "v"])` and factors on `q` and `v` alone, PEFT gets one update for `qkv`:

    down = [a of q]      up = [b of q   0     ]
           [a of v]           [0        0     ]
                              [0        b of v]

`rules/auxiliary/low_rank.py` says where each part of a kernel came from, by the same path that an import takes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import Problem
from fluximport.rules.auxiliary.low_rank import KernelBlock, KernelMatrix, locate_weight
from fluximport.rules.engine.lora_leaves import FactorFinder, matrix_shapes
from fluximport.rules.engine.matching import Leaf, LeafRefusal, Matching
from fluximport.rules.model import Slot
from fluximport.rules.steps.affine import scale
from fluximport.rules.steps.arithmetic import Stack
from fluximport.rules.values import Mismatch, Value
from fluximport.tensors import LazyTensor, regionwise, stack
from fluximport.tensors.shapes import Shape
from fluximport.text import format_shape


class KernelFactors(NamedTuple):
    """The layer adds `x @ a @ b` to its output. Stacked layers have their axes here too."""

    a: LazyTensor
    b: LazyTensor
    is_outputs_first: bool
    """Whether the kernel is `[out, in]`, as Equinox's is."""

    def in_kernel_order(self) -> tuple[LazyTensor, LazyTensor]:
        """Two factors whose product has its axes in the kernel's order."""
        if not self.is_outputs_first:
            return self.a, self.b
        last_two_swapped = (*range(self.a.ndim - 2), self.a.ndim - 1, self.a.ndim - 2)
        return self.b.transpose(last_two_swapped), self.a.transpose(last_two_swapped)


class FoundFactors(NamedTuple):
    by_kernel: dict[Slot, KernelFactors]
    slots: set[Slot]
    """The leaves that are factors, with a known scale or not."""
    problems: list[Problem]


class WeightUpdate(NamedTuple):
    """What a pair of factors adds to one weight of the template, in PEFT's layout."""

    down: NDArray[Any]
    """[rank, in]"""
    up: NDArray[Any]
    """[out, rank]"""
    is_in_out: bool
    """Whether the weight is stored as [in, out], as an embedding and GPT-2's `Conv1D` are."""


def scaled_factors(matching: Matching, leaves: Mapping[Slot, LazyTensor]) -> FoundFactors:
    """The factors among `leaves`, which are the parameters, with their layer's scale folded in."""
    finder = FactorFinder(matching.request, matching.leaves, by_path=not matching.request.infer)
    found = FoundFactors({}, set(), [])
    for leaf in matching.leaves:
        places = finder.places(leaf)
        if leaf.slot is None or places is None:
            continue
        slots = finder.slots(places)
        if slots is None or not all(slot in leaves for slot in slots):
            continue
        found.slots.update(slots)
        a, b = (leaves[slot] for slot in slots)
        try:
            found.by_kernel[leaf.slot] = _as_matrices(finder, leaf, a, _scaled(b, finder.scale(leaf, places)))
        except LeafRefusal as refusal:
            found.problems.append(refusal.problem)
    return found


def _scaled(factor: LazyTensor, number: float) -> LazyTensor:
    if number == 1:
        return factor
    return scale(number).do(factor if factor.dtype.itemsize >= 4 else factor.astype(np.float32))


def _as_matrices(finder: FactorFinder, leaf: Leaf, a: LazyTensor, b: LazyTensor) -> KernelFactors:
    a_shape, b_shape = matrix_shapes(leaf.value.shape, a.shape, b.shape)
    return KernelFactors(a.reshape(a_shape), b.reshape(b_shape), finder.is_outputs_first(leaf, a_shape, b_shape))


def merged(value: Value, kernel: LazyTensor, factors: KernelFactors) -> LazyTensor:
    """The kernel with its update added. `value` is how the import makes that kernel."""
    if isinstance(value.operation, Stack):
        axis = value.operation.axis % len(value.shape)
        entries = zip(value.inputs, _entries(kernel, value, axis), _factors_by_entry(factors, value, axis), strict=True)
        return stack([merged(*entry) for entry in entries], axis)
    _check_shapes(kernel.shape, factors)

    a, b = factors.in_kernel_order()
    shape = (*a.shape[:-1], b.shape[-1])
    dtype = np.result_type(np.float32, *(tensor.dtype for tensor in (kernel, a, b) if tensor.dtype.itemsize > 4))

    def needs(region: Sequence[slice]) -> list[Sequence[slice]]:
        return [region, region[:-1], (*region[:-2], slice(0, b.shape[-2]), region[-1])]

    def add(_: object, weight: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> Any:
        return weight.astype(dtype) + left.astype(dtype) @ right.astype(dtype)

    inputs = [kernel.reshape(shape), a.whole(), b.whole()]
    return regionwise(add, inputs, shape, dtype, needs=needs, name="a merged weight").reshape(kernel.shape)


def updates(
    value: Value, factors: KernelFactors, template: Mapping[str, LazyTensor]
) -> Iterator[tuple[Value, str, WeightUpdate]]:
    """For each layer of a stack, and each weight that its kernel is made from: the layer, the name and its update."""
    if isinstance(value.operation, Stack):
        axis = value.operation.axis % len(value.shape)
        for layer, own_factors in zip(value.inputs, _factors_by_entry(factors, value, axis), strict=True):
            yield from updates(layer, own_factors, template)
        return
    _check_shapes(value.shape, factors)
    if factors.a.ndim != 2:
        raise Mismatch("its factors have a batch axis within one tensor of the template, which PEFT's layers lack")
    if any(template[name].ndim < 2 for name in value.sources()):
        raise Mismatch("its kernel is not made from matrices")

    a, b = factors.a.read(), factors.b.read()
    kernel = KernelMatrix(value, len(a), b.shape[1], factors.is_outputs_first)
    weights = {name: locate_weight(kernel, name, template[name].shape) for name in value.sources()}
    _check_zero_outside([block for weight in weights.values() for block in weight.blocks], a, b)
    for name, weight in weights.items():
        _check_no_repeats(weight.blocks)
        for block in weight.blocks:
            down = _scattered(a, block.inputs, weight.inputs).T
            up = _scattered(b.T, block.outputs, weight.outputs)
            yield value, name, WeightUpdate(down, up, weight.is_in_out)


def joined(parts: Sequence[WeightUpdate]) -> WeightUpdate:
    """The sum of several updates of one weight, as from the q, k and v of a fused layer. Their ranks add up."""
    kept: list[WeightUpdate] = []
    for part in parts:
        if part.is_in_out != parts[0].is_in_out:
            raise Mismatch("one layer uses it transposed and another does not")
        # Parts that were cut from one adapter share its first factor until they are trained.
        at = next((at for at, other in enumerate(kept) if _are_parts_of_one(other, part)), None)
        if at is None:
            kept.append(part)
        else:
            kept[at] = part._replace(up=kept[at].up + part.up)
    down = np.concatenate([part.down for part in kept], axis=0)
    up = np.concatenate([part.up for part in kept], axis=1)
    return WeightUpdate(down, up, parts[0].is_in_out)


def _are_parts_of_one(first: WeightUpdate, second: WeightUpdate) -> bool:
    return np.array_equal(first.down, second.down) and not ((first.up != 0) & (second.up != 0)).any()


def _entries(tensor: LazyTensor, stacked: Value, axis: int) -> list[LazyTensor]:
    """The tensor's entry for each layer of a stacked kernel."""
    count = len(stacked.inputs)
    if tensor.ndim <= axis or tensor.shape[axis] != count:
        raise Mismatch(f"its LoRA factors are not stacked along axis {axis}, as the kernel is")
    shape = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    return [tensor.narrow(axis, range(at, at + 1)).reshape(shape) for at in range(count)]


def _factors_by_entry(factors: KernelFactors, stacked: Value, axis: int) -> list[KernelFactors]:
    pairs = zip(_entries(factors.a, stacked, axis), _entries(factors.b, stacked, axis), strict=True)
    return [factors._replace(a=a, b=b) for a, b in pairs]


def _check_shapes(kernel: Shape, factors: KernelFactors) -> None:
    left, right = (factor.shape for factor in factors.in_kernel_order())
    batch = left[:-2]
    if len(left) == len(right) >= 2 and right[:-1] == (*batch, left[-1]) and kernel[: len(batch)] == batch:
        axes = kernel[len(batch) :]
        as_matrices = [(math.prod(axes[:at]), math.prod(axes[at:])) for at in range(1, len(axes))]
        if (left[-2], right[-1]) in as_matrices:
            return
    raise Mismatch(
        f"its LoRA factors {format_shape(factors.a.shape)} and {format_shape(factors.b.shape)} do not multiply to "
        f"the kernel's {format_shape(kernel)}"
    )


def _check_zero_outside(blocks: Sequence[KernelBlock], a: NDArray[Any], b: NDArray[Any]) -> None:
    """Refuse an update that may be other than zero on a part of the kernel that comes from no weight."""
    live_inputs, live_outputs = (a != 0).any(axis=1), (b != 0).any(axis=0)
    # Blocks do not overlap in the kernel, so it is enough to count the elements that they cover.
    covered = sum(
        np.count_nonzero(block.inputs[live_inputs]) * np.count_nonzero(block.outputs[live_outputs]) for block in blocks
    )
    if covered < np.count_nonzero(live_inputs) * np.count_nonzero(live_outputs):
        raise Mismatch("its factors are not zero on the padding, for which the base model has no rows")


def _check_no_repeats(blocks: Sequence[KernelBlock]) -> None:
    """Refuse a kernel that holds an element of one weight twice, since the two copies would get different updates."""
    numbers = [(block.inputs[block.inputs > 0], block.outputs[block.outputs > 0]) for block in blocks]
    is_repeated = any(len(np.unique(side)) < len(side) for sides in numbers for side in sides)
    for (inputs, outputs), (other_inputs, other_outputs) in itertools.combinations(numbers, 2):
        is_repeated |= bool(np.isin(inputs, other_inputs).any() and np.isin(outputs, other_outputs).any())
    if is_repeated:
        raise Mismatch("the rules use a row or a column of its weight twice")


def _scattered(rows: NDArray[Any], numbers: NDArray[np.int32], count: int) -> NDArray[Any]:
    """`count` rows: each of `rows` at its number, counted from 1, and zeros elsewhere."""
    result = np.zeros((count, rows.shape[1]), rows.dtype)
    result[numbers[numbers > 0] - 1] = rows[numbers > 0]
    return result
