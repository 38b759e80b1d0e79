"""`fp8`: 8-bit floats with a scale for the tensor, each channel or each block."""

from fluximport.checkpoint.quantized.stored import FLOAT8, SCALES, StoredWeight
from fluximport.checkpoint.quantized.weight import QuantizedWeight, byte_weight, powers_of_two, scale_shapes
from fluximport.checkpoint.settings import JsonObject
from fluximport.formats.dtypes import BYTE

_DEFAULT_BLOCK = (128, 128)


class Fp8:
    def __init__(self, settings: JsonObject) -> None:
        settings.choice("expert_dtype", ["fp8"], "fp8")
        self._has_exponents = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        self._format = settings.get("fmt") and settings.choice("fmt", ["e4m3", "e5m2"])
        self._block = None if settings.get("weight_block_size") is None else settings.pair("weight_block_size")
        self._may_default = "weight_block_size" not in settings.values
        self.description = "fp8" if self._block is None else "fp8, blocks of {} x {}".format(*self._block)

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        # Both names hold the number to multiply by.
        role = "weight_scale" if "weight_scale" in stored and "weight_scale_inv" not in stored else "weight_scale_inv"
        stored.allow("weight", role)
        codes = stored.matrix("weight", [name for name in FLOAT8 if (self._format or "") in name], may_stack=True)
        rows, columns = codes.shape[-2:]
        tiles = [self._block] if self._block else [(1, columns), *[_DEFAULT_BLOCK] * self._may_default]
        by_shape = {shape: tile for tile in tiles for shape in scale_shapes(codes.shape, tile)}
        # One scale for the whole matrix, as an embedding has, means the same whatever the blocks are.
        for shape in scale_shapes(codes.shape, (rows, columns)):
            by_shape.setdefault(shape, (rows, columns))
        scales = stored.tensor(role, [*SCALES, "uint8"] if self._has_exponents else SCALES, *by_shape)
        tile = by_shape[scales.shape]
        if scales.dtype == BYTE:
            scales = powers_of_two(scales, stored.name)
        return byte_weight(self.description, codes, tile, scales)
