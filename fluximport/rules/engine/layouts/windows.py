"""Convolution weights that the model uses with their window where PyTorch has its channels."""

from collections.abc import Iterator, Sequence

from fluximport.rules.engine.layouts.advice import Advice, edit_call
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.layers.conv import ConvConversion


def misplaced_windows(origins: Sequence[Origin]) -> Iterator[Advice]:
    for origin in origins:
        shape, rule = origin.entry.shape, origin.leaf.rule
        is_ambiguous = origin.tensor == "weight" and not set(shape[:2]).isdisjoint(shape[2:]) and min(shape) > 1
        if not is_ambiguous or origin.layer is not None or origin.is_laid_out_by_hand:
            continue
        if (rule is not None and not isinstance(rule.convert, ConvConversion)) or (places := origin.places) is None:
            continue
        product = next((each for each in origin.use.products if each.window), None) if origin.use else None
        if product is None or list(product.window) == places[2:]:
            continue
        is_transposed = max(product.input_dilation, default=1) > 1
        roles = [*product.outputs, *product.inputs][:: -1 if is_transposed else 1] + list(product.window)
        if sorted(roles) != sorted(places):
            continue
        steps = [f"fx.flip({', '.join(map(str, range(2, len(shape))))})"] * (is_transposed and not product.is_flipped)
        steps.append(f"fx.transpose({', '.join(str(roles.index(place)) for place in places)})")
        reason = (
            f"the model takes the window of {origin.leaf.path} from other axes than those of PyTorch's "
            f"{'transposed ' * is_transposed}convolution."
        )
        fix, otherwise = edit_call({"weight": steps}), edit_call({"weight": []})
        yield Advice(origin, not origin.is_lenient, reason, fix, otherwise, "it is right as it is")
