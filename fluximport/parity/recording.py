"""What a trace knows beside its named arrays: which module made each, from what, and how it was set up."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fluximport.parity.weight_uses import WeightUses

Array = NDArray[Any]

TANH_GELU_COEFFICIENT = 0.044715
"""The factor of `x ** 3` in the tanh form of GELU. No other function has it."""
ROOT = "<model>"
"""The name of the model itself, which both frameworks leave empty."""


@dataclass(frozen=True)
class RecordedModule:
    """The defaults stand for an array that was added by hand, of which nothing is known."""

    kind: str = ""
    """The name of its class."""
    has_weights: bool = True
    """Whether the module, or any module inside it, has weights."""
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
class ModuleCall:
    """One run of a module. One that the name filter left out has no arrays, but still counts."""

    module: str
    label: str
    outputs: dict[str, Array]
    """By place in the tuple or dict that was returned. A bare array has the empty key."""
    inputs: list[Array] = field(default_factory=list)
    reads: dict[str, int] = field(default_factory=dict)
    """For each output, the tensors upstream of it, as a mask over `TorchRun.tensors`. Only PyTorch records these."""
    input_reads: list[int] = field(default_factory=list)
    """The same for each input."""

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


@dataclass(frozen=True, eq=False)
class RecordedOutput:
    """One array that a PyTorch model returned."""

    name: str
    """Its name in the trace, such as `<model>:logits`."""
    array: Array
    reads: int
    """The tensors upstream of it, as a mask over `TorchRun.tensors`."""
    is_feature_map: bool
    """Whether its second axis holds the channels of a convolution or of an image."""


@dataclass(frozen=True, eq=False)
class TorchRun:
    """What a verdict needs to know of one forward pass of PyTorch, which computed in float32."""

    inputs: dict[str, Array]
    """The model's arguments, by position or keyword."""
    output: Any
    """What the model returned, in plain containers, with a `RecordedOutput` for each array and number."""
    backbones: dict[str, Any]
    """The same for each block that starts from the model's input and is followed by a head. Outer ones come first."""
    tensors: list[str]
    """The state dict's tensors that were read, in that order. Bit `n` of a mask stands for `tensors[n]`."""
    rows: dict[str, tuple[int, int]]
    """For each tensor that was read only in part, how many rows were read, and how many it has."""
    rounded: list[str]
    """The constants that the model held in 16 bits, outside of its state dict."""
    rotary_bases: list[float]
    """The base of each table of rotary angles that the model computed."""
    gelu_forms: list[str]
    """The forms of GELU that ran: "exact", "tanh", both or neither."""

    def names(self, mask: int) -> list[str]:
        """The tensors that a mask stands for."""
        return [name for bit, name in enumerate(self.tensors) if mask >> bit & 1]


@dataclass
class Recording:
    framework: str = ""
    modules: dict[str, RecordedModule] = field(default_factory=dict)
    calls: list[ModuleCall] = field(default_factory=list)
    """In the order that they ended, so that a module follows those inside it."""
    unreached: list[str] = field(default_factory=list)
    is_ordered: bool = True
    samples: dict[str, Sample] = field(default_factory=dict)
    """By name in the state dict. Older traces have none."""
    constants: list[float] = field(default_factory=list)
    """The single numbers that PyTorch computed with, such as a scale or an epsilon."""
    weight_uses: WeightUses = field(default_factory=WeightUses)
    still_rounded: list[str] = field(default_factory=list)
    """What a Flax model held in 16 bits when it ran in float32, in a few words each."""
    run: TorchRun | None = None
    """Only a trace from `record_torch` has this, from version 2 on."""

    def module(self, name: str) -> RecordedModule:
        return self.modules.get(name) or RecordedModule()
