"""PEFT's LoRA adapters: `adapter_config.json`, and tensors under the base's names."""

import math
import re
from collections.abc import Mapping
from typing import Any

from fluximport.checkpoint.adapters.adapter import Adapter, Replacement, Update, rank_of
from fluximport.checkpoint.expressions import Expressions
from fluximport.checkpoint.settings import Settings
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor, is_floating

ADAPTER_CONFIG = "adapter_config.json"
PEFT_ROOT = "base_model.model."
_FACTOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?", re.DOTALL)
_HANDLED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("modules_to_save", "init_lora_weights", "bias", "task_type"),
}
# These say where the factors were put or how they were trained, which the saved tensors show.
_HARMLESS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "eva_config"),
    *("base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "merge_weights", "ensure_weight_tying", "lorap_lr_ratio", "lorap_emb_lr"),
}
# The other ways to start change the base's weights too, so their factors do not fit the published base.
_INITIALIZATIONS = [True, False, "gaussian", "eva", "orthogonal"]


def read_peft(tensors: Mapping[str, LazyTensor], config: Mapping[str, Any]) -> Adapter:
    settings = Settings(config, f"{ADAPTER_CONFIG}: ")
    _check_options(settings)
    is_language_model = settings.get("task_type") in ("CAUSAL_LM", "SEQ_2_SEQ_LM")
    adapter = Adapter(extra_prefixes=_outer_prefixes, is_language_model=is_language_model)
    modules: dict[str, dict[str, LazyTensor]] = {}
    copies: dict[str, Replacement] = {}
    saved = tuple(settings.names("modules_to_save"))
    for label, tensor in tensors.items():
        name = label.removeprefix(PEFT_ROOT)
        if factor := _FACTOR.fullmatch(name):
            if modules.setdefault(factor[1], {}).setdefault(factor[2], tensor) is not tensor:
                raise Refusal(f"{label} is in the adapter under two names")
        elif any(segment.startswith("lora_") for segment in name.split(".")):
            raise Refusal(f"{label} belongs to a kind of LoRA that is not supported")
        elif ".modules_to_save." in name:
            # These repeat a saved module, but are all that there is of an output layer that was tied to one.
            copies[name.replace(".modules_to_save.", ".")] = Replacement(label, tensor, is_saved_module=True)
        elif ".original_module." not in name:
            name = name.replace(".base_layer.", ".")
            is_saved = any(prefix[:-1].endswith(saved) for prefix in _holders(name))
            if adapter.replacements.setdefault(name, Replacement(label, tensor, is_saved)).label != label:
                raise Refusal(f"{label} is in the adapter under two names")
    adapter.replacements |= copies
    ranks = _ByModule(settings, "rank_pattern", "r")
    alphas = _ByModule(settings, "alpha_pattern", "lora_alpha")
    for module, factors in modules.items():
        adapter.updates[f"{module}.weight"] = _update(module, factors, settings, ranks, alphas)
    return adapter


def _check_options(settings: Settings) -> None:
    settings.choice("peft_type", ["lora"])
    settings.choice("bias", ["none", "all", "lora_only"], "none")
    if settings.get("init_lora_weights", True) not in _INITIALIZATIONS:
        raise settings.refusal(
            "init_lora_weights",
            "which is not supported, as such a start may change the base's weights. Convert the adapter to plain "
            "LoRA with PEFT; or, if this base has those changes, set it to true.",
        )
    # An option that is off is harmless, even one from a later release.
    for key, value in settings.values.items():
        if value and key not in _HANDLED and key not in _HARMLESS:
            raise settings.refusal(key, "and that option is not supported. If it leaves the weights alone, remove it.")


class _ByModule:
    """A setting, such as the rank, that patterns of module names may override."""

    def __init__(self, settings: Settings, patterns: str, default: str) -> None:
        self._default = settings, default
        self._section = settings.section(patterns)
        self._keys = list(self._section.values)
        self._expressions = Expressions(settings.where + patterns, [rf"(.*\.)?({key})$" for key in self._keys])

    def find(self, module: str) -> tuple[Settings, str]:
        """Where a module's value is: under the first pattern that matches the end of its name, or the default."""
        index = self._expressions.first_match(module)
        return self._default if index is None else (self._section, self._keys[index])


def _update(
    module: str, factors: dict[str, LazyTensor], settings: Settings, ranks: _ByModule, alphas: _ByModule
) -> Update:
    is_embedding = any(role.startswith("lora_embedding") for role in factors)
    roles = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
    roles += ["lora_magnitude_vector"] * settings.flag("use_dora")
    for role in sorted(factors.keys() ^ set(roles)):
        fault = "is missing" if role in roles else f"is there, but {ADAPTER_CONFIG} does not call for it (see use_dora)"
        raise Refusal(f"{module}.{role} {fault}")
    down, up, magnitude = factors[roles[0]], factors[roles[1]], factors.get("lora_magnitude_vector")
    rank = rank_of(module, down, up)
    section, key = ranks.find(module)
    if section.size(key) != rank:
        raise section.refusal(key, f"but the factors of {module} have rank {rank}")
    if magnitude is not None and (magnitude.size != up.shape[0] or not is_floating(magnitude.dtype)):
        raise Refusal(f"{module}.lora_magnitude_vector is not {up.shape[0]} floats")
    section, key = alphas.find(module)
    scale = section.number(key) / (math.sqrt(rank) if settings.flag("use_rslora") else rank)
    is_transposed = is_embedding or (settings.flag("fan_in_fan_out") and down.ndim == 2)
    return Update(module, down, up, scale, is_transposed, is_embedding, magnitude)


def _holders(name: str) -> list[str]:
    """The modules that hold `name`, from the outermost, each with its dot."""
    return [name[: at + 1] for at, char in enumerate(name) if char == "."]


def _outer_prefixes(name: str) -> list[str]:
    """The prefixes that may stand for a whole model: they leave a layer's name, and all numbered blocks."""
    return [prefix for prefix in _holders(name.rpartition(".")[0]) if not re.search(r"(^|\.)\d+\.", prefix)]
