"""`mxfp4`: the experts of gpt-oss, as 4-bit floats with a power of two for each 32 inputs."""

from fluximport.checkpoint.quantized.packed import Packed
from fluximport.checkpoint.quantized.stored import StoredWeight
from fluximport.checkpoint.quantized.weight import E2M1_LEVELS, QuantizedWeight, matrices_of, powers_of_two
from fluximport.checkpoint.settings import JsonObject

_GROUP = 32


class Mxfp4:
    def __init__(self, settings: JsonObject) -> None:
        self.description = "mxfp4"

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        stored.allow("weight_blocks", "weight_scales")
        blocks = stored.tensor("weight_blocks", ["uint8"])
        if blocks.shape[3:] != (_GROUP // 2,) or not blocks.size:
            raise stored.contradiction("weight_blocks", "[experts, out, in / 32, 16]")
        scales = stored.tensor("weight_scales", ["uint8"], blocks.shape[:3])
        experts, outputs, groups, _ = blocks.shape
        codes = Packed(blocks.reshape((experts, outputs, groups * _GROUP // 2)), 4, (experts, outputs, groups * _GROUP))
        matrices = matrices_of(codes, (1, _GROUP), powers_of_two(scales, stored.name), levels=E2M1_LEVELS)
        return QuantizedWeight(self.description, matrices, is_stacked=True, is_transposed=True)
