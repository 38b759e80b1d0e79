"""The words for the causes that the stages give when a leaf or a rule is unsuited."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fluximport.errors import Problem, UnsuitedCause
from fluximport.rules.calls import Call, Expression
from fluximport.text import format_shape, listing

_CODES = "it cannot stay quantized: {}."
_FACTORS = "its LoRA factors cannot stay apart: {}. A plain layer takes them merged."
_COPY = (
    "it would be copied from the template, where it equals {{original}}, which has changed since. "
    "If the two are tied, {}. If not, import it as a leaf of its own, and do not skip it."
)
_WORDING: Mapping[UnsuitedCause, str] = {
    "counts_from_end": "its number counts from the end of the model, so pass that as like=.",
    "unkept_scheme": "it is stored as {scheme}, and only FP8 and symmetric integers in ordered groups can stay "
    "quantized. Leave it out of the rule, and pass dequantize=True.",
    "unkept_scales": _CODES.format("{detail}"),
    "shared_codes": _CODES.format("it is shared with a weight that does not stay quantized"),
    "adapter_on_codes": _CODES.format(
        "it has an adapter, which cannot be merged into codes. Keep that apart with fx.lora"
    ),
    "unkept_factors": _FACTORS.format("{detail}"),
    "shared_adapter": _FACTORS.format("the weight is shared between layers"),
    "factor_shape": _FACTORS.format("the adapter gives {shape} for {factor}, which is {wanted} in the model"),
    "no_auxiliary_leaf": "the model has no leaf '{place}' for its {content}. Name the right one in {maker}.",
    "filled_auxiliary_leaf": "'{place}' is meant for its {content}, but is fresh, or is filled by another tensor.",
    "other_lora_scale": "{lora_rule} gives another scale than the model's program, which multiplies by {scale:g}.",
    "unknown_lora_scale": "the scale of its LoRA update is unknown. {why_unknown} {scale_advice}.",
    "unknown_lora_orientation": "it is square and is imported as it is stored, so its LoRA update fits both ways "
    "round. If the layer computes x @ kernel, claim it with fx.linear and stored='in_out', or with fx.embedding. "
    "Otherwise merge the factors yourself.",
    "no_peft_factors": "{detail}. With dense weights, fx.export_torch_ckpt can merge the factors into the base "
    "instead.",
    "broken_tie": "it differs from another leaf, or from another part of itself, and the template has one tied tensor "
    "for both ({tensors}). Use a template whose weights are not tied.",
    "stale_copy": _COPY.format("add {tie}"),
    "stale_transposed_copy": _COPY.format("let them share bytes in the template"),
}


def with_reason(problem: Problem) -> Problem:
    """The problem, with the words for its fact `cause` as the fact `reason`."""
    reason = _WORDING[problem.facts["cause"]].format_map({**problem.facts, **_phrases(problem)})
    return replace(problem, facts={**problem.facts, "reason": reason})


def _phrases(problem: Problem) -> dict[str, str]:
    """The facts that need more than `str` to stand in a sentence."""
    facts = problem.facts
    match facts["cause"]:
        case "factor_shape":
            return {"shape": format_shape(facts["shape"]), "wanted": format_shape(facts["wanted"])}
        case "no_auxiliary_leaf":
            return {"maker": "fx.quantized" if facts["content"] == "scales" else "fx.lora"}
        case "unknown_lora_scale":
            return {"why_unknown": _why_scale_is_unknown(facts), "scale_advice": _scale_advice(facts)}
        case "broken_tie":
            return {"tensors": listing(facts["tensors"])}
        case "stale_copy":
            return {"tie": Call.of("tie", problem.target, facts["original"]).advice()}
    return {}


def _why_scale_is_unknown(facts: Mapping[str, Any]) -> str:
    if not facts["has_blueprint"]:
        return "No leaf holds it. Pass like=fx.blueprint(model, example), from which it is read, or"
    if facts["failure"]:
        return f"The blueprint cannot be traced ({facts['failure']}). Mend that, or"
    return "The blueprint's program does not show it. If the layer adds scale * x @ a @ b to x @ kernel,"


def _scale_advice(facts: Mapping[str, Any]) -> str:
    if facts["lora_rule"] is not None:
        return f"give {facts['lora_rule']} the layer's scale=alpha / rank, which is 1 if it has none"
    a, b = facts["factors"]
    return f"add {Call.of('lora', facts['module'] or '**', a=a, b=b, scale=Expression('alpha / rank')).advice()}"
