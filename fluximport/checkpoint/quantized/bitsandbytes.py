"""`bitsandbytes`: NF4 and FP4 in blocks of the flattened weight, and int8 with a scale for each row."""

import numpy as np

from fluximport.checkpoint.quantized.packed import Packed, count_tiles
from fluximport.checkpoint.quantized.stored import SCALES, StoredWeight
from fluximport.checkpoint.quantized.tiled import TiledMatrix
from fluximport.checkpoint.quantized.weight import QuantizedWeight, byte_weight
from fluximport.checkpoint.settings import JsonObject
from fluximport.formats.reading import Refusal, parse_json
from fluximport.tensors import LazyTensor, elementwise

_HIGH_BITS_FIRST = (1, 0)
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
# Training with FSDP keeps the same bytes in a floating type.
_STORAGES = ("uint8", "int8", "bfloat16", "float16", "float32")
_LONGEST_STATE = 1 << 16


class Bitsandbytes:
    def __init__(self, settings: JsonObject) -> None:
        is_8_bit = settings.flag("load_in_8bit", settings.flag("_load_in_8bit"))
        if is_8_bit == settings.flag("load_in_4bit", settings.flag("_load_in_4bit")):
            raise Refusal(f"exactly one of {settings.where}load_in_4bit and load_in_8bit must be true")
        self._kind = "int8" if is_8_bit else settings.choice("bnb_4bit_quant_type", ["nf4", "fp4"], "fp4")
        self.description = f"bitsandbytes, {self._kind}"

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        return self._eight_bits(stored) if self._kind == "int8" else self._four_bits(stored)

    def _eight_bits(self, stored: StoredWeight) -> QuantizedWeight:
        stored.allow("weight", "SCB", "weight_format")
        codes = stored.matrix("weight", ["int8"])
        largest = stored.tensor("SCB", SCALES, codes.shape[:1])
        if "weight_format" in stored and stored.read_now(stored.tensor("weight_format", ["uint8"], (), (1,))).any():
            raise Refusal(f"{stored.names['weight_format']} names a layout for one kind of GPU, which is unsupported")
        scales = elementwise(lambda values: values.astype(np.float32) / 127, [largest], np.float32)
        return byte_weight(self.description, codes, (1, codes.shape[1]), scales)

    def _four_bits(self, stored: StoredWeight) -> QuantizedWeight:
        state_role = f"weight.quant_state.bitsandbytes__{self._kind}"
        roles = ("weight", "weight.absmax", "weight.quant_map", state_role)
        stored.allow(*roles, *_NESTED)
        state = _state(stored, state_role)
        state.choice("quant_type", [self._kind])
        if state.get("nested_offset") is None:
            stored.allow(*roles)
        (rows, columns), block = state.pair("shape"), state.size("blocksize")
        per_word = 2 * stored.tensor("weight", _STORAGES).dtype.itemsize
        words = stored.tensor("weight", _STORAGES, (count_tiles(rows * columns, per_word), 1))
        # Blocks run on from one row to the next, so unless they divide a row the weight is read as one long row.
        height, width = (1, rows * columns) if columns % block or columns % per_word else (rows, columns)
        codes = Packed(words.reshape((height, words.size // height)), 4, (height, width), order=_HIGH_BITS_FIRST)
        scales = _absmax(stored, state, count_tiles(rows * columns, block)).reshape((height, count_tiles(width, block)))
        levels = stored.tensor("weight.quant_map", SCALES, (16,)).whole()
        matrix = TiledMatrix(codes, (1, block), scales, levels=levels)
        return QuantizedWeight(self.description, [matrix], shape=(rows, columns))


def _row(tensor: LazyTensor) -> LazyTensor:
    return tensor.reshape((1, tensor.size))


def _state(stored: StoredWeight, role: str) -> JsonObject:
    text, name = stored.tensor(role, ["uint8"]), stored.names[role]
    if text.size > _LONGEST_STATE or not isinstance(state := parse_json(stored.read_now(text).tobytes(), name), dict):
        raise stored.contradiction(role, "a short JSON object")
    return JsonObject(state, f"in {name}, ")


def _absmax(stored: StoredWeight, state: JsonObject, count: int) -> LazyTensor:
    """The scale of each block. Double quantization stores these as codes too."""
    if state.get("nested_offset") is None:
        return _row(stored.tensor("weight.absmax", SCALES, (count,)))
    block, offset = state.size("nested_blocksize"), state.number("nested_offset")
    codes = stored.tensor("weight.absmax", ["uint8"], (count,))
    scales = stored.tensor("weight.nested_absmax", SCALES, (count_tiles(count, block),))
    levels = stored.tensor("weight.nested_quant_map", SCALES, (256,))
    matrix = TiledMatrix(Packed(_row(codes), 8, (1, count)), (1, block), _row(scales), levels=levels.whole())
    centred = matrix.dense(np.dtype(np.float32), stored.name)
    return elementwise(lambda values: values + np.float32(offset), [centred], np.float32, name=stored.name)
