"""What each of PyTorch's rebuild functions would make, as a lazy tensor.

A pickle holds a tensor as a call, such as `torch._utils._rebuild_tensor_v2(storage, 0, (2, 3), (3, 1), ...)`. Nothing
is called here. The arguments are checked and become a view of the storage's bytes, with that offset, shape and
strides. A tensor that the file has no values for becomes a placeholder, which says why when it is read.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.formats import dtypes, limits
from fluximport.formats.reading import RankShard, Reading, Refusal, checked_shape, checked_sizes
from fluximport.formats.torch.pickles import quantized, sparse, views
from fluximport.formats.torch.pickles.arrays import rebuild_array
from fluximport.formats.torch.pickles.nodes import (
    Global,
    Pairs,
    PickledCall,
    TorchStorage,
    as_bytes,
    attribute,
    unwrap_size,
)
from fluximport.tensors import LazyTensor, Storage, computed, from_array, unreadable

_MOST_ARGUMENTS = 16
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_DEVICE_COPIES = (
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_xla_tensor",
)
_UNJOINABLE = (
    "it is a DTensor, and the file holds one rank's shard of it, as a partial sum or in strides. "
    "Save full_tensor(), or use torch.distributed.checkpoint."
)


class Rebuilder:
    """Turns the nodes of one pickle into tensors, each node once, so that ties survive."""

    def __init__(self, file: str, reading: Reading, where: Callable[[], str], unpack: Callable[[Storage], Any]) -> None:
        """`where` names the tensor at hand, and `unpack` reads a legacy file that is embedded as bytes."""
        self._file = file
        self._reading = reading
        self._where = where
        self._unpack = unpack
        self._built: dict[PickledCall, Any] = {}

    def rebuild(self, node: Any) -> Any:
        """The tensor or the storage that `node` stands for, a NumPy value, or else `node` itself."""
        if type(node) is not PickledCall or type(node.function) is not Global or len(node.args) > _MOST_ARGUMENTS:
            return node
        if node not in self._built:
            if node.function.is_from("torch"):
                self._built[node] = self._torch(node)
            elif node.function.is_from("numpy"):
                self._built[node] = rebuild_array(node, self._file, self._reading)
            else:
                return node
        return self._built[node]

    def _tensor(self, node: Any) -> LazyTensor:
        tensor = self.rebuild(node)
        if not isinstance(tensor, LazyTensor):
            raise Refusal("the pickle holds something else where a tensor belongs")
        return tensor

    def _part(self, node: Any) -> LazyTensor:
        """A tensor that another is worked out from. Only plain views may be, so that work cannot pile up."""
        match node:
            case PickledCall(Global(_, "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3")):
                part = self._tensor(node)
            case PickledCall(Global(_, "_rebuild_parameter"), (inner, *_)):
                return self._part(inner)
            case PickledCall(Global(_, "_reconstruct" | "_frombuffer")):
                part = self._tensor(node)
            case float() | int():
                return self._part([node])
            case list() if all(type(x) is float or (type(x) is int and abs(x) < 1 << 53) for x in node):
                part = from_array(np.array(node, np.float64))
                self._reading.require(64 * part.nbytes, "a list of scales")
            case _:
                raise Refusal("a tensor's parts are not plain tensors")
        cause = self._reading.spend(part.nbytes)
        return part if cause is None else unreadable(part.shape, part.dtype, cause)

    def _torch(self, call: PickledCall) -> Any:
        """The tensor that a call of one of PyTorch's functions makes, or else the call itself."""
        name = call.function.name
        match name, call.args:
            case "_rebuild_tensor_v2", (storage, offset, shape, strides, _, _, *flags):
                return _flagged(views.view(self.rebuild(storage), offset, shape, strides), flags)
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, Global() as dtype, *flags):
                return _flagged(self._typed((self.rebuild(storage), offset, shape, strides), dtype), flags)
            case "_rebuild_tensor", (storage, offset, shape, strides):
                return views.view(self.rebuild(storage), offset, shape, strides)
            case _, (tensor, *_) if name in _WRAPPERS:
                return self.rebuild(tensor)
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (Global() as function, _, tuple(args), state):
                return self.rebuild(PickledCall(function, args, state))
            case "_rebuild_qtensor", (storage, offset, shape, strides, tuple(scheme), *_):
                return self._quantized(quantized.integers(self.rebuild(storage), offset, shape, strides), scheme)
            case "_rebuild_sparse_tensor", (PickledCall(Global(_, "_get_layout"), (str(layout),)), tuple(data)):
                return self._sparse(layout.removeprefix("torch.sparse_"), data)
            case _, (data, Global() as dtype, *_) if name in _DEVICE_COPIES:
                return self._device_copy(self._part(data), dtype)
            case "_rebuild_wrapper_subclass", (Global() as cls, dtype, shape, *_):
                return self._wrapper(cls, dtype, unwrap_size(shape), call.state)
            case "_load_from_bytes", (data,) if (embedded := as_bytes(data, self._file)) is not None:
                return self._unpack(embedded)
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", _:
                raise Refusal(f"the pickle gives {name} the wrong arguments")
        if (placeholder := _placeholder(call)) is not None:
            return placeholder
        return self._constructed(call)

    def _constructed(self, call: PickledCall) -> Any:
        """Before PyTorch 0.4, tensors were pickled as ordinary objects. Any other object stays as it is."""
        if not call.function.name.endswith(("Parameter", "Variable", "Tensor")):
            return call
        match call.function.name, call.args, call.state:
            case "ShardedTensor", _, _:
                return views.absent((), None, "it is a ShardedTensor, of which the file holds one rank's part")
            case _, _, (TorchStorage() as storage, offset, shape, strides):
                return views.view(storage, offset, unwrap_size(shape), strides)
            case "Parameter" | "Variable" | "Tensor", _, (data, _, _, _, _):
                return self._tensor(data)
            case "Parameter" | "Variable", (data, *_), _:
                return self._tensor(data)
        return call

    def _typed(self, geometry: tuple[Any, Any, Any, Any], dtype: Global) -> LazyTensor:
        """A tensor whose dtype has no storage class. `geometry` is its storage, offset, shape and strides."""
        if dtype.name == dtypes.TORCH_FLOAT4:
            unpacked = dtypes.unpack_float4(views.view(*geometry, dtypes.BYTE))
            return self._reading.note(unpacked, "4-bit floats, unpacked")
        if (element := dtypes.from_torch(dtype.name)) is None:
            return views.absent(geometry[2], None, f"NumPy has no dtype for {dtype}")
        return views.view(*geometry, element)

    def _quantized(self, stored: LazyTensor, scheme: tuple[Any, ...]) -> LazyTensor:
        match scheme:
            case Global(_, "per_tensor_affine"), scales, zero_points:
                axis = None
            case Global(_, "per_channel_affine" | "per_channel_affine_float_qparams"), scales, zero_points, axis:
                pass
            case _:
                return unreadable(stored.shape, np.float32, "its scheme of quantization is not supported")
        tensor = quantized.dequantize(stored, self._part(scales), self._part(zero_points), axis)
        return self._reading.note(tensor, "quantized, read as dequantized float32")

    def _sparse(self, layout: str, data: tuple[Any, ...]) -> LazyTensor:
        count = 2 if layout == "coo" else 3
        if layout not in sparse.LAYOUTS or len(data) <= count:
            raise Refusal(f"a sparse tensor has the unknown layout {layout}, or too few parts")
        parts = [self._part(part) for part in data[:count]]
        shape = checked_shape(unwrap_size(data[count]))
        tensor = sparse.densify(layout, parts, shape, f"{self._file}: {self._where()}")
        return self._reading.note(tensor, f"sparse ({layout.upper()}), read as dense")

    def _device_copy(self, tensor: LazyTensor, dtype: Global) -> LazyTensor:
        """A tensor from a device without storages, which saves a copy, and bfloat16 as float32."""
        target = dtypes.from_torch(dtype.name)
        if target == tensor.dtype:
            return tensor
        if target is None or not all("float" in dtypes.name_of(d) for d in (target, tensor.dtype)):
            return views.absent(tensor.shape, dtype, f"it is stored as {tensor.dtype} but declared as {dtype}")

        def cast(values: NDArray[Any]) -> NDArray[Any]:
            with np.errstate(all="ignore"):
                return values.astype(np.float64).astype(target)

        return computed(cast, [tensor], tensor.shape, target)

    def _wrapper(self, cls: Global, dtype: Any, shape: Any, state: Any) -> LazyTensor:
        """A subclass that wraps other tensors. Of these, only a DTensor can be read."""
        if cls.name != "DTensor":
            return views.absent(shape, dtype, f"it is a {cls}, whose values only that class's code can work out")
        local = self.rebuild(attribute(state, "_local_tensor"))
        spec = attribute(state, "_spec")
        placements = attribute(spec.state, "placements") if isinstance(spec, PickledCall) else None
        cause = (
            "it is a DTensor, and the file holds one rank's shard of it. Save full_tensor(), use "
            "torch.distributed.checkpoint, or name each rank's file as in model_world_size_8_rank_0.pt."
        )
        if not isinstance(local, LazyTensor) or type(placements) is not tuple or len(placements) > limits.RANK:
            return views.absent(shape, dtype, cause)
        if not all(map(_is_final, placements)):
            return views.absent(shape, dtype, _UNJOINABLE)
        tensor = local if local.shape == checked_shape(shape) else views.absent(shape, dtype, cause)
        if shard := _rank_shard(local, attribute(spec.state, "mesh"), placements):
            self._reading.rank_shards[tensor.identity] = shard
        return tensor


