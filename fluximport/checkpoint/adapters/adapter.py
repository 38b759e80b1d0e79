"""An adapter, whatever file it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor, is_floating
from fluximport.text import format_shape


@dataclass(frozen=True)
class AdapterUpdate:
    """The change to one weight: `scale * up @ down`, or its transpose."""

    label: str
    """The module's name as the file has it, for messages."""
    down: LazyTensor
    """`[rank, in, *kernel]`."""
    up: LazyTensor
    """`[out, rank, *ones]`."""
    scale: float
    is_transposed: bool = False
    is_embedding: bool = False
    magnitude: LazyTensor | None = None
    """DoRA's length for each output."""


def rank_of(label: str, down: LazyTensor, up: LazyTensor) -> int:
    """The rank of two factors, once they are known to multiply."""
    shapes_fit = down.ndim >= 2 and up.ndim >= 2 and up.shape[1] == down.shape[0] and set(up.shape[2:]) <= {1}
    hold_floats = all(part.size and is_floating(part.dtype) and part.dtype.itemsize > 1 for part in (down, up))
    if not shapes_fit or not hold_floats:
        kinds = " and ".join(f"{part.dtype.name}{format_shape(part.shape)}" for part in (down, up))
        raise Refusal(f"the factors of {label} are {kinds}, not 16- to 64-bit floats [rank, in] and [out, rank]")
    return down.shape[0]


@dataclass(frozen=True)
class Replacement:
    """A whole tensor that takes the place of the base's."""

    label: str
    tensor: LazyTensor
    is_saved_module: bool
    """Whether it is in `modules_to_save`. Such a module is a copy, which shares no tensor, and it may be new."""


@dataclass(frozen=True)
class ExpertFactors:
    """The factors for one tensor that holds all the experts of a module."""

    label: str
    down: LazyTensor
    up: LazyTensor


@dataclass(frozen=True)
class FusedExperts:
    factors: dict[str, list[ExpertFactors]]
    """By module. The file does not say which of the module's tensors each pair is for."""
    is_target: Callable[[str], bool]
    """Whether the config asks for the tensor of this name to be adapted."""
    scale_of: Callable[[str, int], float]
    """The scale for the tensor of this name, given the rank of each expert's factors."""


@dataclass
class Adapter:
    """What an adapter changes. Its keys are the names of the base's tensors, up to a prefix, as `spell` writes them."""

    updates: dict[str, AdapterUpdate] = field(default_factory=dict)
    replacements: dict[str, Replacement] = field(default_factory=dict)
    extra_prefixes: Callable[[str], list[str]] = lambda name: []
    """Gives the prefixes of a key that the base's names may lack."""
    saved_modules: tuple[str, ...] = ()
    """The config's `modules_to_save`. Each is the end of the names of modules that were trained whole."""
    is_kohya: bool = False
    is_language_model: bool = False
    experts: FusedExperts | None = None

    def spell(self, name: str) -> str:
        """One of the base's names, as this adapter would write it."""
        return name.replace(".", "_") if self.is_kohya else name

    def labels(self) -> dict[str, str]:
        """For each key, its name in the adapter's file."""
        labels = {key: update.label for key, update in self.updates.items()}
        for key, replacement in self.replacements.items():
            labels.setdefault(key, replacement.label)
        return labels
