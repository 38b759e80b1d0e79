"""PEFT's LoRA adapters: `adapter_config.json`, and tensors under the base's names."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from fluximport.checkpoint.adapters.adapter import (
    Adapter,
    AdapterUpdate,
    ExpertFactors,
    FusedExperts,
    Replacement,
    rank_of,
)
from fluximport.checkpoint.expressions import Expressions
from fluximport.checkpoint.settings import JsonObject
from fluximport.formats.reading import Refusal, parse_json
from fluximport.tensors import LazyTensor, is_floating
from fluximport.text import listing

HEADER_KEY = "lora_adapter_metadata"
ADAPTER_CONFIG = "adapter_config.json"
PEFT_ROOT = "base_model.model."
_FACTOR = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector)(?:\.weight)?", re.DOTALL)
_HANDLED = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out"),
    *("modules_to_save", "init_lora_weights", "bias", "task_type", "target_parameters"),
}
# These say where the factors were put or how they were trained, which the saved tensors show.
_HARMLESS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "eva_config"),
    *("base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "merge_weights", "ensure_weight_tying", "lorap_lr_ratio", "lorap_emb_lr"),
}
# The other ways to start change the base's weights too, so their factors do not fit the published base.
_INITIALIZATIONS = [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"]


def read_one_file(tensors: Mapping[str, LazyTensor], header: str) -> Adapter:
    """An adapter as diffusers saves it, with the config in its header. `tensors` have the names of the file.

    A pipeline's file has the name of a component, such as `transformer.`, before each tensor's name and each key.
    """
    values = parse_json(header.encode(errors="replace"), f"its {HEADER_KEY}")
    if not isinstance(values, dict):
        raise Refusal(f"its {HEADER_KEY} is not a JSON object")
    prefixes = [key.removesuffix("lora_alpha") for key in values if key.rpartition(".")[2] == "lora_alpha"]
    used = [prefix for prefix in prefixes if any(name.startswith(prefix) for name in tensors)] or [""]
    prefix = used[0]
    if len(used) > 1 or not all(name.startswith(prefix) for name in tensors):
        raise Refusal(
            f"it holds adapters for several models: {listing(sorted({name.split('.')[0] for name in tensors}))}. "
            f"Pass one of them, as in adapter=fx.open_checkpoint(path, select={prefix.removesuffix('.')!r})."
        )
    config = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return read_peft(own, {"peft_type": "LORA"} | config, f"{HEADER_KEY}: {prefix}")


def read_peft(tensors: Mapping[str, LazyTensor], config: Mapping[str, Any], where: str) -> Adapter:
    """Read an adapter from its tensors and its config. `where` names the config in a refusal."""
    settings = JsonObject(config, where)
    _check_options(settings)
    is_language_model = settings.get("task_type") in ("CAUSAL_LM", "SEQ_2_SEQ_LM")
    saved = tuple(settings.names("modules_to_save"))
    adapter = Adapter(extra_prefixes=_outer_prefixes, saved_modules=saved, is_language_model=is_language_model)
    modules: dict[str, dict[str, LazyTensor]] = {}
    copies: dict[str, Replacement] = {}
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
    _add_factors(adapter, modules, settings)
    return adapter


def _add_factors(adapter: Adapter, modules: dict[str, dict[str, LazyTensor]], settings: JsonObject) -> None:
    """Sort the factors into those of layers, and those of bare tensors under `target_parameters`."""
    scales = _LoraScales(settings)
    parameters = tuple(f".{name}" for name in settings.names("target_parameters"))

    def is_target(name: str) -> bool:
        return f".{name}".endswith(parameters)

    is_layer = _layer_test(settings) if parameters else lambda module: True
    experts: dict[str, list[ExpertFactors]] = {}
    for module, factors in modules.items():
        weight = f"{module}.weight"
        if is_target(weight) or is_layer(module):
            adapter.updates[weight] = _update(
                module, factors, settings, scales, weight if is_target(weight) else module
            )
            continue
        down, up, _ = _checked_factors(module, factors, ["lora_A.weight", "lora_B.weight"])
        # For a module's second tensor, PEFT wraps the first one's wrapper, which is then its base_layer.
        owner = re.sub(r"(\.base_layer){1,8}$", "", module)
        experts.setdefault(owner, []).append(ExpertFactors(module, down, up))
    if experts:
        adapter.experts = FusedExperts(experts, is_target, scales.of)


def _layer_test(settings: JsonObject) -> Callable[[str], bool]:
    """A test of whether `target_modules`, which is a list of names or a regular expression, covers a module."""
    if isinstance(text := settings.get("target_modules"), str):
        expression = Expressions(f"{settings.where}target_modules", [rf"(?:{text})\Z"])
        return lambda module: expression.first_match(module) is not None
    endings = tuple(f".{name}" for name in settings.names("target_modules"))
    return lambda module: f".{module}".endswith(endings)


def _check_options(settings: JsonObject) -> None:
    settings.choice("peft_type", ["lora"])
    settings.choice("bias", ["none", "all", "lora_only"], "none")
    start = settings.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _INITIALIZATIONS:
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

    def __init__(self, settings: JsonObject, patterns: str, default: str) -> None:
        self._default = settings, default
        self._section = settings.section(patterns)
        self._keys = list(self._section.values)
        self._expressions = Expressions(settings.where + patterns, [rf"(.*\.)?({key})$" for key in self._keys])

    def find(self, module: str) -> tuple[JsonObject, str]:
        """Where a module's value is: under the first pattern that matches the end of its name, or the default."""
        index = self._expressions.first_match(module)
        return self._default if index is None else (self._section, self._keys[index])


