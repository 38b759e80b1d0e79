"""The stored tensors that make up each packed weight."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.formats.dtypes import BYTE, name_of
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor, Storage, Strided
from fluximport.text import format_shape

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
SCALES = ("float32", "bfloat16", "float16", "float64", "float8_e8m0fnu")

_ACTIVATIONS = r"(?:input|output)_(?:scale|zero_point|global_scale)|activation_scale|scale_input|qscale_act"
_IN_MODULE = re.compile(
    rf"(.*\.|)(qweight|qzeros|scales|g_idx|SCB|{_ACTIVATIONS}|weight(?:_\w+)?"
    r"|weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))",
    re.DOTALL,
)
# Fused experts are bare parameters, whose other tensors add a suffix.
_SUFFIXED = re.compile(r"(.+?)_(blocks|scales|scale_inv|activation_scale)", re.DOTALL)
# Other names for the scale of FP8 codes. Beside any other weight, such as a norm's, they are ordinary tensors.
_FP8_SCALE_NAMES = ("scale", "scale_weight", "qscale_weight")
_BLOCK_BYTES = 16 << 10
_CODE_ROLES = ("qweight", "weight_packed", "weight_blocks", "weight")
_SCALE_ROLES = re.compile(r"qzeros|SCB|weight_(scale|scale_inv|global_scale)|weight\..*")
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


class SmallReads:
    """Reads the small tensors that say how a weight is packed, while its file is being opened.

    An ordinary read would download a whole file of the Hub. These go by range, and neighbours share a request.
    """

    def __init__(self) -> None:
        self._block = lru_cache(maxsize=64)(_read_block)

    def read(self, tensor: LazyTensor) -> NDArray[Any]:
        if not isinstance(tensor, Strided) or not tensor.is_verbatim() or not tensor.size or tensor.problem:
            return tensor.read()
        storage, start, stop = tensor.storage, tensor.offset, tensor.offset + tensor.nbytes
        if storage.inputs or storage.in_file(0):
            return tensor.read()
        block, skipped = divmod(start, _BLOCK_BYTES)
        if skipped + tensor.nbytes <= _BLOCK_BYTES:
            data = self._block(storage, block)[skipped : skipped + tensor.nbytes]
        else:
            data = storage.read(start, stop - start)
        return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)


def _read_block(storage: Storage, block: int) -> bytes:
    start = block * _BLOCK_BYTES
    return storage.read(start, min(_BLOCK_BYTES, storage.size - start))


class StoredWeight:
    """One weight's tensors by role. A role is the tensor's name within a module whose dense weight is `weight`."""

    def __init__(self, name: str, tensors: Mapping[str, LazyTensor], small_reads: "SmallReads") -> None:
        self.name = name
        self.module = name.removesuffix("weight").removesuffix(".")
        self.names: dict[str, str] = {}
        self._tensors = tensors
        self.read_now = small_reads.read

    def __contains__(self, role: str) -> bool:
        return role in self.names

    @property
    def codes(self) -> str | None:
        """The name of the tensor that holds codes instead of values, if any does."""
        for role in filter(self.names.__contains__, _CODE_ROLES):
            name, dtype = self.names[role], name_of(self._tensors[self.names[role]].dtype)
            # An integer tensor that is no weight is a mask or a table of positions.
            is_code = dtype in _INTEGERS and (role != "weight" or name.endswith("weight"))
            if is_code or dtype in (*FLOAT8, "float4_e2m1fn") or "weight.absmax" in self:
                return name
        return None

    @property
    def has_scales(self) -> bool:
        has_exponents = "weight_scales" in self and self._tensors[self.names["weight_scales"]].dtype == BYTE
        return has_exponents or any(map(_SCALE_ROLES.fullmatch, self.names))

    @property
    def weight_names(self) -> list[str]:
        """The tensors that the dense weight depends on, with the codes first."""
        names = [name for role, name in self.names.items() if not re.fullmatch(_ACTIVATIONS, role)]
        return sorted(names, key=lambda name: name != self.codes)

    def allow(self, *roles: str) -> None:
        """Refuse any other tensor, since it would change the meaning of these."""
        for role, name in self.names.items():
            if role not in roles and not re.fullmatch(_ACTIVATIONS, role):
                raise Refusal(f"{name} is no part of that scheme. The config is wrong, or the variant is unsupported")

    def tensor(self, role: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> LazyTensor:
        """The tensor of a role, which must have one of the dtypes, and one of the shapes if any are given."""
        if role not in self:
            is_suffix = role.startswith("weight")
            name = self.name + role.removeprefix("weight") if is_suffix else self.name.removesuffix("weight") + role
            raise Refusal(f"{name} is missing")
        tensor = self._tensors[self.names[role]]
        if name_of(tensor.dtype) not in dtypes:
            raise self.contradiction(role, " or ".join(dtypes))
        if shapes and tensor.shape not in shapes:
            raise self.contradiction(role, f"the shape {format_shape(shapes[0])}")
        return tensor

    def matrix(self, role: str, dtypes: Collection[str], *, may_stack: bool = False) -> LazyTensor:
        """Like `tensor`, for a matrix of any size. With `may_stack`, it may have a leading axis of experts."""
        tensor = self.tensor(role, dtypes)
        if not tensor.size or tensor.ndim not in ((2, 3) if may_stack else (2,)):
            raise self.contradiction(role, "a matrix")
        return tensor

    def contradiction(self, role: str, expected: str) -> Refusal:
        tensor = self._tensors[self.names[role]]
        found = f"{name_of(tensor.dtype)}{format_shape(tensor.shape)}"
        return Refusal(f"{self.names[role]} is {found}, where the config and the other tensors call for {expected}")


def stored_weights(tensors: Mapping[str, LazyTensor]) -> list[StoredWeight]:
    """The weights that have codes or the scales of codes, whatever their scheme. No tensor is read."""
    weights: dict[str, StoredWeight] = {}
    small_reads = SmallReads()
    for name in tensors:
        dense, role = _weight_and_role(name, tensors)
        if dense not in weights:
            weights[dense] = StoredWeight(dense, tensors, small_reads)
        # A second tensor for one role keeps its own name, under which no scheme allows it.
        weights[dense].names[name if role in weights[dense] and role != "weight" else role] = name
    return [weight for weight in weights.values() if weight.codes or weight.has_scales]


def _weight_and_role(name: str, tensors: Mapping[str, LazyTensor]) -> tuple[str, str]:
    """The name of the dense weight that a tensor is a part of, and the tensor's role in it."""
    module, dot, leaf = name.rpartition(".")
    if leaf in _FP8_SCALE_NAMES:
        weight = f"{module}{dot}weight"
        if weight in tensors and name_of(tensors[weight].dtype) in FLOAT8:
            return weight, "weight_scale"
    if found := _IN_MODULE.fullmatch(name):
        return f"{found[1]}weight", found[2]
    if found := _SUFFIXED.fullmatch(name):
        return found[1], found[2] if found[2] == "activation_scale" else f"weight_{found[2]}"
    return name, "weight"
