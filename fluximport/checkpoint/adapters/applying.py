"""Applying an adapter to a checkpoint's entries."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.checkpoint.adapters.adapter import Adapter, Replacement
from fluximport.checkpoint.adapters.bases import find_bases
from fluximport.checkpoint.adapters.experts import expert_updates
from fluximport.checkpoint.adapters.kohya import is_kohya, one_model_advice, read_kohya
from fluximport.checkpoint.adapters.layer_names import is_embedding, is_output_layer, is_side_table
from fluximport.checkpoint.adapters.loaded_names import LoadedName, loaded_names
from fluximport.checkpoint.adapters.merged import AdaptedWeight, factors_of, merged_experts, recast
from fluximport.checkpoint.adapters.orientation import oriented
from fluximport.checkpoint.adapters.peft import ADAPTER_CONFIG, HEADER_KEY, read_one_file, read_peft
from fluximport.checkpoint.names import NamedTensor, by_name
from fluximport.checkpoint.quantized.stored import stored_weights
from fluximport.checkpoint.replacing import replaced
from fluximport.checkpoint.settings import read_settings
from fluximport.checkpoint.source import Opened
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor, is_floating
from fluximport.text import format_shape, listing

ModelConfig = Callable[[], Mapping[str, Any]]
"""Gives the base's `config.json`, which is read only if it is needed."""

_OTHER_MODEL = (
    "Is it an adapter of this model? Open the base with its config.json. If transformers cuts or ties these layers "
    "on loading, pass the loaded model's state_dict() as the source."
)


@dataclass(frozen=True, eq=False)
class OpenedAdapter:
    opened: Opened
    adapter: Adapter


def read_adapter(opened: Opened, tensors: Mapping[str, LazyTensor], original_names: Mapping[str, str]) -> OpenedAdapter:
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
    """The entries with the adapter merged, in `dtype` or each base's own; and the factors by original name."""
    base = by_name(entries)
    packed = {s.name: s.codes for s in stored_weights({n: e.tensor for n, e in base.items()}) if s.codes}
    stored = sorted(base.keys() | packed.keys())
    # kohya's names do not come from transformers.
    model_config = config() if adapter.spell is str else {}
    loaded = loaded_names(stored, model_config)
    names = _names(adapter, stored, selected, [loaded, loaded_names(stored, model_config, outer_only=True)])
    stacked = [name for name in packed if loaded.get(name) and loaded[name].expert] if adapter.experts else []
    if codes := next((packed[name] for name in (*names.values(), *stacked) if name in packed), None):
        raise Refusal(f"the base's {codes} holds quantized codes. Pass dequantize=True too.")
    changes: dict[str, NamedTensor] = {}
    for key, replacement in adapter.replacements.items():
        name = names[key]
        if name in base:
            tensor = _replacement(replacement, base[name].tensor, dtype, name)
            changes[name] = base[name]._replace(tensor=tensor, kept=None)
        else:
            changes[name] = NamedTensor(name, name, replacement.tensor)
        # PyTorch loads it into the base's own tensor, and so into every name that shares that.
        for twin in () if replacement.is_saved_module else _tied_to(name, base, config):
            tensor = _replacement(replacement, twin.tensor, dtype, twin.name)
            changes.setdefault(twin.name, twin._replace(tensor=tensor, kept=None))
    factors = {}
    tensors = {name: entry.tensor for name, entry in (base | changes).items()}
    updates = oriented({names[key]: update for key, update in adapter.updates.items()}, tensors)
    of_experts = expert_updates(adapter.experts, tensors, loaded) if adapter.experts else {}
    if twice := sorted(updates.keys() & of_experts.keys()):
        raise Refusal(f"it changes {twice[0]} twice: as a layer, and as a part of its module's experts")
    for name, listed in ({name: [update] for name, update in updates.items()} | of_experts).items():
        entry = changes.get(name) or base[name]
        if not is_floating(entry.tensor.dtype) or name in packed:
            raise Refusal(f"{listed[0].label} is for a floating weight, but {name} is {entry.tensor.dtype.name}")
        if name in of_experts and entry.tensor.ndim == 3:
            merged = merged_experts(entry.tensor, listed, dtype or entry.tensor.dtype, name)
        else:
            factors[entry.original] = factors_of(entry.tensor, listed[0], dtype or entry.tensor.dtype, name)
            merged = factors[entry.original].merged
        changes[name] = entry._replace(tensor=merged, kept=None)
    result = replaced(entries, changes)
    _refuse_lost_head(adapter, {key: name for key, name in names.items() if name in selected}, result, config)
    return result, factors