class _LoraScales:
    def __init__(self, settings: JsonObject) -> None:
        self._ranks = _ByModule(settings, "rank_pattern", "r")
        self._alphas = _ByModule(settings, "alpha_pattern", "lora_alpha")
        self._is_rank_stabilized = settings.flag("use_rslora")

    def of(self, name: str, rank: int) -> float:
        """The scale for a module or a tensor, once its factors are known to have the rank that the config says."""
        section, key = self._ranks.find(name)
        if section.size(key) != rank:
            raise section.refusal(key, f"but the factors of {name} have rank {rank}")
        section, key = self._alphas.find(name)
        return section.number(key) / (math.sqrt(rank) if self._is_rank_stabilized else rank)


def _update(
    module: str, factors: dict[str, LazyTensor], settings: JsonObject, scales: _LoraScales, target: str
) -> AdapterUpdate:
    """The update of one layer. `target` is the name that the config's patterns are matched against."""
    is_embedding = any(role.startswith("lora_embedding") for role in factors)
    roles = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A.weight", "lora_B.weight"]
    if settings.flag("use_dora"):
        roles.append("lora_magnitude_vector")
    down, up, magnitude = _checked_factors(module, factors, roles)
    is_transposed = is_embedding or (settings.flag("fan_in_fan_out") and down.ndim == 2)
    return AdapterUpdate(module, down, up, scales.of(target, down.shape[0]), is_transposed, is_embedding, magnitude)


def _checked_factors(
    module: str, factors: dict[str, LazyTensor], roles: list[str]
) -> tuple[LazyTensor, LazyTensor, LazyTensor | None]:
    """The two factors, and DoRA's magnitudes if `roles` has them."""
    if factors.keys() != set(roles):
        role = min(factors.keys() ^ set(roles))
        fault = "is missing" if role in roles else f"is there, but {ADAPTER_CONFIG} does not call for it (see use_dora)"
        raise Refusal(f"{module}.{role} {fault}")
    down, up, magnitude = factors[roles[0]], factors[roles[1]], factors.get("lora_magnitude_vector")
    rank_of(module, down, up)
    if magnitude is not None and (magnitude.size != up.shape[0] or not is_floating(magnitude.dtype)):
        raise Refusal(f"{module}.lora_magnitude_vector is not {up.shape[0]} floats")
    return down, up, magnitude


def _holders(name: str) -> list[str]:
    """The modules that hold `name`, from the outermost, each with its dot."""
    return [name[: at + 1] for at, char in enumerate(name) if char == "."]


def _outer_prefixes(name: str) -> list[str]:
    """The prefixes that may stand for a whole model: they leave a layer's name, and all numbered blocks."""
    return [prefix for prefix in _holders(name.rpartition(".")[0]) if not re.search(r"(^|\.)\d+\.", prefix)]
