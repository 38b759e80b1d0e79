"""Replacing the stored tensors of quantized weights with dense ones."""

from fluximport.checkpoint.names import NamedTensor, by_name
from fluximport.checkpoint.quantized.config import QuantizationConfig
from fluximport.checkpoint.quantized.weight import QuantizedWeight
from fluximport.checkpoint.replacing import beside, replaced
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
        dense = beside(codes, stored.name, weight.dense(dtype, stored.name))
        changes |= dict.fromkeys(stored.names.values())
        changes[codes.name], weights[dense.original] = dense, weight
    return replaced(entries, changes), weights
