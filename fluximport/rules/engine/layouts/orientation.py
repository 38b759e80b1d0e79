"""Square matrices that the model contracts along PyTorch's output axis."""

from collections.abc import Iterator, Sequence

from fluximport.rules.engine.layouts.advice import Advice, Call, edit_call
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.layers.linear import Einsum, LinearConversion
from fluximport.text import listing


def matrix_axes(origin: Origin) -> tuple[int, int] | None:
    """The leaf's axes that hold a PyTorch linear layer's inputs and its outputs, if it is filled from one."""
    if origin.tensor != "weight" or len(origin.entry.shape) != 2 or origin.is_laid_out_by_hand or not origin.places:
        return None
    conversion = origin.leaf.rule.convert if origin.leaf.rule else None
    is_linear = isinstance(conversion, LinearConversion)
    if conversion is not None and not is_linear and not origin.is_custom:
        return None
    first, second = origin.places
    in_out = origin.entry.in_out or (isinstance(conversion, LinearConversion) and conversion.in_out)
    return (first, second) if in_out else (second, first)


def _is_turned(origin: Origin) -> bool:
    if (axes := matrix_axes(origin)) is None or (use := origin.use) is None or use.is_looked_up:
        return False
    inputs, outputs = axes
    return bool(use.products) and all(inputs in each.outputs and outputs in each.inputs for each in use.products)


def turned_matrices(origins: Sequence[Origin]) -> Iterator[Advice]:
    # A stock layer's layout follows from its class, but for an einsum with batch axes.
    own = [each for each in origins if each.layer is None or (isinstance(each.layer, Einsum) and each.stacked)]
    matrices = [origin for origin in own if len(origin.entry.shape) == 2]
    square = [origin for origin in matrices if origin.entry.shape[0] == origin.entry.shape[1]]
    turned = [origin for origin in square if (origin.stacked or not origin.is_custom) and _is_turned(origin)]
    # An oblong weight that fits as it is shows that the file has some as [in, out].
    has_in_out = turned and any(_is_turned(origin) for origin in matrices if len(set(origin.entry.shape)) > 1)
    for origin in turned:
        is_stacked_copy = origin.leaf.inferred and bool(origin.stacked) and not has_in_out
        is_refusal = is_stacked_copy or not (origin.is_lenient or origin.is_custom)
        reason = (
            f"its weight is square, and the model uses {origin.leaf.path} the other way round: it sums over the axis "
            f"that holds the outputs{'' if is_refusal else ', if this is a torch.nn.Linear'}."
        )
        is_copied = origin.leaf.inferred and not origin.entry.in_out
        fix = Call("linear", "leaf='weight'") if is_copied else edit_call({"weight": ["fx.transpose()"]})
        yield Advice(origin, is_refusal, reason, fix, edit_call({"weight": []}), "it is right as it is")


def square_experts(origins: Sequence[Origin]) -> Iterator[Advice]:
    """Bare stacks of square matrices that the model uses as [in, out]. Files have them both ways round."""
    doubted: dict[str, list[Origin]] = {}
    for origin in origins:
        shape = origin.entry.shape
        if len(shape) != 3 or shape[1] != shape[2] or origin.tensor == "weight" or origin.layer is not None:
            continue
        if not origin.leaf.inferred or origin.is_edited or not origin.places or (use := origin.use) is None:
            continue
        _, rows, columns = origin.places
        if use.products and all(rows in each.inputs and columns in each.outputs for each in use.products):
            doubted.setdefault(origin.modules[0], []).append(origin)
    for group in doubted.values():
        tensors = [origin.tensor for origin in group]
        reason = (
            f"the model uses the square matrices in {listing(tensors)} as [in, out]. The file may hold them as "
            "[out, in], as transformers does for most experts."
        )
        fix = edit_call({tensor: ["fx.transpose(0, 2, 1)"] for tensor in tensors})
        yield Advice(group[0], False, reason, fix, edit_call({tensor: [] for tensor in tensors}), "not")
