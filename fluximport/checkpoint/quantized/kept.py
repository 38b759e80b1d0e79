"""Quantized weights as a rule needs them, to keep their codes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

# Every import by rules loads this module, and only a quantized checkpoint needs the schemes.
if TYPE_CHECKING:
    from fluximport.checkpoint.quantized.config import QuantizationConfig
    from fluximport.checkpoint.quantized.weight import Codes
    from fluximport.tensors import LazyTensor


class KeptWeight(NamedTuple):
    scheme: str
    codes: Codes | None
    """None where codes and scales alone do not give the weight."""
    stored: tuple[str, ...]
    """The checkpoint's tensors that it stands for."""
    activations: tuple[str, ...] = ()
    """The scales of the layer's activations, which a model may go without."""


def kept_weights(
    config: QuantizationConfig, tensors: Mapping[str, LazyTensor], current: Mapping[str, str]
) -> dict[str, KeptWeight]:
    """The codes and scales of the weights in `tensors`. `current` maps their full names to those after `select`."""
    kept = {}
    for stored, weight in config.weights(tensors):
        if all(name in current for name in stored.names.values()):
            names = tuple(current[name] for name in stored.weight_names)
            activations = tuple(current[name] for name in stored.names.values() if current[name] not in names)
            dense = names[0][: names[0].rfind(".") + 1] + stored.name.rpartition(".")[2]
            kept[dense] = KeptWeight(weight.scheme, weight.apart(stored.name), names, activations)
    return kept
