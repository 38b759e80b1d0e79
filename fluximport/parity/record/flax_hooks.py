"""Watching the calls of Flax modules, eager or traced."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from fluximport.dataflow.widening import is_narrow
from fluximport.parity.record.callbacks import Send, wait_for
from fluximport.parity.record.flax_widening import run_in_float32
from fluximport.parity.record.recorder import Recorder, arrays_in, epsilon_of, heads_of, inputs_in
from fluximport.parity.recording import RecordedModule
from fluximport.patterns import join, prefixes
from fluximport.rules.layers.conv import Conv, ConvTranspose
from fluximport.rules.layers.kind import describe
from fluximport.rules.layers.recurrent import RecurrentCell

METHODS = {"__call__": "", "attend": "attend"}
"""The methods that are recorded, and what each adds to the module's name."""

_WITH_DROPOUT = (linen.Dropout, nnx.Dropout, linen.MultiHeadDotProductAttention, nnx.MultiHeadAttention)


@dataclass
class _Running:
    path: str
    module: Any
    inputs: list[Any]
    is_wrapper: bool = False


class FlaxWatcher:
    """Records one run of a Flax model.

    Args:
        only: Patterns for the subtrees to keep.
        weights: The path of each weight.
        send: Carries traced arrays to the host: `in_program_order` or `in_data_order`.
        is_widened: Whether the model runs with float32 for every 16-bit value.
    """

    def __init__(
        self, only: str | Sequence[str] | None, weights: Iterable[Sequence[Any]], send: Send, is_widened: bool
    ) -> None:
        self.is_widened = is_widened
        self.still_rounded: list[str] = []
        self.recorder = Recorder("flax", only)
        self._owners = list(dict.fromkeys(dotted_path(path[:-1]) for path in weights))
        self._weighted = {name for owner in self._owners for name in (owner, *prefixes(owner))}
        self._send = send
        self._cells: set[str] = set()
        self._running: list[_Running] = []

    def run(self, call: Callable[[Any], Any], state: Any) -> None:
        """Run the model, which `call` makes from its `state`."""
        if self.is_widened:
            self.still_rounded = run_in_float32(call, state)
        else:
            wait_for(call(state))

    def layers(self) -> list[str]:
        """The modules that own weights, and should be seen called."""
        return [path for path in self._owners if not self._is_in_cell(path)]

    def call(self, path: str, module: Any, method: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run one method of the module at `path`, and record it."""
        path = join(path, METHODS[method])
        if self._is_in_cell(path):
            return function(*args, **kwargs)
        if self._running and (outer := self._running[-1]).path == path:
            # A transform such as linen's `scan` wraps a copy of the module, whose calls are the ones that count.
            # After `super()` or `share_scope`, the outer call is the whole layer.
            if outer.module is module or not isinstance(outer.module, type(module)):
                return function(*args, **kwargs)
            outer.is_wrapper = True
        if isinstance(describe(module), RecurrentCell):
            self._cells.add(path)
        running = _Running(path, module, list(filter(_is_numeric, inputs_in(args, kwargs))))
        self._running.append(running)
        try:
            # Stepping through a long sequence in Python would take minutes.
            with jax.disable_jit(False) if isinstance(module, linen.RNN) else contextlib.nullcontext():
                output = function(*args, **kwargs)
            if not running.is_wrapper:
                output = self._record(running, method == "__call__" and _is_training(module, args, kwargs), output)
        finally:
            self._running.pop()
        return output

    def _is_in_cell(self, path: str) -> bool:
        """A recurrent cell's gates have no twin in PyTorch, and would be recorded at every time step."""
        return not self._cells.isdisjoint(prefixes(path))

    def _record(self, running: _Running, is_training: bool, output: Any) -> Any:
        path, module, recorder = running.path, running.module, self.recorder
        has_weights = path in self._weighted or isinstance(module, linen.Embed | nnx.Embed)
        description = RecordedModule(
            type(module).__name__, has_weights, epsilon_of(module), _window(module), is_training, heads=heads_of(module)
        )
        outputs = {key: array for key, array in arrays_in(output) if _is_numeric(array)}
        around = (*outputs.values(), *(array for outer in reversed(self._running) for array in outer.inputs))
        tracer = next((array for array in around if isinstance(array, jax.core.Tracer)), None)
        inputs, outputs = (running.inputs, outputs) if recorder.wants(path) else ([], {})
        keys = list(outputs)

        def keep(inputs: list[Any], outputs: list[Any], _: Any = None) -> None:
            recorder.add(path, description, recorder.copies(inputs), dict(zip(keys, outputs, strict=True)))

        if tracer is not None:
            # The traced argument makes the callback wait for the real run, even if all the others are constants.
            arguments = (inputs, list(outputs.values()), tracer)
            return self._send(keep, jax.tree.map(_in_float32, arguments) if self.is_widened else arguments, output)
        wait_for(output)
        keep(inputs, list(outputs.values()))
        return output


def dotted_path(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def _in_float32(array: Any) -> Any:
    """A callback gets its arguments as the model traced them, even where the rest of the program is widened."""
    return array.astype(np.float32) if is_narrow(array.dtype) else array


def _is_numeric(array: Any) -> bool:
    """False for a random key, or for an NNX variable."""
    return isinstance(array, jax.Array | np.ndarray | np.generic) and isinstance(array.dtype, np.dtype)


def _window(module: Any) -> dict[str, str]:
    if not isinstance(describe(module), Conv | ConvTranspose):
        return {}
    return {name: repr(getattr(module, name)) for name in ("strides", "padding", "kernel_dilation")}


def _is_training(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if isinstance(module, linen.BatchNorm | nnx.BatchNorm):
        flag = "use_running_average"
    elif isinstance(module, _WITH_DROPOUT) and any(getattr(module, name, None) for name in ("rate", "dropout_rate")):
        flag = "deterministic"
    else:
        return False
    given = dict(zip(inspect.signature(module.__call__).parameters, args, strict=False)) | dict(kwargs)
    return (getattr(module, flag) if given.get(flag) is None else given[flag]) is False
