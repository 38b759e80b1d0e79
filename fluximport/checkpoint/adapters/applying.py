"""Applying an adapter to a checkpoint's tensors.

An adapter replaces some tensors whole, such as a new head, and adds a low-rank update to others:

    the adapter                                the result
    q.lora_A.weight, q.lora_B.weight           q.weight is the base's, plus scale * lora_B @ lora_A
    classifier.weight, in modules_to_save      classifier.weight is the adapter's

The results are lazy tensors, so no weight is read here.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.checkpoint.adapters.adapter import Adapter, AdapterUpdate, Replacement
from fluximport.checkpoint.adapters.base_names import base_names
from fluximport.checkpoint.adapters.experts import expert_updates
from fluximport.checkpoint.adapters.kohya import is_kohya, read_kohya
from fluximport.checkpoint.adapters.loaded_names import LoadedName, loaded_names
from fluximport.checkpoint.adapters.merged import AdaptedWeight, adapted_weight, merged_experts, recast
from fluximport.checkpoint.adapters.orientation import oriented
from fluximport.checkpoint.adapters.peft import ADAPTER_CONFIG, HEADER_KEY, read_one_file, read_peft
from fluximport.checkpoint.adapters.tied_layers import ModelConfig, refuse_lost_output_layer, tied_to
from fluximport.checkpoint.names import NamedTensor, by_name, replaced
from fluximport.checkpoint.quantized.stored import stored_weights
from fluximport.checkpoint.settings import read_settings
from fluximport.checkpoint.source import Opened
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor, is_floating
from fluximport.text import format_shape


@dataclass(frozen=True, eq=False)
class OpenedAdapter:
    opened: Opened
    adapter: Adapter


def read_adapter(opened: Opened, tensors: Mapping[str, LazyTensor], original_names: Mapping[str, str]) -> OpenedAdapter:
    """Tell the kind of an adapter from its files, and read its config. The kinds are kohya, diffusers and PEFT."""
    if is_kohya(tensors):
        return OpenedAdapter(opened, read_kohya(tensors))
    if (header := opened.contents.metadata.get(HEADER_KEY)) is not None:
        adapter = read_one_file({original_names.get(name, name): tensor for name, tensor in tensors.items()}, header)
    elif (config := read_settings(opened.folder, ADAPTER_CONFIG)) is not None:
        adapter = read_peft(tensors, config, f"{ADAPTER_CONFIG}: ")
    else:
        raise Refusal(
            f"it is not a kohya file, and has no {ADAPTER_CONFIG} beside it, nor a config in its header, to give the "
            "adapter's scale. adapter= takes what PEFT or diffusers saved, or a kohya LoRA. LyCORIS is not supported."
        )
    if not adapter.updates and adapter.experts is None:
        raise Refusal("it holds no LoRA factors")
    return OpenedAdapter(opened, adapter)


def adapted(
    entries: list[NamedTensor],
    adapter: Adapter,
    dtype: np.dtype[Any] | None,
    selected: Collection[str],
    config: ModelConfig,
) -> tuple[list[NamedTensor], dict[str, AdaptedWeight]]:
    """Merge an adapter into the base's tensors.

    Args:
        dtype: The dtype of the tensors that change. With None, each keeps the base's.
        selected: The names that `select=` keeps.

    Returns:
        The adapted tensors, and for the original name of each updated weight, its base and its factors.
    """
    base = by_name(entries)
    codes = _quantized_codes(base)
    stored = sorted(base.keys() | codes.keys())
    # kohya's names do not come from transformers.
    model_config = {} if adapter.is_kohya else config()
    loaded = loaded_names(stored, model_config)
    names = base_names(adapter, stored, selected, [loaded, loaded_names(stored, model_config, outer_only=True)])
    _refuse_quantized_base(adapter, names, codes, loaded)
    _refuse_lost_saved_module(adapter, stored, loaded)

    changes = _replaced_tensors(adapter, names, base, dtype, config)
    current = base | changes
    updates, of_experts = _updates_by_name(adapter, names, current, loaded)
    adapted_weights = {}
    for name, its_updates in updates.items():
        entry = current[name]
        weight = entry.tensor
        if not is_floating(weight.dtype) or name in codes:
            raise Refusal(f"{its_updates[0].label} is for a floating weight, but {name} is {weight.dtype.name}")
        merged_dtype = dtype or weight.dtype
        if name in of_experts and weight.ndim == 3:
            merged = merged_experts(weight, its_updates, merged_dtype, name)
        else:
            adapted_weights[entry.original] = adapted_weight(weight, its_updates[0], merged_dtype, name)
            merged = adapted_weights[entry.original].merged
        changes[name] = entry._replace(tensor=merged, kept=None)

    result = replaced(entries, changes)
    selected_names = {key: name for key, name in names.items() if name in selected}
    refuse_lost_output_layer(adapter, selected_names, result, config)
    return result, adapted_weights


def _quantized_codes(base: Mapping[str, NamedTensor]) -> dict[str, str]:
    """For each weight that is still quantized, the name of the tensor that holds its codes."""
    tensors = {name: entry.tensor for name, entry in base.items()}
    return {weight.name: weight.codes for weight in stored_weights(tensors) if weight.codes}


def _refuse_quantized_base(
    adapter: Adapter, names: Mapping[str, str], codes: Mapping[str, str], loaded: Mapping[str, LoadedName]
) -> None:
    """Refuse to add an update to quantized codes, which would give wrong weights."""
    changed = list(names.values())
    if adapter.experts:
        changed += [name for name in codes if name in loaded and loaded[name].expert]
    for name in changed:
        if name in codes:
            raise Refusal(f"the base's {codes[name]} holds quantized codes. Pass dequantize=True too.")


def _refuse_lost_saved_module(adapter: Adapter, stored: list[str], loaded: Mapping[str, LoadedName]) -> None:
    """Refuse an adapter that lacks a module which it trained whole, since the base's untrained one would stay."""
    in_base = [*stored, *(new.name for new in loaded.values())]
    for module in adapter.saved_modules:
        # PEFT lists every name that a head may have, so a name that the base does not use means nothing.
        is_in_base = any(f".{module}." in f".{name}" for name in in_base)
        is_in_adapter = any(f".{module}." in f".{key}" for key in adapter.labels())
        if is_in_base and not is_in_adapter:
            raise Refusal(
                f"its modules_to_save has {module}, but it holds no tensor of that module. Save the adapter again; "
                f"or, if the base's {module} is meant, remove it from modules_to_save."
            )


