"""Mappings of arrays that are already in memory: NumPy's, JAX's or PyTorch's."""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.formats import dtypes
from fluximport.storage.messages import about
from fluximport.tensors import ComputedStorage, LazyTensor, Strided, computed, from_array, shapes, unreadable

SOURCE = "the given mapping"
# A tensor on one of these is a step of a program that has yet to run.
_DEVICES_WITHOUT_ADDRESSES = ("xla", "lazy")


def live_tree(mapping: Mapping[Any, Any]) -> Any:
    """The mapping as nested dicts and lists, with a lazy tensor for each array."""
    # The original is kept beside its tensor, so that its id is not reused.
    known: dict[int, tuple[Any, LazyTensor | None]] = {}
    # A meta tensor has no bytes by which to tell a tie, so tied ones become one object.
    meta: dict[Hashable, LazyTensor] = {}

    def convert(node: Any, path: str) -> Any:
        if is_torch_module(node):
            node = node.state_dict()
        if isinstance(node, Mapping):
            return {key: convert(value, f"{path}{key}.") for key, value in node.items()}
        if isinstance(node, list | tuple):
            items = [convert(value, f"{path}{index}.") for index, value in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        if id(node) not in known:
            known[id(node)] = node, lazy_tensor(node)
        if (tensor := known[id(node)][1]) is None:
            return node
        if tensor is not node and (cause := tensor.problem) is not None:
            named = unreadable(tensor.shape, tensor.dtype, about(SOURCE, f"cannot read {path[:-1]}: {cause}"))
            return named if (view := _meta_view(node)) is None else meta.setdefault(view, named)
        return tensor

    return convert(mapping, "")


def _meta_view(value: Any) -> Hashable | None:
    """For a plain meta tensor, a value that is equal for those that are the same view of one storage."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if not value.is_meta or value.is_nested or value.layout != torch.strided:
        return None
    return value.untyped_storage()._cdata, value.storage_offset(), value.shape, value.stride(), value.dtype


def is_torch_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def lazy_tensor(value: Any) -> LazyTensor | None:
    """A lazy view of an array of numbers, or None for anything else."""
    if isinstance(value, LazyTensor):
        return value
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value)
    dtype = getattr(value, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind in "OSUTMm" or dtype.names:
        return None
    if isinstance(value, np.ndarray | np.generic):
        return from_array(np.asarray(value))
    if not hasattr(value, "__array__"):
        return unreadable(value.shape, dtype, "it has a shape but no values") if hasattr(value, "shape") else None
    # An array on a device is fetched when it is read, not before.
    return computed(lambda: np.asarray(value), [], value.shape, dtype)


def _from_torch(torch: Any, tensor: Any) -> LazyTensor:
    if torch.nn.parameter.is_lazy(tensor):
        return unreadable((), dtypes.BYTE, "it is uninitialized: call its lazy module once first")
    if tensor.is_nested:
        return unreadable((), dtypes.BYTE, "it is a nested tensor, whose rows differ in length")
    name = "float32" if tensor.is_quantized else str(tensor.dtype).removeprefix("torch.")
    shape = tuple(tensor.shape)
    dtype = dtypes.BYTE if name == dtypes.TORCH_FLOAT4 else dtypes.from_torch(name)
    if dtype is None:
        return unreadable(shape, dtypes.BYTE, f"NumPy has no dtype for {tensor.dtype}")
    if tensor.is_meta:
        return unreadable(shape, dtype, "it is a meta tensor, which has no values")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        cause = f"it is a {type(tensor).__name__}. Make it a plain tensor first, as with full_tensor()."
        return unreadable(shape, dtype, cause)
    lazy = _values_of(torch, tensor.detach(), dtype)
    return dtypes.unpack_float4(lazy) if name == dtypes.TORCH_FLOAT4 else lazy


def _values_of(torch: Any, tensor: Any, dtype: np.dtype[Any]) -> LazyTensor:
    """A tensor's values. Where they lie in memory as they read, the result is a view, by which ties are seen."""
    is_encoded = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    if is_encoded or tensor.device.type in _DEVICES_WITHOUT_ADDRESSES or tensor.numel() == 0:
        return computed(lambda: _to_numpy(torch, tensor, dtype), [], tuple(tensor.shape), dtype)
    if tensor.device.type == "cpu":
        return from_array(_to_numpy(torch, tensor, dtype))
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    size = shapes.extent(tuple(tensor.shape), tuple(strides), dtype.itemsize)
    span = tensor.as_strided((size // dtype.itemsize,), (1,))
    memory = _DeviceMemory(span, size, lambda: _to_numpy(torch, span, dtype))
    return Strided(memory, 0, tensor.shape, strides, dtype)


class _DeviceMemory(ComputedStorage):
    """The memory of an accelerator, from a tensor's first element to its last. It is fetched when it is read."""

    def __init__(self, span: Any, size: int, fetch: Callable[[], NDArray[Any]]) -> None:
        super().__init__(f"a tensor on {span.device}", size, fetch)
        self._allocation = str(span.device), span.untyped_storage().data_ptr()
        self._start: int = span.storage_offset() * span.element_size()

    def locate(self, offset: int) -> tuple[object, int]:
        # `state_dict()` makes a new tensor for each name, so only the address shows that two are tied.
        return self._allocation, self._start + offset


def _to_numpy(torch: Any, tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A tensor as a dense array on the host. One that is that already is not copied."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    # PyTorch hands over only NumPy's own dtypes, so the others, such as bfloat16, go as integers of their size.
    if dtype.type.__module__ != "numpy" or dtype.itemsize == 1:
        tensor = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize])
    array: NDArray[Any] = tensor.numpy().view(dtype)
    return array
