"""The stored tensors that make up each packed weight."""

import re
from collections.abc import Collection, Mapping

from fluximport.formats.dtypes import BYTE, name_of
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
SCALES = ("float32", "bfloat16", "float16", "float64", "float8_e8m0fnu")

_ACTIVATIONS = r"(?:input|output)_(?:scale|zero_point|global_scale)|activation_scale"
_IN_MODULE = re.compile(
    rf"(.*\.|)(qweight|qzeros|scales|g_idx|SCB|{_ACTIVATIONS}|weight(?:_\w+)?"
    r"|weight\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+))",
    re.DOTALL,
)
# Fused experts are bare parameters, whose other tensors add a suffix.
_SUFFIXED = re.compile(r"(.+?)_(blocks|scales|scale_inv|activation_scale)", re.DOTALL)
_CODE_ROLES = ("qweight", "weight_packed", "weight_blocks", "weight")
_SCALE_ROLES = re.compile(r"qzeros|SCB|weight_(scale|scale_inv|global_scale)|weight\..*")
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


class StoredWeight:
    """One weight's tensors by role. A role is the tensor's name within a module whose dense weight is `weight`."""

    def __init__(self, name: str, tensors: Mapping[str, LazyTensor]) -> None:
        self.name = name
        self.module = name.removesuffix("weight").removesuffix(".")
        self.names: dict[str, str] = {}
        self._tensors = tensors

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
    for name in tensors:
        if found := _IN_MODULE.fullmatch(name):
            dense, role = f"{found[1]}weight", found[2]
        elif found := _SUFFIXED.fullmatch(name):
            dense, role = found[1], found[2] if found[2] == "activation_scale" else f"weight_{found[2]}"
        else:
            dense, role = name, "weight"
        if dense not in weights:
            weights[dense] = StoredWeight(dense, tensors)
        weights[dense].names[role] = name
    return [weight for weight in weights.values() if weight.codes or weight.has_scales]
