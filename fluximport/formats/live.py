"""Mappings of arrays that are already in memory: NumPy's, JAX's or PyTorch's."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from fluximport.formats import dtypes
from fluximport.storage.messages import about
from fluximport.tensors import LazyTensor, computed, from_array, unreadable

SOURCE = "the given mapping"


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
    detached = tensor.detach()

    def fetch() -> Any:
        dense = detached.dequantize() if detached.is_quantized else detached
        dense = dense if dense.layout == torch.strided else dense.to_dense()
        plain = dense.cpu().resolve_conj().resolve_neg()
        if dtype.type.__module__ == "numpy" and name != dtypes.TORCH_FLOAT4:
            return plain.numpy()
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
        return plain.view(bits).numpy().view(dtype)

    is_view = detached.device.type == "cpu" and detached.layout == torch.strided
    if is_view and not (detached.is_quantized or detached.is_conj() or detached.is_neg()):
        lazy = from_array(fetch())
    else:
        lazy = computed(fetch, [], shape, dtype)
    return dtypes.unpack_float4(lazy) if name == dtypes.TORCH_FLOAT4 else lazy