def _replaced_tensors(
    adapter: Adapter,
    names: Mapping[str, str],
    base: Mapping[str, NamedTensor],
    dtype: np.dtype[Any] | None,
    config: ModelConfig,
) -> dict[str, NamedTensor]:
    """The tensors that the adapter replaces or adds, by name."""
    changes = {}
    for key, replacement in adapter.replacements.items():
        name = names[key]
        if name in base:
            changes[name] = _replace(base[name], replacement, dtype)
        else:
            changes[name] = NamedTensor(name, name, replacement.tensor)
        if not replacement.is_saved_module:
            # PyTorch loads such a tensor into the base's own, and so into every name that shares that.
            for tied in tied_to(name, base, config):
                changes.setdefault(tied.name, _replace(tied, replacement, dtype))
    return changes


def _updates_by_name(
    adapter: Adapter, names: Mapping[str, str], entries: Mapping[str, NamedTensor], loaded: Mapping[str, LoadedName]
) -> tuple[dict[str, list[AdapterUpdate]], set[str]]:
    """The updates of each weight, and the names of the weights that belong to experts.

    A weight has one update, unless it holds all the experts of a module. Then it has one for each expert.
    """
    tensors = {name: entry.tensor for name, entry in entries.items()}
    of_layers = oriented({names[key]: update for key, update in adapter.updates.items()}, tensors)
    of_experts = expert_updates(adapter.experts, tensors, loaded) if adapter.experts else {}
    if twice := sorted(of_layers.keys() & of_experts.keys()):
        raise Refusal(f"it changes {twice[0]} twice: as a layer, and as a part of its module's experts")
    updates = {name: [update] for name, update in of_layers.items()}
    return updates | of_experts, set(of_experts)


def _replace(entry: NamedTensor, replacement: Replacement, dtype: np.dtype[Any] | None) -> NamedTensor:
    """The entry with the adapter's tensor in it, once that is known to fit."""
    old, new = entry.tensor, replacement.tensor
    # The first axis counts tokens or labels, which fine-tuning may change.
    if new.ndim != old.ndim or new.shape[1:] != old.shape[1:]:
        raise Refusal(
            f"{replacement.label} is {format_shape(new.shape)}, but {entry.name} is {format_shape(old.shape)}"
        )
    may_be_codes = new.dtype.itemsize == 1 and old.dtype.itemsize != 1
    if is_floating(new.dtype) != is_floating(old.dtype) or may_be_codes:
        raise Refusal(f"{replacement.label} is {new.dtype.name}, but {entry.name} is {old.dtype.name}")
    if is_floating(old.dtype):
        new = recast(new, dtype or old.dtype, entry.name)
    return entry._replace(tensor=new, kept=None)
