"""From a source and its reading options to named tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fluximport.checkpoint import names, weights
from fluximport.checkpoint.names import NamedTensor
from fluximport.checkpoint.source import Opened
from fluximport.formats.dtypes import named
from fluximport.formats.reading import Refusal, errors_about

# Adapters and quantization are many modules, which are imported only once an option asks for them.
if TYPE_CHECKING:
    from fluximport.checkpoint.adapters.applying import OpenedAdapter
    from fluximport.checkpoint.adapters.merged import AdaptedWeight
    from fluximport.checkpoint.quantized.weight import QuantizedWeight

Narrowing = tuple[str | None, str | None]
"""A `select` and a `strip_prefix`."""


@dataclass(frozen=True)
class Choices:
    """The reading options of a checkpoint, together with those of any checkpoint that it was opened from."""

    key: str | None = None
    raw: bool = False
    dequantize: bool | str = False
    adapters: tuple[OpenedAdapter, ...] = ()
    narrowings: tuple[Narrowing, ...] = ()


@dataclass
class Chosen:
    """The tensors of the chosen dict, before any narrowing. The dicts about them go by original name."""

    path: weights.Path
    entries: list[NamedTensor]
    extras: dict[Any, Any]
    dequantized: dict[str, QuantizedWeight] = field(default_factory=dict)
    factors: dict[str, AdaptedWeight] = field(default_factory=dict)


def choose(opened: Opened, choices: Choices) -> Chosen:
    """Find the weights, dequantize them and merge the adapters.

    This happens before `select` and `strip_prefix`, since configs and adapters use the tensors' full names.
    """
    chosen = Chosen(*opened.choose(choices.key, choices.raw))
    if choices.dequantize:
        _dequantize(chosen, opened, choices.dequantize)
    for adapter in choices.adapters:
        _merge(chosen, adapter, opened, choices)
    return chosen


def _dequantize(chosen: Chosen, opened: Opened, option: bool | str) -> None:
    from fluximport.checkpoint.quantized.config import QuantizationConfig
    from fluximport.checkpoint.quantized.dense import dequantized

    config = QuantizationConfig(opened.config)
    chosen.entries, chosen.dequantized = dequantized(chosen.entries, config, option)
    # One file of a folder may well be dense, but not the model that the config is about.
    if opened.is_folder and config.settings is not None and not chosen.dequantized:
        raise Refusal(f"config.json says {config.describe()}, but no tensor is quantized. Drop dequantize=.")


def _merge(chosen: Chosen, adapter: OpenedAdapter, opened: Opened, choices: Choices) -> None:
    from fluximport.checkpoint.adapters.applying import adapted

    dtype = named(choices.dequantize) if isinstance(choices.dequantize, str) else None
    selected = _selected(chosen.entries, choices)
    before = {entry.original: entry.tensor for entry in chosen.entries}
    with errors_about(adapter.opened.name):
        chosen.entries, factors = adapted(chosen.entries, adapter.adapter, dtype, selected, lambda: opened.config)
    unchanged = {entry.original for entry in chosen.entries if before.get(entry.original) is entry.tensor}
    adapted_once = {
        name for name, weight in factors.items() if weight.base is before.get(name) and name not in chosen.factors
    }
    # Codes stay of use beside one adapter's factors, but not once the weight is replaced or adapted again.
    keeps_codes = unchanged | adapted_once
    chosen.dequantized = {name: weight for name, weight in chosen.dequantized.items() if name in keeps_codes}
    earlier_factors = {name: weight for name, weight in chosen.factors.items() if name in unchanged}
    chosen.factors = earlier_factors | factors


def narrowed(entries: list[NamedTensor], choices: Choices) -> list[NamedTensor]:
    """Apply each `select` and `strip_prefix`, in the order in which the checkpoint was opened with them."""
    for select, strip_prefix in choices.narrowings:
        if select:
            entries = names.select_subtree(entries, select)
        if strip_prefix:
            entries = names.without_prefix(entries, strip_prefix)
    return entries


def _selected(entries: list[NamedTensor], choices: Choices) -> set[str]:
    """The full names that the narrowing keeps. It may keep only what an adapter is about to add."""
    try:
        kept = {entry.original for entry in narrowed(entries, choices)}
    except Refusal:
        return set()
    return {entry.name for entry in entries if entry.original in kept}
