"""The words for a doubt about a weight's layout. `rules/engine/layouts` finds the doubts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fluximport.errors import LayoutCause, Problem
from fluximport.rules.calls import Call
from fluximport.text import format_shape, listing

_BLUEPRINT = "Pass like=fx.blueprint(model, example_input), with an example that runs this layer, to check it."
_WAYS = {"in_out": "[in, out]", "out_in": "[out, in]"}

# For each cause: what was found, what leads up to the rule `fix`, and when the rule `otherwise` is the right one.
_WORDING: Mapping[LayoutCause, tuple[str, str, str]] = {
    "feature_map": ("{meeting}, and PyTorch has its channels first.{turned}", "Add", "the orders do agree"),
    "pixel_shuffle": (
        "the model moves this layer's channels to or from blocks of pixels as {map}, with the channels last. "
        "PyTorch's PixelShuffle and PixelUnshuffle have them first.",
        "Add",
        "the orders do agree",
    ),
    "channel_count": (
        "{layout} puts {channels} channels last, and the model's feature map there is {map}. "
        "Check the sizes in the rule.",
        "",
        "they are right",
    ),
    "possible_flatten": (
        "by its width, it may {takes} a flattened feature map, which is channels last in Flax and channels first in "
        f"PyTorch. {_BLUEPRINT}",
        "Or, if it does, add",
        "it does not",
    ),
    "possible_shuffle": (
        f"by its width, it may lie at a pixel shuffle, whose order of channels may not be PyTorch's. {_BLUEPRINT}",
        "",
        "it does not, or the orders agree",
    ),
    "possible_map": (
        "by its shape, {target} may meet a feature map, which is channels last in Flax and channels first in "
        f"PyTorch. {_BLUEPRINT}",
        "",
        "it does not, or the orders agree",
    ),
    "turned_matrix": (
        "its weight is square, and the model uses {target} the other way round: it sums over the axis that holds "
        "the outputs.",
        "Add",
        "it is right as it is",
    ),
    "mixed_file": (
        "{weight} is square, and this file stores some weights as [in, out], so it could be either way round.",
        "If it is one of them, add",
        "it is a torch.nn.Linear",
    ),
    "square_experts": (
        "the model uses the square matrices in {tensors} as {read_as}, and files hold experts both ways round.",
        "If this file has them the other way, add",
        "not",
    ),
    "window": (
        "the model takes the window of {target} from other axes than those of PyTorch's convolution.",
        "Add",
        "it is right as it is",
    ),
    "dilated": (
        "the model's convolution dilates its input, so this may be a transposed convolution in PyTorch, whose weight "
        "has the same shape.",
        "If so, add",
        "not",
    ),
    "unchecked_weight": (
        f"{{target}} has axes of equal length, so it fits in another order than PyTorch's too. {_BLUEPRINT}",
        "",
        "the model uses it in PyTorch's order",
    ),
    "stack_axis": (
        "{rule} stacks along axis {axis} of {target}, and the model has the entries along axis {better}, which is "
        "as long.",
        "Replace that rule with",
        "",
    ),
    "nested_stacks": (
        "{rule} and {other} make stacks of the same length, and the later rule makes the first axis of {target}. "
        "The file's names or the model's loops suggest the opposite order.",
        "To swap the two axes, replace the later rule with",
        "they are right as they are",
    ),
    "untraceable": (
        "the forward pass could not be traced ({failure}), so the order of the weights cannot be checked against it. "
        "Mend the example arguments of fx.blueprint.",
        "",
        "you have checked the order yourself",
    ),
    "head_size": (
        "the rules are for attention heads of size {size}, and the model's have {sizes}. Discover the rules on a "
        "model with heads of that size, or change the numbers that follow from it, and then fx.{rule}.",
        "",
        "",
    ),
    "unchecked_head_size": (
        "the rules are for attention heads of size {size}, which cannot be checked: that takes "
        "like=fx.blueprint(model, example) with attention that JAX can trace. If the size is right, remove fx.{rule}.",
        "",
        "",
    ),
    "mesh": (
        "the rules order fused layers for {size} devices along the mesh's axis {axis!r}, and the model has {sizes}. "
        "Discover the rules on a mesh of that size, or change the numbers that follow from it, and then fx.{rule}.",
        "",
        "",
    ),
    "unchecked_mesh": (
        "the rules order fused layers for {size} devices along the mesh's axis {axis!r}, which cannot be checked: that "
        "takes like=fx.blueprint(model, example) with a shard_map over that axis. If the size is right, remove "
        "fx.{rule}.",
        "",
        "",
    ),
}


def with_reason(problem: Problem) -> Problem:
    """The problem of the kind `layout`, with its words as the fact `reason`, and its rules as text."""
    facts = {name: _as_text(name, value) for name, value in problem.facts.items()}
    finding, before_fix, condition = _WORDING[facts["cause"]]
    sentences = [finding.format_map({**facts, **_phrases(problem), "target": problem.target})]
    if "fix" in facts:
        place = " after its other edits" if facts.get("is_edited") else ""
        other_axes = "".join(f", or with axis={axis}" for axis in facts.get("options", ())[1:])
        sentences.append(f"{before_fix} {facts['fix']}{other_axes}{place}.")
    elif "map" in facts and facts["cause"] != "channel_count":
        sentences.append("No rule can reorder this layer: make the map channels first in the model, and transpose it.")
    if "otherwise" in facts:
        sentences.append(f"If {condition}, add {facts['otherwise']}.")
    return replace(problem, facts={**facts, "reason": " ".join(sentences)})


def _as_text(name: str, fact: Any) -> Any:
    """A rule that is offered is written to be pasted, and any other as a plan shows it."""
    if not isinstance(fact, Call):
        return fact
    return fact.advice() if name in ("fix", "otherwise") else repr(fact)


def _phrases(problem: Problem) -> dict[str, str]:
    """The facts that need more than `str` to stand in a sentence."""
    facts = problem.facts
    return {
        "map": format_shape(facts.get("map", ())),
        "meeting": _meeting(facts) if facts["cause"] == "feature_map" else "",
        "turned": " Also, its weight is square, and may be the other way round." if facts.get("is_turned") else "",
        "takes": "take" if facts.get("side") == "input" else "make",
        "weight": f"{problem.source}.weight" if problem.source else "its weight",
        "tensors": listing(facts.get("tensors", ())),
        "read_as": _WAYS.get(facts.get("read_as", ""), ""),
        "better": " or ".join(map(str, facts.get("better", ()))),
        "sizes": " and ".join(map(str, facts.get("sizes", ()))),
    }


def _meeting(facts: Mapping[str, Any]) -> str:
    kind = "channels-last" if facts["is_row_major"] else "transposed"
    feature_map = f"a {kind} feature map {format_shape(facts['map'])}"
    if facts["side"] == "output":
        return f"the model reshapes this layer's output into {feature_map}"
    if facts["side"] == "each":
        return f"the model applies {facts['tensors'][0]} to each element of {feature_map}"
    if facts["is_partial"]:
        return f"part of this layer's input is {feature_map}"
    return f"the model flattens {feature_map} into this layer"
