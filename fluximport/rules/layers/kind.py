"""What a kind of layer tells the rest of the library."""

import importlib
import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, ClassVar, Self

from fluximport.rules.layers.layer_rule import Claim, OtherTrace, TorchModule, TracedLayer, Twin
from fluximport.rules.model import LayerTraits, Model, Path, Slot
from fluximport.rules.values import Value

_KINDS: list[type["Layer"]] = []


@dataclass(frozen=True)
class Layer(LayerTraits):
    """A layer of the JAX model. Each subclass is a kind, and its fields are the settings that decide its layout.

    A kind's `Conversion` is made of steps that run backwards too, so export and optimizer state need no more code.
    """

    classes: ClassVar[Sequence[str]] = ()
    """The JAX classes of this kind, by the names that users import them under."""

    def __init_subclass__(cls) -> None:
        _KINDS.append(cls)

    @classmethod
    def of(cls, module: Any) -> Self:
        """Read the settings from an instance of one of `classes`."""
        return cls()

    def infer(self, module: TorchModule) -> Iterable[Claim]:
        """Claim the tensors of the PyTorch module that has this layer's path."""
        return ()

    def adapt(self, claim: Claim) -> Claim:
        """Turn what a stock rule claims for this layer, in Flax's names and layouts, into the layer's own."""
        return claim

    @classmethod
    def infer_below(cls, module: TorchModule) -> Iterable[Claim]:
        """Claim the tensors of a PyTorch module whose path leads to no known layer, though it may hold some."""
        return ()

    def complete(self, path: Path, model: Model, values: Mapping[Slot, Value]) -> Mapping[Slot, Value]:
        """Values for leaves that follow from other leaves, given those that the file fills."""
        return {}

    @classmethod
    def inferred_twins(cls, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        """Where a recorded layer that no rule names has its outputs in JAX, if not under its own name."""
        return None


@cache
def all_kinds() -> Sequence[type[Layer]]:
    """Every kind of layer. Each file of this package registers its kinds when it is imported."""
    for module in pkgutil.iter_modules(sys.modules[__package__].__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    # The order must not depend on which rules a program happened to use first.
    return sorted(_KINDS, key=lambda kind: kind.__module__)


def describe(module: Any) -> Layer | None:
    """The layer that a JAX module is, or None if it is of no known kind."""
    cls: type = type(module)
    kind = _kind_of(cls)
    return None if kind is None else kind.of(module)


@lru_cache(maxsize=1024)
def _kind_of(cls: type) -> type[Layer] | None:
    known = {}
    for kind in all_kinds():
        for name in vars(kind).get("classes", ()):
            # A library that was never imported has no instances, so none is imported here.
            library, _, attribute = name.rpartition(".")
            known[getattr(sys.modules.get(library), attribute, None)] = kind
    return next((known[base] for base in cls.__mro__ if base in known), None)


def in_flax(*names: str) -> list[str]:
    """Classes that linen and NNX both have."""
    return [f"flax.{api}.{name}" for api in ("linen", "nnx") for name in names]
