"""Which way round each adapted weight is stored.

PEFT saves one `fan_in_fan_out`, that of the last layer it adapted, even for a model that has both kinds of layer.
"""

from collections.abc import Mapping
from dataclasses import replace

from fluximport.checkpoint.adapters.adapter import LowRankUpdate
from fluximport.checkpoint.adapters.layer_names import is_output_layer
from fluximport.formats.reading import Refusal
from fluximport.patterns import is_index, prefixes
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape


def oriented(updates: Mapping[str, LowRankUpdate], base: Mapping[str, LazyTensor]) -> dict[str, LowRankUpdate]:
    """The updates by the names of their weights, once each is known to fit."""
    fits = {name: _fits(name, update, base) for name, update in updates.items()}
    inner = [name for name, u in updates.items() if u.down.ndim == 2 and not (u.is_embedding or is_output_layer(name))]
    shown = {fits[name][0] for name in inner if len(fits[name]) == 1}
    in_blocks = _orientations_in_blocks(base) if any(len(fits[name]) > 1 for name in inner) else {}
    result = {}
    for name, update in updates.items():
        if len(fits[name]) == 1 or name not in inner:
            is_transposed = fits[name][0]
        elif len(nearest := next((in_blocks[p] for p in prefixes(name) if p in in_blocks), set())) == 1:
            is_transposed = next(iter(nearest))
        elif not _blocks(name) and any(True in found for found in in_blocks.values()) and _bias(name, base) is None:
            # A head on blocks of GPT-2's layers, which all have biases, is a plain linear layer.
            is_transposed = False
        elif len(shown) > 1:
            raise Refusal(f"{name} is square, and the adapted layers are stored both ways round, so it could be either")
        else:
            is_transposed = next(iter(shown), update.is_transposed)
        result[name] = replace(update, is_transposed=is_transposed)
    return result


def _blocks(name: str) -> list[str]:
    """The modules around a tensor that are, or lie in, a numbered block."""
    return [prefix for prefix in prefixes(name) if any(map(is_index, prefix.split(".")))]


def _bias(name: str, base: Mapping[str, LazyTensor]) -> LazyTensor | None:
    return base.get(name.removesuffix("weight") + "bias")


def _orientations_in_blocks(base: Mapping[str, LazyTensor]) -> dict[str, set[bool]]:
    """For each module in a block: whether its oblong layers, adapted or not, are [in, out] by their biases."""
    found: dict[str, set[bool]] = {}
    for name, weight in base.items():
        bias = _bias(name, base) if name.endswith("weight") and len(set(weight.shape)) == weight.ndim == 2 else None
        if bias is not None and bias.shape in (weight.shape[:1], weight.shape[1:]):
            for module in _blocks(name):
                found.setdefault(module, set()).add(bias.shape == weight.shape[1:])
    return found


def _fits(name: str, update: LowRankUpdate, base: Mapping[str, LazyTensor]) -> list[bool]:
    """Whether the update is transposed, for each way in which it fits the weight."""
    weight, bias = base[name].shape, _bias(name, base)
    shape = (update.up.shape[0], *update.down.shape[1:])
    # Diffusion models hold the same projection as a linear layer or as a 1 x 1 convolution.
    is_pointwise = weight[:2] == shape[:2] and set(weight[2:] + shape[2:]) <= {1}
    # Without a second sign, a transposed shape is more likely that of another layer.
    may_transpose = update.is_transposed or (bias is not None and bias.shape == shape[:1])
    fits = [False] * ((weight == shape or is_pointwise) and not update.is_embedding)
    fits += [True] * (may_transpose and len(shape) == 2 and weight == shape[::-1])
    if not fits:
        expected = format_shape(shape[::-1] if update.is_transposed else shape)
        raise Refusal(f"{update.label} is for a weight of {expected}, but {name} is {format_shape(weight)}")
    return fits
