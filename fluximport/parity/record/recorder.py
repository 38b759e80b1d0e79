"""What recording in PyTorch and in Flax share."""

import dataclasses
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fluximport.errors import FluxImportError, warn
from fluximport.formats.live import lazy_tensor
from fluximport.parity.recording import ROOT, TANH_GELU_COEFFICIENT, Array, ModuleCall, RecordedModule, Recording
from fluximport.parity.trace import Trace, trace_of
from fluximport.patterns import Pattern, join, prefixes
from fluximport.rules.model import spellings
from fluximport.rules.moves import dotted
from fluximport.text import listing

GELU_CONSTANTS = (math.sqrt(2), math.sqrt(2 / math.pi), TANH_GELU_COEFFICIENT)
# Enough for a query, a key, a value and a mask, and too few for a cache.
_MOST_INPUTS = 4


def arrays_in(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in nested tuples, lists, dicts and dataclasses, each with its dotted place."""
    children: Iterable[tuple[Any, Any]] = ()
    if callable(node):
        return
    if hasattr(node, "dtype") and hasattr(node, "ndim"):
        yield key, node
    elif isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, list | tuple):
        children = zip(getattr(node, "_fields", itertools.count()), node, strict=False)
    elif dataclasses.is_dataclass(node):
        children = ((field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node))
    for name, child in children:
        yield from arrays_in(child, join(key, str(name)))


def inputs_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [array for _, array in itertools.islice(arrays_in([args, kwargs]), _MOST_INPUTS)]


def epsilon_of(module: Any) -> float | None:
    values = (getattr(module, name, None) for name in ("eps", "epsilon", "variance_epsilon"))
    return next((float(value) for value in values if isinstance(value, float)), None)


def heads_of(module: Any) -> int | None:
    values = (
        getattr(module, name, None) for name in ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
    )
    return next((value for value in values if type(value) is int), None)


class Recorder:
    """Gathers the calls of one forward pass. Modules go by their dotted paths, the model's own being empty."""

    def __init__(self, framework: str, only: str | Sequence[str] | None) -> None:
        self._recording = Recording(framework)
        self._only = None if only is None else [only] if isinstance(only, str) else list(only)
        self._patterns = [Pattern(dotted(text)) for text in self._only or ()]
        self._counts: Counter[str] = Counter()
        self._copies: dict[tuple[Any, ...], Array] = {}

    def arrays(self) -> Iterator[Array]:
        """Each input and output so far."""
        for call in self._recording.calls:
            yield from (*call.inputs, *call.outputs.values())

    def wants(self, path: str) -> bool:
        names = spellings([path or ROOT])
        return self._only is None or any(pattern.match_start(name) for pattern in self._patterns for name in names)

    def copies(self, arrays: Iterable[Any]) -> list[Array]:
        return [copy for array in arrays if (copy := self.copy(array)) is not None]

    def add(self, path: str, module: RecordedModule, inputs: list[Array], outputs: Mapping[str, Any]) -> ModuleCall:
        name = path or ROOT
        self._counts[name] += 1
        label = name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"
        copies = {key: copy for key, array in outputs.items() if (copy := self.copy(array)) is not None}
        self._recording.modules[name] = module
        call = ModuleCall(name, label, copies, inputs)
        self._recording.calls.append(call)
        return call

    def finish(self, weighted: Iterable[str], advice_if_training: str) -> Trace:
        """`weighted` are the modules that should have been called."""
        recording = self._recording
        # A callback that JAX has cached may outlive the recording, and must not keep its arrays alive.
        self._recording, self._copies = Recording(), {}
        if self._only is not None and not any(call.outputs for call in recording.calls):
            raise FluxImportError(
                f"record_only={self._only!r} matches no module that gave an array. "
                f"The model ran {listing(list(recording.modules))}."
            )
        if training := [name for name, module in recording.modules.items() if module.is_training]:
            warn(f"the model is in training mode ({listing(training, 3)}). {advice_if_training}")
        reached = {alias for name, module in recording.modules.items() for alias in (name, *module.aliases)}
        reached.update(prefix for name in list(reached) for prefix in prefixes(name))
        recording.unreached = [path for path in weighted if path not in reached and self.wants(path)]
        return trace_of(recording)

    def copy(self, array: Any) -> Array | None:
        """A copy that no in-place operation can reach. Most inputs are an earlier output, and are kept once."""
        tensor = lazy_tensor(array)
        if tensor is None or tensor.problem is not None:
            return None
        copy = tensor.read()
        copy.flags.writeable = False
        data = copy.reshape(-1).view(np.uint8)
        known = self._copies.setdefault((copy.shape, copy.dtype, zlib.crc32(data.data)), copy)
        return known if known is copy or np.array_equal(known.reshape(-1).view(np.uint8), data) else copy
