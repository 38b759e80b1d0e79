"""The names and the config under which PEFT loads a LoRA adapter."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fluximport.checkpoint import Checkpoint, opened_of
from fluximport.checkpoint.adapters.loaded_names import LoadedName, are_loaded_names_certain, loaded_names
from fluximport.checkpoint.adapters.peft import PEFT_ROOT
from fluximport.errors import RuleError
from fluximport.exporting.config import Config
from fluximport.exporting.lora import WeightUpdate
from fluximport.exporting.model_folder import model_folder
from fluximport.patterns import prefixes
from fluximport.storage.local import LocalFolder
from fluximport.tensors import LazyTensor, from_array
from fluximport.text import printable

# Published files of these models lack the prefix that transformers adds on loading, and PEFT does not add it.
_BODY_PREFIXES = {"gpt2": "transformer.", "openai-gpt": "transformer.", "bloom": "transformer.", "opt": "model."}
_USE_STATE_DICT = "Merge the factors with fx.export_torch_ckpt, or use the loaded model's state_dict() as the template."
_HUB = re.compile(r"hf://(?:models/)?(?P<repository>[^/@]+(?:/[^/@]+)?)(?:@(?P<revision>[^/]+))?")


class AdaptedLayer(NamedTuple):
    update: WeightUpdate
    shape: tuple[int, ...]
    """That of the layer's weight."""
    is_embedding: bool


def peft_files(
    base: Checkpoint, layers: Mapping[str, AdaptedLayer], trained: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], Config]:
    """The tensors and the config of an adapter with these layers, which also replaces the `trained` tensors."""
    described = opened_of(base).config
    architecture = str(next(iter(described.get("architectures") or ()), ""))
    # A tied head may be adapted though the file lacks its name.
    names = _loaded_names([*base, *(f"{module}.weight" for module in layers)], described, architecture)
    adapted = {
        _changed_name(names, f"{module}.weight").removesuffix(".weight"): each for module, each in layers.items()
    }

    tensors: dict[str, LazyTensor] = {}
    for module, layer in adapted.items():
        tensors |= {f"{PEFT_ROOT}{module}.{name}": tensor for name, tensor in _factors(layer).items()}
    changed = {_changed_name(names, name): tensor for name, tensor in trained.items()}
    loaded = {names[name].name: tensor for name, tensor in base.items()}
    tied = {names[name].name for name in _tied_names(base, described)}
    saved = _modules_to_save(loaded, tied, changed, adapted)
    tensors |= _whole_tensors(loaded, changed, saved, adapted)

    return tensors, {
        "peft_type": "LORA",
        **_task(architecture, described),
        **_address(base),
        **_layer_settings(adapted, loaded),
        "modules_to_save": saved or None,
        "bias": "none",
        "lora_dropout": 0.0,
        "inference_mode": True,
    }


def _whole_tensors(
    base: Mapping[str, LazyTensor], trained: Mapping[str, LazyTensor], saved: Collection[str], adapted: Collection[str]
) -> dict[str, LazyTensor]:
    """The trained tensors under PEFT's names, with the rest of each module that it keeps a copy of."""
    copied = {name: tensor for name, tensor in base.items() if name.rpartition(".")[0] in saved}
    tensors = {}
    for name, tensor in {**copied, **trained}.items():
        module, _, leaf = name.rpartition(".")
        tensors[PEFT_ROOT + (f"{module}.base_layer.{leaf}" if module in adapted else name)] = tensor
    return tensors


def _layer_settings(adapted: Mapping[str, AdaptedLayer], base: Collection[str]) -> Config:
    """The part of the config that says which layers have an update, and of what rank."""
    ranks = {module: len(layer.update.down) for module, layer in adapted.items()}
    usual_rank = Counter(ranks.values()).most_common(1)[0][0]
    other_ranks = {f"^{re.escape(module)}": rank for module, rank in ranks.items() if rank != usual_rank}
    modules = {module for name in base for module in prefixes(name)} | ranks.keys()
    return {
        "target_modules": _targets(ranks.keys(), modules),
        # Any scale is in the factors already, and alpha / r is PEFT's.
        "r": usual_rank,
        "lora_alpha": usual_rank,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_ranks,
        "fan_in_fan_out": any(layer.update.is_in_out and not layer.is_embedding for layer in adapted.values()),
    }


