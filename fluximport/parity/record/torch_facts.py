"""What PyTorch's operations show besides the weights that they read: feature maps and constants."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fluximport.parity.diagnose.rotary import base_of_angles, base_of_frequencies
from fluximport.parity.record.recorder import GELU_CONSTANTS
from fluximport.parity.record.torch_operations import NARROW_DTYPES, ByStorage, TorchOperation, is_plain, tensors_in
from fluximport.parity.recording import TANH_GELU_COEFFICIENT

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_MOST_CONSTANTS = 1000


def _is_product(operation: TorchOperation) -> bool:
    return operation.name in _PRODUCTS or "attention" in operation.name


def _gelu_form(operation: TorchOperation, numbers: Collection[float]) -> str | None:
    """The form of GELU that an operation computes, or of which it is a step. `numbers` are its arguments."""
    if operation.name == "gelu":
        return "tanh" if operation.kwargs.get("approximate") == "tanh" else "exact"
    if operation.name in ("erf", "erfc"):
        return "exact"
    return "tanh" if TANH_GELU_COEFFICIENT in numbers else None


class ChannelAxes:
    """An observer of operations that follows the channel axis of each convolution's result.

    It keeps the stride of that axis for each storage, so a view finds its channels wherever a transpose has put them.
    """

    def __init__(self) -> None:
        self._channel_strides = ByStorage()

    def channel_axis(self, tensor: Any) -> int | None:
        stride = self._channel_strides.get(tensor)
        if stride is None or not is_plain(tensor):
            return None
        axes = (axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.stride(axis) == stride)
        return next(axes, None)

    def __call__(self, operation: TorchOperation) -> None:
        results = [tensor for tensor in tensors_in(operation.result) if is_plain(tensor) and tensor.ndim >= 3]
        if operation.is_view or not results or _is_product(operation):
            return
        result = results[0]
        if "convolution" in operation.name or operation.name.startswith(("upsample", "pixel_")):
            self._channel_strides.set(result, result.stride(1))
            return
        for operand in tensors_in(*operation.args):
            axis = self.channel_axis(operand) if operand.ndim == result.ndim else None
            if axis is not None:
                self._channel_strides.set(result, result.stride(axis))
                return


def unrounded(buffer: Any, widths: Collection[int]) -> Any:
    """The float32 constant of which a 16-bit buffer is the exact rounding, or None if that is not known.

    `model.to(torch.bfloat16)` rounds such buffers along with the weights, though no checkpoint holds them and no port
    will. Two kinds are known: rotary frequencies, and the square root of one of the model's `widths`.
    """
    if buffer.dtype not in NARROW_DTYPES or buffer.ndim > 1 or not is_plain(buffer) or buffer.is_meta:
        return None
    if buffer.untyped_storage().nbytes() != buffer.numel() * buffer.element_size():
        return None
    options = {"device": buffer.device, "dtype": torch.float32}
    if buffer.numel() == 1:
        candidates = [torch.tensor([math.sqrt(width)], **options) for width in widths]
    elif base := base_of_frequencies(buffer.detach().float().cpu().numpy()):
        exponents = torch.arange(len(buffer), **options) / len(buffer)
        candidates = [1 / float(f"{base:.{digits}g}") ** exponents for digits in (1, 2, 3)]
    else:
        candidates = []
    return next((values for values in candidates if torch.equal(values.to(buffer.dtype), buffer.reshape(-1))), None)


class Constants:
    """An observer of operations that notes the numbers which are no weights.

    Attributes:
        numbers: Each single number, in order. A JAX model in 16 bits holds rounded copies of these.
        rounded: The tables that the model itself had rounded to 16 bits before it ran.
        rotary_bases: The base of each table of rotary angles.
        gelu_forms: The forms of GELU that ran, whether as PyTorch's own operation or spelt out.
    """

    def __init__(self, buffers: Mapping[str, Any], is_weight: Callable[[Any], bool], exact: list[Any]) -> None:
        """`exact` are the 16-bit tensors that are no rounded constants, such as the model's inputs."""
        self.numbers: dict[float, None] = {}
        self.rounded: dict[str, None] = {}
        self.rotary_bases: dict[float, None] = {}
        self.gelu_forms: set[str] = set()
        self._is_weight = is_weight
        self._names = ByStorage()
        for name, buffer in buffers.items():
            self._names.set(buffer, name)
        self._examined = ByStorage()
        for tensor in exact:
            self._examined.set(tensor, True)

    def __call__(self, operation: TorchOperation) -> None:
        if operation.is_view:
            return
        tensors = [tensor for tensor in operation.tensors if is_plain(tensor) and not tensor.is_meta]
        for tensor in tensors:
            if tensor.dtype in NARROW_DTYPES and not self._is_weight(tensor):
                self._note_if_rounded(tensor)
        if operation.name in ("cos", "polar") and tensors:
            base = base_of_angles(tensors[-1].detach().float().cpu().numpy())
            if base is not None:
                self.rotary_bases[base] = None
        self._note_numbers(operation, tensors)

    def _note_numbers(self, operation: TorchOperation, tensors: Sequence[Any]) -> None:
        arguments = [*operation.args, *operation.kwargs.values()]
        numbers = [value for value in arguments if isinstance(value, float)]
        numbers += [tensor.item() for tensor in tensors if tensor.numel() == 1 and tensor.dtype == torch.float32]
        if form := _gelu_form(operation, numbers):
            self.gelu_forms.add(form)
        # These operations have constants inside them that JAX spells out.
        if operation.name == "gelu":
            numbers += GELU_CONSTANTS
        elif "attention" in operation.name or operation.name == "bmm":
            numbers.append(math.sqrt(operation.args[0].shape[-1]))
        if len(self.numbers) < _MOST_CONSTANTS:
            self.numbers.update(dict.fromkeys(number for number in numbers if math.isfinite(number)))

    def _note_if_rounded(self, tensor: Any) -> None:
        if self._examined.get(tensor):
            return
        self._examined.set(tensor, True)
        values = tensor.detach().float()
        # Whole numbers, as in a mask or an empty cache, have lost nothing.
        if not torch.equal(values, values.round()):
            self.rounded[self._names.get(tensor, f"a constant of shape {list(tensor.shape)}")] = None
