"""Following which of a PyTorch model's tensors each value was computed from.

Each tensor of the state dict gets a bit when it is first read, and each value has a mask of such bits:

    h = fc(x)         # fc.weight and fc.bias      0b0011
    aux = aux_fc(h)   # those, and aux_fc.weight   0b0111
    y = head(h)       # those, and head.weight     0b1011

So a port that returns only `y` needs no `aux_fc`. A value that leaves PyTorch, as in `if score.item() > 0`, may steer
anything after it, so its mask joins that of every later value.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fluximport.parity.record.torch_operations import ByStorage, TorchOperation, is_plain, tensors_in
from fluximport.parity.recording import Array

# These take a tensor only for its shape, dtype or device.
_READ_NO_VALUES = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_READ_NO_VALUES |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}


@dataclass(eq=False)
class _Weight:
    name: str
    tensor: Any
    extent: range
    """Its bytes in its storage, which it may share with others."""
    rows_read: Array
    bit: int = 0
    """It is 0 until the weight is read."""


class Reads:
    """An observer of operations. `state` has each tensor of the model once."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.count = 0
        """How many times a weight has been read so far."""
        self._read: list[_Weight] = []
        self._weights = ByStorage()
        self._masks = ByStorage()
        self._steering = 0
        self._parameters = 0
        for name, tensor in state.items():
            rows = next((size for size in tensor.shape[:-1] if size > 1), 1)
            weight = _Weight(name, tensor, _extent(tensor), np.zeros(rows, bool))
            self._weights.set(tensor, [*self._weights.get(tensor, []), weight])
            if tensor.is_meta:
                # Its values are brought in from elsewhere as the model runs, so any output may depend on it.
                self._steering |= self._bit(weight)
                weight.rows_read[:] = True

    def mask_of(self, tensor: Any) -> int:
        """The weights upstream of a value."""
        mask: int = self._steering
        if isinstance(tensor, torch.Tensor):
            mask |= self._masks.get(tensor, 0)
            for weight in self._weights_in(tensor):
                mask |= self._bit(weight)
        return mask

    def follows_parameters(self, tensor: Any) -> bool:
        """Whether a value was computed from anything that was trained."""
        return bool(self.mask_of(tensor) & self._parameters)

    def is_weight(self, tensor: Any) -> bool:
        return bool(self._weights_in(tensor))

    def names(self) -> list[str]:
        """The weights that were read, in the order of their bits."""
        return [weight.name for weight in self._read]

    def rows(self) -> dict[str, tuple[int, int]]:
        """For each weight that was read only in part, how many rows were read, and how many it has."""
        counts = {weight.name: (int(weight.rows_read.sum()), len(weight.rows_read)) for weight in self._read}
        return {name: (read, total) for name, (read, total) in counts.items() if 0 < read < total}

    def __call__(self, operation: TorchOperation) -> None:
        operands = operation.tensors
        results = tensors_in(operation.result)
        if operation.name in _READ_NO_VALUES:
            return
        if operation.is_view and all(is_plain(tensor) for tensor in operands):
            return  # A view shares the entry of its storage.
        mask = 0
        for tensor in operands:
            mask |= self.mask_of(tensor)
            for weight in self._weights_in(tensor):
                self.count += 1
                weight.rows_read[_rows_taken(operation, tensor, weight)] = True
        for tensor in [*results, *operation.written]:
            self._masks.set(tensor, self._masks.get(tensor, 0) | mask)
        if not results and operation.result is not None:
            self._steering |= mask

    def _weights_in(self, tensor: Any) -> list[_Weight]:
        sharing: list[_Weight] = self._weights.get(tensor, [])
        if len(sharing) < 2:
            return sharing
        extent = _extent(tensor)
        return [weight for weight in sharing if weight.extent.start < extent.stop and extent.start < weight.extent.stop]

    def _bit(self, weight: _Weight) -> int:
        if not weight.bit:
            weight.bit = 1 << len(self._read)
            self._read.append(weight)
            if isinstance(weight.tensor, torch.nn.Parameter):
                self._parameters |= weight.bit
        return weight.bit


def _extent(tensor: Any) -> range:
    """The bytes of its storage from a tensor's first element to its last."""
    if not is_plain(tensor) or not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return range(start, start + (last + 1) * tensor.element_size())


def _rows_taken(operation: TorchOperation, view: Any, weight: _Weight) -> Any:
    """An index for the rows of `weight` that an operation reads through `view`."""
    row_count = len(weight.rows_read)
    if not weight.extent or not weight.tensor.is_contiguous():
        return slice(None)
    is_whole_table = view.shape == weight.tensor.shape and view.shape[:1] == (row_count,) and view.is_contiguous()
    if is_whole_table and view is operation.args[0] and (indices := _row_indices(operation)) is not None:
        return indices.cpu().numpy()
    row_bytes = len(weight.extent) // row_count
    extent = _extent(view)
    first = max(extent.start - weight.extent.start, 0) // row_bytes
    last = (extent.stop - 1 - weight.extent.start) // row_bytes
    return slice(first, last + 1)


def _row_indices(operation: TorchOperation) -> Any:
    """The indices, if the operation looks up rows of its first argument."""
    match operation.name, operation.args:
        case "embedding", (_, indices, *_):
            return indices
        case "index_select", (_, 0, indices):
            return indices
        case "index", (_, [indices]) if not indices.is_floating_point() and indices.element_size() > 1:
            return indices
    return None
