"""What a trace knows beside its named arrays: which module made each, from what, and how it was set up."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from numpy.typing import NDArray

Array = NDArray[Any]
T = TypeVar("T")

ROOT = "<model>"
"""The name of the model itself, which both frameworks leave empty."""


@dataclass(frozen=True)
class Module:
    """The defaults stand for an array that was added by hand, of which nothing is known."""

    kind: str = ""
    """The name of its class."""
    has_weights: bool = True
    """Whether it, or anything in it, has."""
    epsilon: float | None = None
    window: dict[str, str] = field(default_factory=dict)
    """The stride, padding and dilation of a convolution or a pooling layer."""
    is_training: bool = False
    aliases: list[str] = field(default_factory=list)
    tied_to: str = ""
    """The embedding whose table it has for a weight."""
    heads: int | None = None

    @property
    def is_convolution(self) -> bool:
        return "Conv" in self.kind and bool(self.window)


@dataclass(frozen=True, eq=False)
class Call:
    """One run of a module. One that the name filter left out has no arrays, but still counts."""

    module: str
    label: str
    outputs: dict[str, Array]
    """By place in the tuple or dict that was returned. A bare array has the empty key."""
    inputs: list[Array] = field(default_factory=list)

    def name(self, key: str) -> str:
        return f"{self.label}:{key}" if key else self.label


@dataclass(frozen=True)
class Sample:
    """Enough of one tensor of the model's state to find it in a checkpoint that names it differently."""

    shape: tuple[int, ...]
    values: tuple[float, ...]
    """The elements at `sampled(size)`, in row-major order."""
    same_as: str = ""
    """An earlier name of the same tensor."""


def sampled(size: int) -> slice:
    """The middle of a tensor, since the first row of a table is often zero."""
    start = max(size // 2 - 4, 0)
    return slice(start, min(start + 8, size))


@dataclass
class Recording:
    framework: str = ""
    modules: dict[str, Module] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    """In the order that they ended, so that a module follows those inside it."""
    unreached: list[str] = field(default_factory=list)
    is_ordered: bool = True
    samples: dict[str, Sample] = field(default_factory=dict)
    """By name in the state dict. Older traces have none."""

    def module(self, name: str) -> Module:
        return self.modules.get(name) or Module()


def encode(recording: Recording) -> tuple[str, dict[str, Array]]:
    """The recording as JSON, and the inputs that it names which are not also outputs."""
    names = {id(array): call.name(key) for call in recording.calls for key, array in call.outputs.items()}
    inputs = {}
    calls = []
    for call in recording.calls:
        for number, array in enumerate(call.inputs):
            if id(array) not in names:
                names[id(array)] = call.name(f"<input {number}>")
                inputs[names[id(array)]] = array
        calls.append([call.module, call.label, list(call.outputs), [names[id(array)] for array in call.inputs]])
    modules = {name: asdict(module) for name, module in recording.modules.items()}
    samples = {name: asdict(sample) for name, sample in recording.samples.items()}
    return json.dumps(vars(recording) | {"modules": modules, "calls": calls, "samples": samples}), inputs


def decode(text: str, arrays: Mapping[str, Array]) -> Recording:
    """The opposite of `encode`. Damage raises `KeyError`, `TypeError` or `ValueError`."""
    data = json.loads(text)
    recording = Recording(_a(str, data["framework"]), {}, [], _texts(data["unreached"]), _a(bool, data["is_ordered"]))
    for name, entry in _a(dict, data["modules"]).items():
        recording.modules[name] = Module(
            _a(str, entry["kind"]),
            _a(bool, entry["has_weights"]),
            None if entry["epsilon"] is None else _a(float, entry["epsilon"]),
            {key: _a(str, value) for key, value in _a(dict, entry["window"]).items()},
            _a(bool, entry["is_training"]),
            _texts(entry["aliases"]),
            _a(str, entry["tied_to"]),
            None if entry.get("heads") is None else _a(int, entry["heads"]),
        )
    for name, entry in _a(dict, data.get("samples", {})).items():
        shape = tuple(_a(int, size) for size in _a(list, entry["shape"]))
        values = tuple(_a(float, value) for value in _a(list, entry["values"]))
        recording.samples[name] = Sample(shape, values, _a(str, entry["same_as"]))
    for module, label, keys, inputs in data["calls"]:
        call = Call(_a(str, module), _a(str, label), {}, [arrays[name] for name in _texts(inputs)])
        call.outputs.update({key: arrays[call.name(key)] for key in _texts(keys)})
        recording.calls.append(call)
    return recording


def _a(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands for a {kind.__name__}")
    return value


def _texts(values: object) -> list[str]:
    return [_a(str, value) for value in _a(list, values)]