def _bases(
    adapter: Adapter, base: list[str], selected: Collection[str], spellings: list[Mapping[str, LoadedName]]
) -> dict[str, str]:
    """The base's name for each key that has one.

    An adapter has the names of the model that it was trained on. Those are the file's own, or else one of
    `spellings`, depending on the release of transformers. The reading that finds the most is taken.
    """
    readings = [find_bases(adapter, base, selected)]
    for loaded in spellings:
        whole = {name: new.name for name, new in loaded.items() if not new.is_converted and new.expert is None}
        stored_as = {new: name for name, new in whole.items()}
        if len(stored_as) == len(whole) and any(name != new for name, new in whole.items()):
            found = find_bases(adapter, list(stored_as), {whole[name] for name in selected if name in whole})
            readings.append({key: stored_as[new] for key, new in found.items()})
    best = max(readings, key=len)
    for other in readings:
        for key in best.keys() & other.keys() if len(other) == len(best) else ():
            if other[key] != best[key]:
                raise Refusal(
                    f"{key} could be {best[key]} or {other[key]}, as transformers renames them. {_OTHER_MODEL}"
                )
    for key, name in best.items():
        if (
            name in spellings[0]
            and spellings[0][name] == LoadedName(name, is_converted=True)
            and key in adapter.updates
        ):
            raise Refusal(f"transformers rearranges {name} on loading, so its update may not fit. {_OTHER_MODEL}")
    return best


def _names(
    adapter: Adapter, base: list[str], selected: Collection[str], spellings: list[Mapping[str, LoadedName]]
) -> dict[str, str]:
    """The name of the tensor that each key changes or adds."""
    names = _bases(adapter, base, selected, spellings)
    # transformers renames some output layers on loading, so the adapter's name may not be the file's.
    if len(heads := list(filter(is_output_layer, base))) == 1:
        names |= {
            key: heads[0]
            for key in (*adapter.updates, *adapter.replacements)
            if key not in names and is_output_layer(key)
        }
    for key, replacement in adapter.replacements.items():
        # A new head, or one that the base's file leaves out since it is tied, lies beside the model's blocks.
        is_head = not any(segment.isdigit() for segment in key.split(".")[1:-2])
        if key not in names and is_head and (replacement.is_saved_module or is_output_layer(key)):
            names[key] = key
    labels = {key: part.label for parts in (adapter.replacements, adapter.updates) for key, part in parts.items()}
    if lost := [label for key, label in labels.items() if key not in names]:
        advice = one_model_advice(lost[0]) if adapter.spell is not str else _OTHER_MODEL
        raise Refusal(
            f"the base has no tensor for {listing(lost, 4)}. Its names are like {listing(sorted(base), 2)}. {advice}"
        )
    keys: dict[str, str] = {}
    for key, name in names.items():
        if keys.setdefault(name, key) != key:
            raise Refusal(f"{labels[keys[name]]} and {labels[key]} both stand for {name}")
    return names


def _tied_to(name: str, base: Mapping[str, NamedTensor], config: ModelConfig) -> list[NamedTensor]:
    if name not in base:
        # A file leaves out an output layer only where that is its one embedding.
        embeddings = [entry for entry in base.values() if is_embedding(entry.name)]
        return embeddings if len(embeddings) == 1 and _may_tie(config) else []
    identity = base[name].tensor.identity
    return [entry for entry in base.values() if entry.tensor.identity == identity] if base[name].tensor.ndim > 1 else []


def _may_tie(config: ModelConfig) -> bool:
    return bool(config().get("tie_word_embeddings", True))


def _refuse_lost_head(
    adapter: Adapter, names: Mapping[str, str], entries: list[NamedTensor], config: ModelConfig
) -> None:
    """Refuse to change an embedding that also serves as the output layer, which PEFT leaves as it was.

    The base's file holds one table for the two, and the adapted model needs two. `names` has only the tensors
    that are selected.
    """
    # A model's other tables, such as that of positions, are no output layer.
    changed = [key for key, update in adapter.updates.items() if update.is_embedding and not is_side_table(key)]
    changed += [key for key, part in adapter.replacements.items() if part.is_saved_module and is_embedding(key)]
    changed = [key for key in changed if key in names]
    if not changed or any(is_output_layer(entry.name) for entry in entries):
        return
    has_head = adapter.is_language_model or re.search("LM|Generation", str(config().get("architectures")))
    is_said_to_tie = config().get("tie_word_embeddings") is True and not config().get("architectures")
    if (has_head or is_said_to_tie) and _may_tie(config):
        raise Refusal(
            "it changes the embedding, but not the output layer that is tied to it, so the model needs an output "
            "layer of its own. Open the base without the adapter, and pass "
            f"{{**base, 'lm_head.weight': base[{names[changed[0]]!r}]}} as the source. If your model has no output "
            "layer, do the same and add fx.skip('lm_head')."
        )


def _replacement(replacement: Replacement, base: LazyTensor, dtype: np.dtype[Any] | None, name: str) -> LazyTensor:
    tensor = replacement.tensor
    # The first axis counts tokens or labels, which fine-tuning may change.
    if tensor.ndim != base.ndim or tensor.shape[1:] != base.shape[1:]:
        raise Refusal(f"{replacement.label} is {format_shape(tensor.shape)}, but {name} is {format_shape(base.shape)}")
    if is_floating(tensor.dtype) != is_floating(base.dtype) or tensor.dtype.itemsize == 1 != base.dtype.itemsize:
        raise Refusal(f"{replacement.label} is {tensor.dtype.name}, but {name} is {base.dtype.name}")
    return recast(tensor, dtype or base.dtype, name) if is_floating(base.dtype) else tensor
