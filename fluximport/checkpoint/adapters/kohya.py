"""kohya's LoRA files for diffusion models: no config, and the base's names with `_` for each dot."""

import math
import re
from collections.abc import Mapping

from fluximport.checkpoint.adapters.adapter import Adapter, AdapterUpdate, rank_of
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor

_NAME = re.compile(r"(lora_(?:unet|transformer|te\d?)_([^.]+))\.(lora_down\.weight|lora_up\.weight|alpha)")
# Recent releases of transformers save a CLIP text encoder without this.
_TEXT_MODEL = "text_model_"


def is_kohya(tensors: Mapping[str, LazyTensor]) -> bool:
    return any(map(_NAME.fullmatch, tensors))


def read_kohya(tensors: Mapping[str, LazyTensor]) -> Adapter:
    modules: dict[tuple[str, str], dict[str, LazyTensor]] = {}
    for name, tensor in tensors.items():
        if (found := _NAME.fullmatch(name)) is None:
            raise Refusal(f"{name} is not supported: a kohya LoRA has only lora_down, lora_up and alpha")
        modules.setdefault((found[1], found[2]), {})[found[3]] = tensor
    adapter = Adapter(is_kohya=True, extra_prefixes=lambda key: [_TEXT_MODEL])
    for (label, module), factors in modules.items():
        update = _update(label, factors)
        if (other := adapter.updates.setdefault(f"{module}_weight", update)) is not update:
            raise Refusal(f"{other.label} and {label} are for different models. {one_model_advice(label)}")
    return adapter


def one_model_advice(label: str) -> str:
    return (
        "A kohya file may hold adapters for several models: pass as adapter= a dict of those of its tensors that "
        f"are for this one, by the start of their names, such as {'_'.join(label.split('_')[:2])}_."
    )


def _update(label: str, factors: dict[str, LazyTensor]) -> AdapterUpdate:
    for role in ("lora_down.weight", "lora_up.weight"):
        if role not in factors:
            raise Refusal(f"{label}.{role} is missing")
    down, up = factors["lora_down.weight"], factors["lora_up.weight"]
    rank = rank_of(label, down, up)
    if (stored := factors.get("alpha")) is None:
        return AdapterUpdate(label, down, up, 1.0)
    if stored.size != 1 or stored.dtype.kind == "c" or not math.isfinite(alpha := float(stored.read().item())):
        raise Refusal(f"{label}.alpha is not one finite number")
    return AdapterUpdate(label, down, up, alpha / rank)
