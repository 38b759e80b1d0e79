"""The names and the config under which PEFT loads a LoRA adapter."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fluximport.checkpoint import Checkpoint, opened_of
from fluximport.checkpoint.adapters.peft import PEFT_ROOT
from fluximport.exporting.config import Config
from fluximport.exporting.lora import Update
from fluximport.exporting.model_folder import model_folder
from fluximport.patterns import prefixes
from fluximport.storage.local import LocalFolder
from fluximport.tensors import LazyTensor, from_array

# Published files of these models lack the prefix that transformers adds on loading, and PEFT does not add it.
_BODY_PREFIXES = {"gpt2": "transformer.", "openai-gpt": "transformer.", "bloom": "transformer.", "opt": "model."}
_HUB = re.compile(r"hf://(?:models/)?(?P<repository>[^/@]+(?:/[^/@]+)?)(?:@(?P<revision>[^/]+))?")


class AdaptedLayer(NamedTuple):
    update: Update
    shape: tuple[int, ...]
    """That of the layer's weight."""
    is_embedding: bool


def peft_files(
    base: Checkpoint, layers: Mapping[str, AdaptedLayer], trained: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], Config]:
    """The tensors and the config of an adapter with these layers, which also replaces the `trained` tensors."""
    described = opened_of(base).config
    architecture = str(next(iter(described.get("architectures") or ()), ""))
    prefix = _BODY_PREFIXES.get(str(described.get("model_type")), "") if re.search("LMHead|For", architecture) else ""
    if any(name.startswith(prefix) for name in base):
        prefix = ""

    def loaded(name: str) -> str:
        return name if name.startswith("lm_head") else prefix + name

    tensors: dict[str, LazyTensor] = {}
    for module, layer in layers.items():
        tensors |= {f"{PEFT_ROOT}{loaded(module)}.{name}": tensor for name, tensor in _factors(layer).items()}
    saved = _modules_to_save(base, trained, layers)
    whole = {name: base[name] for name in base if name.rpartition(".")[0] in saved} | dict(trained)
    for name, tensor in whole.items():
        module, _, leaf = name.rpartition(".")
        tensors[PEFT_ROOT + loaded(f"{module}.base_layer.{leaf}" if module in layers else name)] = tensor

    ranks = {loaded(module): len(layer.update.down) for module, layer in layers.items()}
    rank = Counter(ranks.values()).most_common(1)[0][0]
    others = {f"^{re.escape(module)}": size for module, size in ranks.items() if size != rank}
    modules = {module for name in base for module in prefixes(loaded(name))} | ranks.keys()
    return tensors, {
        "peft_type": "LORA",
        **_task(architecture, described),
        **_address(base),
        "target_modules": _targets(ranks.keys(), modules),
        # Flax's layers have no scale, and alpha / r is PEFT's.
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
        "fan_in_fan_out": any(layer.update.is_in_out and not layer.is_embedding for layer in layers.values()),
        "modules_to_save": [loaded(module) for module in saved] or None,
        "bias": "none",
        "lora_dropout": 0.0,
        "inference_mode": True,
    }


def _factors(layer: AdaptedLayer) -> dict[str, LazyTensor]:
    down, up, _ = layer.update
    if layer.is_embedding:
        return {"lora_embedding_A": from_array(down), "lora_embedding_B": from_array(up)}
    if window := layer.shape[2:]:
        down, up = down.reshape(-1, *layer.shape[1:]), up.reshape(*up.shape, *(1 for _ in window))
    return {"lora_A.weight": from_array(down), "lora_B.weight": from_array(up)}


def _modules_to_save(base: Checkpoint, trained: Collection[str], adapted: Collection[str]) -> list[str]:
    """The trained modules that PEFT can keep a copy of. It loads any other tensor into the base model itself."""
    config = opened_of(base).config
    counts = Counter(tensor.identity for tensor in base.values())
    tied = {name for name, tensor in base.items() if counts[tensor.identity] > 1} | set(base.ties.values())
    if "lm_head.weight" not in base or config.get("tie_word_embeddings"):
        tied |= {name for name, tensor in base.items() if tensor.shape[:1] == (config.get("vocab_size", -1),)}
    # A copy would part a module from its tie.
    excluded = {"", *adapted, *(name.rpartition(".")[0] for name in tied)}
    modules = {module for name in base for module in prefixes(name)}
    candidates = dict.fromkeys(name.rpartition(".")[0] for name in trained)
    # PEFT takes every module whose name contains one of these.
    return [m for m in candidates if m not in excluded and not any(m in other for other in modules - {m})]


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
