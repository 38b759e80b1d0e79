"""Which way round each adapted weight is stored.

`torch.nn.Linear` stores `[out, in]`, and GPT-2's `Conv1D` stores `[in, out]`, which is called transposed here. PEFT
saves one `fan_in_fan_out`, that of the last layer it adapted, even for a model that has both kinds of layer. So the
shapes decide, and a square weight follows the layers around it:

    h.0.attn.c_attn.weight  [768, 2304], with a bias of 2304    transposed, since the bias has one value per output
    h.0.attn.c_proj.weight  [768, 768]                          transposed, like the other layers in h.0.attn
"""

from collections.abc import Mapping
from dataclasses import replace

from fluximport.checkpoint.adapters.adapter import AdapterUpdate
from fluximport.checkpoint.adapters.tied_layers import is_output_layer
from fluximport.formats.reading import Refusal
from fluximport.patterns import is_index, prefixes
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape


def oriented(updates: Mapping[str, AdapterUpdate], base: Mapping[str, LazyTensor]) -> dict[str, AdapterUpdate]:
    """The updates, by the names of their weights, with `is_transposed` set to what each weight needs."""
    fits = {name: _fitting_orientations(name, update, base) for name, update in updates.items()}
    is_transposed = {name: orientations[0] for name, orientations in fits.items()}

    linear = [name for name, update in updates.items() if _is_inner_linear_layer(name, update)]
    if square := [name for name in linear if len(fits[name]) > 1]:
        of_adapted = {fits[name][0] for name in linear if len(fits[name]) == 1}
        in_blocks = _orientations_in_blocks(base)
        for name in square:
            is_transposed[name] = _is_square_transposed(name, updates[name], base, in_blocks, of_adapted)
    return {name: replace(update, is_transposed=is_transposed[name]) for name, update in updates.items()}


def _is_inner_linear_layer(name: str, update: AdapterUpdate) -> bool:
    """Whether a layer may be stored either way round, as an embedding, a convolution or an output layer cannot."""
    return update.down.ndim == 2 and not update.is_embedding and not is_output_layer(name)


def _is_square_transposed(
    name: str,
    update: AdapterUpdate,
    base: Mapping[str, LazyTensor],
    in_blocks: Mapping[str, set[bool]],
    of_adapted: set[bool],
) -> bool:
    """Decide for a square weight: by the nearest layers, then by the other adapted layers, then by the config."""
    nearest = next((in_blocks[module] for module in prefixes(name) if module in in_blocks), set())
    if len(nearest) == 1:
        return True in nearest
    has_transposed_blocks = any(True in orientations for orientations in in_blocks.values())
    if has_transposed_blocks and not _blocks(name) and _bias(name, base) is None:
        # A head on blocks of GPT-2's layers, which all have biases, is a plain linear layer.
        return False
    if len(of_adapted) > 1:
        raise Refusal(f"{name} is square, and the adapted layers are stored both ways round, so it could be either")
    if of_adapted:
        return True in of_adapted
    return update.is_transposed


def _blocks(name: str) -> list[str]:
    """The modules around a tensor that are, or lie in, a numbered block."""
    return [prefix for prefix in prefixes(name) if any(map(is_index, prefix.split(".")))]


def _bias(name: str, base: Mapping[str, LazyTensor]) -> LazyTensor | None:
    return base.get(name.removesuffix("weight") + "bias")


def _orientations_in_blocks(base: Mapping[str, LazyTensor]) -> dict[str, set[bool]]:
    """For each module in a block, whether its layers are transposed. It takes an oblong weight and a bias to tell."""
    found: dict[str, set[bool]] = {}
    for name, weight in base.items():
        if not name.endswith("weight") or weight.ndim != 2:
            continue
        rows, columns = weight.shape
        bias = _bias(name, base)
        if rows != columns and bias is not None and bias.shape in ((rows,), (columns,)):
            for module in _blocks(name):
                found.setdefault(module, set()).add(bias.shape == (columns,))
    return found


def _fitting_orientations(name: str, update: AdapterUpdate, base: Mapping[str, LazyTensor]) -> list[bool]:
    """Whether the update is transposed, for each way in which it fits the weight."""
    weight, bias = base[name].shape, _bias(name, base)
    shape = (update.up.shape[0], *update.down.shape[1:])
    # Diffusion models hold the same projection as a linear layer or as a 1 x 1 convolution.
    is_pointwise = weight[:2] == shape[:2] and set(weight[2:] + shape[2:]) <= {1}
    # Without a second sign, a transposed shape is more likely that of another layer.
    may_transpose = update.is_transposed or (bias is not None and bias.shape == shape[:1])
    fits = []
    if (weight == shape or is_pointwise) and not update.is_embedding:
        fits.append(False)
    if may_transpose and len(shape) == 2 and weight == shape[::-1]:
        fits.append(True)
    if not fits:
        expected = format_shape(shape[::-1] if update.is_transposed else shape)
        raise Refusal(f"{update.label} is for a weight of {expected}, but {name} is {format_shape(weight)}")
    return fits