def _placeholder(call: PickledCall) -> LazyTensor | None:
    """A stand-in for a tensor whose values cannot be read. It is None for any other object."""
    name = call.function.name
    match name, call.args:
        case "_rebuild_meta_tensor_no_storage", (dtype, shape, *_):
            return views.absent(unwrap_size(shape), dtype, "it is a meta tensor, which was saved without values")
        case "_rebuild_nested_tensor" | "_rebuild_njt", _:
            return views.absent((), None, "it is a nested tensor, whose rows differ in length")
        case "UninitializedParameter" | "UninitializedBuffer", _:
            return views.absent((), None, "it is uninitialized: its lazy module was saved before any call")
    if name.startswith("_rebuild_"):
        return views.absent((), None, f"it was saved through {call.function}, which is not supported")
    return None


def _rank_shard(local: LazyTensor, mesh: Any, placements: tuple[PickledCall, ...]) -> RankShard | None:
    """Where a DTensor's local tensor belongs. None if it is not cut, or if the pickle does not say plainly."""
    cut_axes = []
    for placement in placements:
        axis = attribute(placement.state, "dim") if placement.function.name == "Shard" else None
        if placement.function.name == "Shard" and (type(axis) is not int or axis in cut_axes):
            return None
        cut_axes.append(axis)
    coordinates = attribute(mesh.state, "_coordinate_on_dim") if isinstance(mesh, PickledCall) else None
    if not isinstance(coordinates, list | tuple) or len(coordinates) != len(cut_axes) or set(cut_axes) <= {None}:
        return None
    return RankShard(local, checked_sizes(coordinates, "a rank's place in its mesh"), tuple(cut_axes))


def _is_final(placement: Any) -> bool:
    """Whether a DTensor's placement holds final values. A partial sum has the whole shape, but not the values."""
    match placement:
        case PickledCall(Global(_, "Replicate" | "Shard")):
            return True
    return False


def _flagged(tensor: LazyTensor, rest: list[Any]) -> LazyTensor:
    """Apply a tensor's flags. PyTorch saves a conjugated or negated view as the original bytes and a flag."""
    if not rest or rest[0] is None:
        return tensor
    if not isinstance(rest[0], Pairs) or len(rest[0].flat) > 64:
        raise Refusal("a tensor's flags are not a dict")
    flags = {name for name, value in rest[0].named().items() if value}
    if unknown := sorted(flags - {"conj", "neg"}):
        return unreadable(tensor.shape, tensor.dtype, f"it has the unknown flag {unknown[0]}")
    if "neg" in flags and tensor.dtype == np.bool_:
        raise Refusal("a boolean tensor is marked as negated")

    def resolve(values: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            values = np.conj(values) if "conj" in flags and "complex" in values.dtype.name else values
            return np.negative(values) if "neg" in flags else values

    return computed(resolve, [tensor], tensor.shape, tensor.dtype) if flags else tensor
