"""`gptq` and `awq`: packed integers, stored `[in, out]`, with a zero and a scale for each group of inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.checkpoint.quantized.packed import Packed, count_tiles
from fluximport.checkpoint.quantized.stored import SCALES, StoredWeight
from fluximport.checkpoint.quantized.tiled import TiledMatrix
from fluximport.checkpoint.quantized.weight import QuantizedWeight
from fluximport.checkpoint.settings import JsonObject
from fluximport.tensors import LazyTensor, elementwise

# Where in a word each of its eight columns lies.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


class _Grouped:
    def __init__(self, method: str, settings: JsonObject, bits: int) -> None:
        self._bits, self._per_word = bits, 32 // bits
        self._group = None if settings.get("group_size") == -1 else settings.size("group_size")
        self.description = f"{method}, {bits} bits, " + (f"groups of {self._group}" if self._group else "by channel")

    def _scales_and_zeros(
        self, stored: StoredWeight, outputs: int, inputs: int, order: tuple[int, ...] | None = None
    ) -> tuple[tuple[int, int], LazyTensor, LazyTensor]:
        group = self._group or inputs
        groups = count_tiles(inputs, group)
        scales = stored.tensor("scales", SCALES, (groups, outputs))
        zeros = stored.tensor("qzeros", ["int32"], (groups, count_tiles(outputs, self._per_word)))
        return (group, 1), scales, Packed(self._zero_words(zeros), self._bits, scales.shape, order=order).unpacked()

    def _zero_words(self, stored: LazyTensor) -> LazyTensor:
        """The words whose fields are the zero points themselves."""
        return stored


class Gptq(_Grouped):
    def __init__(self, settings: JsonObject) -> None:
        for key in ("checkpoint_format", "format"):
            settings.choice(key, ["gptq"], "gptq")
        settings.choice("is_marlin_format", [False], False)
        settings.choice("pack_dtype", ["int32"], "int32")
        super().__init__("gptq", settings, settings.choice("bits", [2, 4, 8]))
        self._is_reordered = settings.flag("desc_act") and self._group is not None
        self._is_symmetric = settings.flag("sym", True)
        self._has_borrowed = "gptqmodel" in str(settings.section("meta").get("quantizer")).lower()

    def _zero_words(self, stored: LazyTensor) -> LazyTensor:
        return elementwise(self._add_one, [stored], stored.dtype)

    def _add_one(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Each zero point is stored less one, and the two libraries differ on one that is 0.

        Take the 4-bit zeros 0x50. AutoGPTQ wraps within the field, to 0x4F. GPTQModel subtracts from the whole word, so
        the 0 borrows from its neighbour, to 0x3F.
        """
        words = stored.view(np.uint32)
        ones = np.uint32(0xFFFFFFFF // ((1 << self._bits) - 1))
        zeros: NDArray[Any]
        if self._has_borrowed:
            zeros = words + ones
        else:
            # With each field's top bit set aside, no carry can leave the field.
            top_bits = ones << (self._bits - 1)
            zeros = ((words & ~top_bits) + ones) ^ (words & top_bits)
        return zeros.view(stored.dtype)

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        stored.allow("qweight", "qzeros", "scales", "g_idx")
        words = stored.matrix("qweight", ["int32"])
        inputs, outputs = words.shape[0] * self._per_word, words.shape[1]
        tile, scales, zeros = self._scales_and_zeros(stored, outputs, inputs)
        has_groups = self._is_reordered or "g_idx" in stored
        groups = stored.tensor("g_idx", ["int32", "int64"], (inputs,)) if has_groups else None
        codes = Packed(words, self._bits, (inputs, outputs), axis=-2)
        matrix = TiledMatrix(codes, tile, scales, zeros, groups=groups, is_reordered=self._is_reordered)
        is_symmetric = self._is_symmetric and not self._is_reordered
        return QuantizedWeight(self.description, [matrix], is_transposed=True, is_symmetric=is_symmetric)


class Awq(_Grouped):
    def __init__(self, settings: JsonObject) -> None:
        for key in ("version", "format"):
            settings.choice(key, ["gemm"], "gemm")
        settings.choice("zero_point", [True], True)
        if settings.get("backend") == "llm-awq":
            raise settings.refusal("backend", "whose packing is not supported")
        super().__init__("awq", settings, settings.choice("bits", [4]))

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        stored.allow("qweight", "qzeros", "scales")
        words = stored.matrix("qweight", ["int32"])
        inputs, outputs = words.shape[0], words.shape[1] * self._per_word
        tile, scales, zeros = self._scales_and_zeros(stored, outputs, inputs, _AWQ_ORDER)
        codes = Packed(words, self._bits, (inputs, outputs), order=_AWQ_ORDER)
        return QuantizedWeight(self.description, [TiledMatrix(codes, tile, scales, zeros)], is_transposed=True)