def _loaded_names(stored: Collection[str], config: Config, architecture: str) -> dict[str, LoadedName]:
    """For each name in the base's file, that in the loaded model. PEFT ignores a tensor that has any other."""
    if not are_loaded_names_certain(config):
        raise RuleError(f"It is not known how transformers renames a {printable(architecture)}. {_USE_STATE_DICT}")
    prefix = _BODY_PREFIXES.get(str(config.get("model_type")), "") if re.search("LMHead|For", architecture) else ""
    if any(name.startswith(prefix) for name in stored):
        prefix = ""
    renamed = loaded_names(dict.fromkeys(stored), config)
    names = {}
    for name in stored:
        loaded = renamed.get(name, LoadedName(name))
        names[name] = loaded if name.startswith("lm_head") else loaded._replace(name=prefix + loaded.name)
    return names


def _changed_name(names: Mapping[str, LoadedName], stored: str) -> str:
    """The loaded name of a tensor that the adapter changes, which must be one tensor there too."""
    if names[stored].is_converted or names[stored].expert is not None:
        cause = f"transformers fuses or rearranges {printable(stored)} on loading, so an adapter cannot name it."
        raise RuleError(f"{cause} {_USE_STATE_DICT}")
    return names[stored].name


def _factors(layer: AdaptedLayer) -> dict[str, LazyTensor]:
    down, up, _ = layer.update
    if layer.is_embedding:
        return {"lora_embedding_A": from_array(down), "lora_embedding_B": from_array(up)}
    if window := layer.shape[2:]:
        down, up = down.reshape(-1, *layer.shape[1:]), up.reshape(*up.shape, *(1 for _ in window))
    return {"lora_A.weight": from_array(down), "lora_B.weight": from_array(up)}


def _tied_names(base: Checkpoint, config: Config) -> set[str]:
    counts = Counter(tensor.identity for tensor in base.values())
    tied = {name for name, tensor in base.items() if counts[tensor.identity] > 1} | set(base.ties.values())
    if "lm_head.weight" not in base or config.get("tie_word_embeddings"):
        tied |= {name for name, tensor in base.items() if tensor.shape[:1] == (config.get("vocab_size", -1),)}
    return tied


def _modules_to_save(
    base: Collection[str], tied: Collection[str], trained: Collection[str], adapted: Collection[str]
) -> list[str]:
    """The trained modules that PEFT can keep a copy of. It loads any other tensor into the base model itself."""
    # A copy would part a module from its tie.
    excluded = {"", *adapted, *(name.rpartition(".")[0] for name in tied)}
    modules = {module for name in base for module in prefixes(name)}
    candidates = dict.fromkeys(name.rpartition(".")[0] for name in trained)
    # PEFT takes every module whose name contains one of these.
    return [
        module
        for module in candidates
        if module not in excluded and not any(module in other for other in modules - {module})
    ]


def _targets(adapted: Collection[str], modules: Collection[str]) -> list[str] | str:
    """The shortest of PEFT's spellings that selects just these modules. A listed name matches any that it ends."""
    for names in ({module.rpartition(".")[2] for module in adapted}, set(adapted)):
        endings = tuple(f".{name}" for name in names)
        if not any(f".{module}".endswith(endings) for module in modules if module not in adapted):
            return sorted(names)
    return "|".join(map(re.escape, adapted))


def _task(architecture: str, config: Config) -> Config:
    """What PEFT's auto classes need. A classification task would make PEFT demand a copy of the head."""
    if re.search("ForCausalLM|LMHeadModel", architecture):
        return {"task_type": "CAUSAL_LM"}
    if config.get("is_encoder_decoder") and "ForConditionalGeneration" in architecture and "num_mel_bins" not in config:
        return {"task_type": "SEQ_2_SEQ_LM"}
    mapping = {"base_model_class": architecture, "parent_library": "transformers"}
    return {"task_type": None, "auto_mapping": mapping if architecture else None}


def _address(base: Checkpoint) -> Config:
    """Where `from_pretrained` finds the base, if it can."""
    folder = model_folder(base)
    if hub := _HUB.fullmatch(base.source.rstrip("/")):
        return {"base_model_name_or_path": hub["repository"], "revision": hub["revision"] and unquote(hub["revision"])}
    is_local = isinstance(folder, LocalFolder)
    return {"base_model_name_or_path": str(Path(folder.name).resolve()) if folder and is_local else None}
