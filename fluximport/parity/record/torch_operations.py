"""Running PyTorch in float32, one operation at a time, and showing each operation to observers.

A model in bfloat16 keeps its weights as they are. For `addmm(bias, x, weight.t())`, the transpose stays a view of the
16-bit weight, and `addmm` gets float32 copies that last only until it returns. A cast to 16 bits gives float32.

PyTorch keeps the classes for this in private modules, so no other file may use them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

NARROW_DTYPES = (torch.bfloat16, torch.float16)
COPIES = ("_to_copy", "clone")
RECURRENT_GATES = {"lstm": 4, "gru": 3, "rnn": 1}
"""The kinds of recurrent layer. Each device runs them by other operations, so observers also get the whole call."""
_RECURRENT_FUNCTIONS = {
    **dict.fromkeys([torch.lstm, torch.lstm_cell], "lstm"),
    **dict.fromkeys([torch.gru, torch.gru_cell], "gru"),
    **dict.fromkeys([torch.rnn_tanh, torch.rnn_relu, torch.rnn_tanh_cell, torch.rnn_relu_cell], "rnn"),
}
_GET_DTYPE = torch.Tensor.dtype.__get__
# These choose their epsilon and their kernel by the dtypes of their arguments.
_GO_BY_DTYPE = (torch.rms_norm, torch.nn.functional.rms_norm)
_LEAVES_PYTORCH = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


@dataclass(frozen=True)
class TorchOperation:
    """One operation of PyTorch's, after it has run."""

    name: str
    """Its name in ATen, such as `addmm`. It is `to_python` where values left PyTorch as a list or a NumPy array."""
    args: Sequence[Any]
    """Its arguments as the model passed them, so that a weight is still the model's own tensor, or a view of it."""
    kwargs: Mapping[str, Any]
    result: Any
    is_view: bool = False
    """Whether it only gives another view of its first argument, and reads no values."""
    written: Sequence[Any] = ()
    """The arguments that it changed in place."""
    is_elementwise: bool = False

    @cached_property
    def tensors(self) -> list[Any]:
        """The tensors among its arguments."""
        return tensors_in(*self.args, *self.kwargs.values())


def tensors_in(*values: Any) -> list[Any]:
    """The tensors among an operation's arguments or results, which may lie in lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def is_plain(tensor: Any) -> bool:
    """Whether a tensor is a strided view of one storage, and not sparse, nested or a wrapper of others."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not tensor.is_nested and not is_wrapper


class ByStorage:
    """A table in which all views of one storage share an entry. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def get(self, tensor: Any, default: Any = None) -> Any:
        return self._entries.get(self._key(tensor), default)

    def set(self, tensor: Any, value: Any) -> None:
        self._entries[self._key(tensor)] = value

    @staticmethod
    def _key(tensor: Any) -> Any:
        return tensor.untyped_storage() if is_plain(tensor) else tensor


class Operations(TorchDispatchMode):  # type: ignore[misc]
    """Inside `running()`, PyTorch computes in float32, and each observer is called with each `TorchOperation`."""

    def __init__(self, observers: Sequence[Callable[[TorchOperation], None]]) -> None:
        super().__init__()
        self._observers = observers
        self.is_paused = False
        self._stand_ins = ByStorage()
        """A float32 copy of each 16-bit storage that the model writes to, such as a cache."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with _full_precision(), _Functions(self), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the recorder's own work on tensors, which is no part of the model."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def compute_with(self, tensor: Any, values: Any) -> None:
        """Use float32 `values` in place of a 16-bit tensor that has its storage to itself."""
        self._stand_ins.set(tensor, values)

    def widened(self, value: Any) -> Any:
        """An argument of an operation, with float32 for each 16-bit tensor and dtype."""
        if _is_narrow(value):
            stand_in = self._stand_ins.get(value)
            if stand_in is None:
                return value.float()
            return stand_in.as_strided(value.shape, value.stride(), value.storage_offset())
        if isinstance(value, list | tuple):
            return [self.widened(item) for item in value]
        if isinstance(value, torch.dtype) and value in NARROW_DTYPES:
            return torch.float32
        return value

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            # In this mode PyTorch hands over `linear` and `conv2d` whole, and observers know only their parts.
            with self:
                result = function.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        name = function.overloadpacket.__name__
        with self.paused():
            if function.is_view or torch.Tag.inplace_view in function.tags:
                operation = TorchOperation(name, args, kwargs, function(*args, **kwargs), is_view=True)
            else:
                written = _written_by(function, args, kwargs)
                result = self._run(function, args, kwargs, written)
                is_elementwise = torch.Tag.pointwise in function.tags
                operation = TorchOperation(name, args, kwargs, result, written=written, is_elementwise=is_elementwise)
        self.observe(operation)
        return operation.result

    def _run(self, function: Any, args: Any, kwargs: Mapping[str, Any], written: Sequence[Any]) -> Any:
        for tensor in written:
            if tensor.dtype in NARROW_DTYPES and self._stand_ins.get(tensor) is None:
                size = tensor.untyped_storage().nbytes() // tensor.element_size()
                self._stand_ins.set(tensor, tensor.as_strided([size], [1], 0).float())
        result = function(*self.widened(args), **{key: self.widened(value) for key, value in kwargs.items()})
        if len(written) == 1 and isinstance(result, torch.Tensor):
            # An operation in place returns the tensor that it was given, and never that tensor's stand-in.
            return written[0] if written[0].dtype in NARROW_DTYPES else result
        return result

    def observe(self, operation: TorchOperation) -> None:
        if self.is_paused:
            return
        with self.paused():
            for observer in self._observers:
                observer(operation)


