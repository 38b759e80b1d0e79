"""Replacing the stored tensors of quantized weights with dense ones."""

from fluximport.checkpoint.names import NamedTensor, by_name, replaced
from fluximport.checkpoint.quantized.config import QuantizationConfig
from fluximport.checkpoint.quantized.weight import QuantizedWeight
from fluximport.formats.dtypes import named


def dequantized(
    entries: list[NamedTensor], config: QuantizationConfig, dequantize: bool | str
) -> tuple[list[NamedTensor], dict[str, QuantizedWeight]]:
    """The entries with dense weights, and what each of those was, by its original name."""
    named_entries = by_name(entries)
    tensors = {name: entry.tensor for name, entry in named_entries.items()}
    dtype = named(dequantize) if isinstance(dequantize, str) else config.model_dtype(tensors)
    changes: dict[str, NamedTensor | None] = dict.fromkeys(filter(config.is_left_over, tensors))
    weights = {}
    for stored, weight in config.weights(tensors):
        codes = named_entries[stored.weight_names[0]]
        dense = NamedTensor(stored.name, _original_name(stored.name, codes), weight.dense(dtype, stored.name))
        changes |= dict.fromkeys(stored.names.values())
        # The dense weight takes the place of its codes in the order of the tensors.
        changes[codes.name] = dense
        weights[dense.original] = weight
    return replaced(entries, changes), weights


def _original_name(name: str, codes: NamedTensor) -> str:
    """The name that a dense weight would have in the file: with the prefix and wrapper segments of its codes."""
    module = name[: name.rfind(".") + 1]
    leaf_of_codes = codes.name.removeprefix(module)
    if not codes.original.endswith(leaf_of_codes):
        return name
    return codes.original.removesuffix(leaf_of_codes) + name.removeprefix(module)
