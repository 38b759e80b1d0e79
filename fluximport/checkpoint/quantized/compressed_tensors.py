"""`compressed-tensors`: groups of modules, each with its own format and tiles."""

import re

import numpy as np

from fluximport.checkpoint.expressions import Expressions
from fluximport.checkpoint.quantized.packed import Packed, count_tiles
from fluximport.checkpoint.quantized.stored import FLOAT8, SCALES, StoredWeight
from fluximport.checkpoint.quantized.weight import (
    E2M1_LEVELS,
    QuantizedWeight,
    byte_weight,
    matrices_of,
    powers_of_two,
    scale_shapes,
)
from fluximport.checkpoint.settings import JsonObject
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor, regionwise
from fluximport.text import format_shape, listing

_EXPRESSION = "re:"
# The widths that each format holds, by type.
_FORMATS: dict[str, dict[str, list[int]]] = {
    "float-quantized": {"float": [8]},
    "int-quantized": {"int": [4, 8]},
    "naive-quantized": {"float": [8], "int": [4, 8]},
    "pack-quantized": {"int": [2, 4, 8]},
    "nvfp4-pack-quantized": {"float": [4]},
    "mxfp4-pack-quantized": {"float": [4]},
}


class CompressedTensors:
    def __init__(self, settings: JsonObject) -> None:
        if (sparsity := settings.section("sparsity_config")).values:
            sparsity.choice("format", ["dense"])
        for key in ("transform_config", "moe_sparsity_config"):
            if settings.get(key):
                raise Refusal(f"{settings.where}{key} is set, which is not supported")
        if settings.get("format") is not None:
            settings.choice("format", [*_FORMATS, "mixed-precision"])
        sections = settings.section("config_groups")
        by_target: dict[str, _Group] = {}
        for name in sections.values:
            if (section := sections.section(name)).get("weights") is not None:
                by_target |= dict.fromkeys(section.names("targets"), _Group(section, settings))
        if not by_target:
            raise Refusal(f"{settings.where}config_groups quantizes no weights")
        # As in the library, a module's own name comes first, then expressions, and its class last.
        self._by_name = by_target
        expressions = sorted(target for target in by_target if target.startswith(_EXPRESSION))
        self._targets = _expressions(f"{sections.where}targets", expressions)
        self._by_expression = [by_target[target] for target in expressions]
        self._by_class = [by_target[target] for target in sorted(by_target) if re.fullmatch(r"[A-Z]\w*", target)]
        self._ignored = _expressions(f"{settings.where}ignore", settings.names("ignore"))
        kinds = dict.fromkeys(group.description for group in by_target.values())
        self.description = next(iter(kinds)) if len(kinds) == 1 else f"compressed-tensors, in {len(kinds)} schemes"

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        if self._ignored.first_match(stored.module) is not None:
            raise Refusal(f"the config lists {stored.module} under ignore, and yet it is quantized")
        if stored.module in self._by_name:
            return self._by_name[stored.module].weight(stored)
        if (index := self._targets.first_match(stored.module)) is not None:
            return self._by_expression[index].weight(stored)
        # A file does not record a module's class, so the tensors must settle which group it is in.
        fits, refusals = {}, []
        for group in self._by_class:
            try:
                fits[group.description] = group.weight(stored)
            except Refusal as refusal:
                refusals.append(str(refusal))
        if len(fits) > 1:
            raise Refusal(f"it fits several of the config's groups, which differ by class: {listing(list(fits))}")
        if not fits:
            raise Refusal("; or ".join(refusals) or f"none of the config's groups targets {stored.module}")
        return next(iter(fits.values()))


def _expressions(where: str, entries: list[str]) -> Expressions:
    """Those of a list's entries that are regular expressions. The others name a module or a class."""
    return Expressions(where, [entry.removeprefix(_EXPRESSION) for entry in entries if entry.startswith(_EXPRESSION)])