def _written_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if not function._schema.is_mutable:
        return []
    written = []
    for position, argument in enumerate(function._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written += tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))
    return written


class _Functions(TorchFunctionMode):  # type: ignore[misc]
    """Handles what happens in PyTorch's functions before any operation runs, or without one."""

    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._operations.is_paused:
            return function(*args, **kwargs)
        if function in _RECURRENT_FUNCTIONS:
            self._operations.observe(TorchOperation(_RECURRENT_FUNCTIONS[function], args, kwargs, None))
        if function in _GO_BY_DTYPE:
            args, kwargs = _cast(args), _cast(kwargs)
        try:
            result = function(*args, **kwargs)
        except RuntimeError:
            # Some functions insist on one dtype before they start, as a convolution does for its input and bias.
            is_in_place = getattr(function, "__name__", "").endswith("_")
            if is_in_place or not any(map(_is_narrow, tensors_in(*args, *kwargs.values()))):
                raise
            result = function(*_cast(args), **_cast(kwargs))
        if function in _LEAVES_PYTORCH:
            # Such as a router's choices in `tolist()`.
            self._operations.observe(TorchOperation("to_python", args[:1], {}, result))
        # A model's own code compares dtypes too, so it must see the one that it computes in.
        return torch.float32 if function == _GET_DTYPE and result in NARROW_DTYPES else result


def _is_narrow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in NARROW_DTYPES


def _cast(value: Any) -> Any:
    """An argument with each 16-bit tensor cast to float32, by an operation that observers see."""
    if type(value) is dict:
        return {key: _cast(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_cast, value))
    return value.float() if _is_narrow(value) else value


@contextmanager
def _full_precision() -> Iterator[None]:
    """Forbid TF32 and bfloat16 inside float32 products, convolutions and recurrent layers, on every device."""
    backends = torch.backends
    kinds = []
    if hasattr(backends, "fp32_precision"):  # From PyTorch 2.9 on, each kind of operation has a setting.
        kinds += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        kinds += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    with ExitStack() as restore:
        for kind in kinds:
            restore.callback(_restore_precision, kind, kind.fp32_precision)
        # The older switches must say the same, or PyTorch raises an error when a model reads one.
        if (matmul := _older_switch(torch.get_float32_matmul_precision)) is not None:
            restore.callback(torch.set_float32_matmul_precision, matmul)
            torch.set_float32_matmul_precision("highest")
        if (cudnn := _older_switch(lambda: backends.cudnn.allow_tf32)) is not None:
            restore.callback(setattr, backends.cudnn, "allow_tf32", cudnn)
            backends.cudnn.allow_tf32 = False
        for kind in kinds:
            kind.fp32_precision = "ieee"
        yield


def _older_switch(read: Callable[[], Any]) -> Any:
    """The switch's value, or None where PyTorch refuses to give it because the user has set the newer ones."""
    try:
        return read()
    except RuntimeError:
        return None


def _restore_precision(kind: Any, before: str) -> None:
    # A setting of "none" reads as that of its backend. If that explains the old value, it goes on following it.
    kind.fp32_precision = "none"
    if kind.fp32_precision != before:
        kind.fp32_precision = before
