"""From `config.json` and the stored tensors to quantized weights."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fluximport.checkpoint.precision import DENSE_DTYPES
from fluximport.checkpoint.quantized.bitsandbytes import Bitsandbytes
from fluximport.checkpoint.quantized.compressed_tensors import CompressedTensors
from fluximport.checkpoint.quantized.fp8 import Fp8
from fluximport.checkpoint.quantized.gptq import Awq, Gptq
from fluximport.checkpoint.quantized.mxfp4 import Mxfp4
from fluximport.checkpoint.quantized.stored import FLOAT8, StoredWeight, stored_weights
from fluximport.checkpoint.quantized.weight import QuantizedWeight, Scheme
from fluximport.checkpoint.settings import JsonObject
from fluximport.formats.dtypes import name_of, named
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
DTYPE_KEYS = ("dtype", "torch_dtype")
_SCHEMES: dict[str, Callable[[JsonObject], Scheme]] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "gptq": Gptq,
    "awq": Awq,
    "bitsandbytes": Bitsandbytes,
}
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules")
# ComfyUI marks its quantized files and layers with tensors of these names.
_MARKERS = ("scaled_fp8", "comfy_quant")
_CACHE_SCALES = (".k_scale", ".v_scale", ".k_zero_point", ".v_zero_point")


class QuantizationConfig:
    """The part of a model's `config.json` that says how its weights are stored."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        top = JsonObject(config, "config.json: ")
        self._levels = [top, top.section("text_config")] if isinstance(top.get("text_config"), dict) else [top]
        sections = (level.section(key) for key in QUANTIZATION_KEYS for level in self._levels)
        self.settings = next((section for section in sections if section.values), None)

    def describe(self) -> str | None:
        """The scheme in a few words, even where it is not supported. None if there is none."""
        if self.settings is None:
            return None
        try:
            return _scheme(self.settings).description
        except Refusal:
            return str(self.settings.get("quant_method", "an unnamed scheme"))

    def model_dtype(self, tensors: Mapping[str, LazyTensor]) -> np.dtype[Any]:
        """The dtype that the config names, or else that of most of the floating values in the file."""
        for level in self._levels:
            for key in DTYPE_KEYS:
                if (name := str(level.get(key)).removeprefix("torch.")) in DENSE_DTYPES:
                    return named(name)
        sizes = Counter({"float32": 0})
        for tensor in tensors.values():
            if (name := name_of(tensor.dtype)) in DENSE_DTYPES:
                sizes[name] += tensor.size
        return named(sizes.most_common(1)[0][0])

    def weights(self, tensors: Mapping[str, LazyTensor]) -> list[tuple[StoredWeight, QuantizedWeight]]:
        """Every quantized weight among `tensors`, checked against the config."""
        found = [stored for stored in stored_weights(tensors) if stored.name.rpartition(".")[2] not in _MARKERS]
        if self.settings is None:
            return _without_config(found, tensors)
        scheme = _scheme(self.settings)
        excluded = {name: key for key in _EXCLUSIONS for name in self.settings.names(key)}
        weights = []
        for stored in found:
            try:
                if stored.module in excluded:
                    raise Refusal(f"the config lists {stored.module} under {excluded[stored.module]}")
                weights.append((stored, scheme.weight(stored)))
            except Refusal as refusal:
                raise Refusal(f"cannot read {stored.name} as {scheme.description}: {refusal}") from None
        return weights

    def is_left_over(self, name: str) -> bool:
        """Whether a tensor has no use beside dense weights: a marker, or a scale for a cache of keys and values."""
        has_cache = self.settings is not None and bool(self.settings.get("kv_cache_scheme"))
        return (has_cache and name.endswith(_CACHE_SCALES)) or name.rpartition(".")[2] in _MARKERS


def _without_config(
    found: list[StoredWeight], tensors: Mapping[str, LazyTensor]
) -> list[tuple[StoredWeight, QuantizedWeight]]:
    """Read FP8 weights that have no config, as diffusion models come.

    Codes with one scale, or with one for each row, can mean only one thing.
    """
    scheme = Fp8(JsonObject({"weight_block_size": None}, ""))
    weights = []
    for stored in found:
        if stored.codes is None:
            continue
        codes = tensors[stored.codes]
        # Such a file may hold its biases and norms as plain 8-bit floats.
        if codes.ndim != 2 and name_of(codes.dtype) in FLOAT8 and len(stored.names) == 1:
            continue
        try:
            weights.append((stored, scheme.weight(stored)))
        except Refusal:
            raise Refusal(
                f"{stored.codes} holds quantized codes, but no quantization_config says how to read them. "
                "Open the folder that has the model's config.json."
            ) from None
    return weights


def _scheme(settings: JsonObject) -> Scheme:
    # The first files of bitsandbytes name no method.
    if settings.get("quant_method") is None and {"load_in_4bit", "load_in_8bit"} & settings.values.keys():
        return Bitsandbytes(settings)
    return _SCHEMES[settings.choice("quant_method", _SCHEMES)](settings)