class _Group:
    def __init__(self, section: JsonObject, top: JsonObject) -> None:
        self._format = (top if section.get("format") is None else section).choice("format", _FORMATS)
        if top.get("format") is not None:
            top.choice("format", [self._format, "mixed-precision"])
        weights = section.section("weights")
        self._type = weights.choice("type", _FORMATS[self._format], "int")
        self._bits = weights.choice("num_bits", _FORMATS[self._format][self._type], 8)
        self._is_symmetric = weights.choice("symmetric", [True, False] if self._type == "int" else [True], True)
        # The other orders shuffle the groups, through a weight_g_idx.
        weights.choice("actorder", [False, "weight", "static"], False)
        implied = {"None": "tensor", "-1": "channel"}.get(str(weights.get("group_size")), "group")
        strategy = weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied)
        # None stands for the whole axis.
        self._tile: tuple[int | None, int | None]
        if strategy == "block":
            self._tile = weights.pair("block_structure")
            tiles = "blocks of {} x {}".format(*self._tile)
        elif strategy.endswith("group"):
            self._tile = (1, weights.size("group_size"))
            tiles = f"groups of {self._tile[1]}"
        else:
            self._tile, tiles = (1 if strategy == "channel" else None, None), f"by {strategy}"
        kind = self._format[:5] if "fp4" in self._format else f"{'fp' if self._type == 'float' else 'int'}{self._bits}"
        self.description = f"compressed-tensors, {kind}{'' if self._is_symmetric else ' with zeros'}, {tiles}"

    def weight(self, stored: StoredWeight) -> QuantizedWeight:
        if "fp4" in self._format:
            return self._floats(stored)
        return self._integers(stored) if self._format == "pack-quantized" else self._bytes(stored)

    def _bytes(self, stored: StoredWeight) -> QuantizedWeight:
        stored.allow("weight", "weight_scale", "weight_zero_point")
        codes = stored.matrix("weight", FLOAT8 if self._type == "float" else ["int8"], may_stack=True)
        tile, shapes = self._tiling(codes.shape)
        scales = stored.tensor("weight_scale", SCALES, *shapes)
        return byte_weight(self.description, codes, tile, scales, self._plain_zeros(stored, shapes))

    def _integers(self, stored: StoredWeight) -> QuantizedWeight:
        stored.allow("weight_packed", "weight_shape", "weight_scale", "weight_zero_point")
        words, per_word = stored.matrix("weight_packed", ["int32"], may_stack=True), 32 // self._bits
        shape = tuple(stored.read_now(stored.tensor("weight_shape", ["int64", "int32"], (words.ndim,))).tolist())
        if words.shape != (*shape[:-1], count_tiles(shape[-1], per_word)):
            raise stored.contradiction(
                "weight_packed", f"its weight_shape, {format_shape(shape)}, in {self._bits} bits"
            )
        tile, shapes = self._tiling(shape)
        scales = stored.tensor("weight_scale", SCALES, *shapes)
        offset = 1 << (self._bits - 1)
        zeros: LazyTensor | None
        if not self._is_symmetric and stored.tensor("weight_zero_point", ["int32", "int8"]).dtype == np.int32:
            *experts, rows, columns = shapes[0]
            packed = stored.tensor("weight_zero_point", ["int32"], (*experts, count_tiles(rows, per_word), columns))
            # These zeros have the same offset as the codes, so the two cancel.
            zeros, offset = Packed(packed, self._bits, shapes[0], axis=-2).unpacked(), 0
        else:
            zeros = self._plain_zeros(stored, shapes)
        matrices = matrices_of(Packed(words, self._bits, shape), tile, scales, zeros, offset=offset)
        return QuantizedWeight(self.description, matrices, is_stacked=words.ndim == 3, is_symmetric=self._is_symmetric)

    def _floats(self, stored: StoredWeight) -> QuantizedWeight:
        is_nvfp4 = self._format.startswith("nvfp4")
        scale_names = ["weight_scale", "weight_global_scale"] if is_nvfp4 else ["weight_scale"]
        stored.allow("weight_packed", *scale_names)
        pairs = stored.matrix("weight_packed", ["uint8"])
        codes = Packed(pairs, 4, (pairs.shape[0], 2 * pairs.shape[1]))
        tile, (grid, *_) = self._tiling(codes.shape)
        if is_nvfp4:
            divisor = stored.tensor("weight_global_scale", SCALES, (1,), ())
            local = stored.tensor("weight_scale", ["float8_e4m3fn"], grid)
            scales = regionwise(
                lambda _, values, by: values.astype(np.float32) / by.astype(np.float32),
                [local, divisor.whole()],
                grid,
                np.float32,
                needs=lambda region: [region, ()],
                name=stored.name,
            )
        else:
            scales = powers_of_two(stored.tensor("weight_scale", ["uint8"], grid), stored.name)
        return QuantizedWeight(self.description, matrices_of(codes, tile, scales, levels=E2M1_LEVELS))

    def _tiling(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], list[tuple[int, ...]]]:
        """The tile for a weight of `shape`, and the shapes that its scales may have."""
        tile = self._tile[0] or shape[-2], self._tile[1] or shape[-1]
        return tile, scale_shapes(shape, tile)

    def _plain_zeros(self, stored: StoredWeight, shapes: list[tuple[int, ...]]) -> LazyTensor | None:
        if not self._is_symmetric:
            return stored.tensor("weight_zero_point", ["int8"], *shapes)
        # Early releases of the library saved the zeros of symmetric weights too.
        if "weight_zero_point" in stored:
            zeros = stored.tensor("weight_zero_point", ["int8", "int32", *FLOAT8])
            if zeros.dtype == np.int32 or stored.read_now(zeros).astype(np.float32).any():
                raise stored.contradiction("weight_zero_point", "no zeros, since symmetric is true")
        return None
