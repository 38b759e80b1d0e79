"""The causes of a divergence that show in the modules around a layer, and not in its own values."""

from collections.abc import Sequence
from typing import NamedTuple

from fluximport.parity.align.pairs import NEARBY, OutputPair
from fluximport.parity.closeness import is_reordered
from fluximport.parity.diagnose.layer_hints import about_attention
from fluximport.parity.recording import ROOT, Recording
from fluximport.patterns import prefixes
from fluximport.rules.layers.attention import PROJECTIONS, QKV_NAMES
from fluximport.text import listing

_ROLES = {name: role for names in QKV_NAMES if len(names) == 3 for name, role in zip(names, PROJECTIONS, strict=False)}


class Context(NamedTuple):
    a: Recording
    b: Recording
    lone: Sequence[str]
    """The layers with weights in the first trace that have no twin."""


def about_surroundings(pairs: Sequence[OutputPair], input_agreed: bool | None, context: Context) -> str | None:
    """A hint about the last pair, from the modules before it and within it."""
    *earlier, last = pairs
    # Flax's own attention, and some of PyTorch's, hold the output projection too. Others end before it.
    previous = next((pair for pair in reversed(earlier) if pair.link.is_sure), None)
    follows_attention = not input_agreed and previous is not None and _role(previous.link.b) is not None
    if hint := _attention(pairs, follows_attention, context):
        return hint
    if input_agreed is False and not is_reordered(last.input):
        calls = context.a.calls
        between = calls[calls.index(earlier[-1].a_call) if earlier else 0 : calls.index(last.a_call)]
        if lone := [call.label for call in between if call.module in context.lone]:
            return (
                f"Just before it PyTorch runs {listing(lone, 3)}, which has weights and no twin. "
                "The Flax model may lack that layer, or never call it."
            )
        if last.a_call is calls[0]:
            return (
                "This is the first layer, so check that both models were given the same input, channels last in Flax."
            )
    inside = (name for name in context.lone if last.link.a == ROOT or name.startswith(f"{last.link.a}."))
    if input_agreed and not last.link.is_sure and (lone := list(inside)):
        return (
            f"It holds layers that have no twin, and were not compared: {listing(lone, 3)}. "
            "If the Flax model has them, pass the rules of the import, or names=."
        )
    return None


def _role(module: str) -> str | None:
    return _ROLES.get(module.rpartition(".")[2])


def _attention(pairs: Sequence[OutputPair], follows: bool, context: Context) -> str | None:
    """`follows` says that the last pair is the first to take what attention made of its projections."""
    last = pairs[-1]
    if follows:
        before = pairs[-2]
        ours = _heads(context.a, _with_parents(last.link.a, before.link.a))
        theirs = _heads(context.b, _with_parents(last.link.b, before.link.b))
    else:
        ours, theirs = _heads(context.a, [last.link.a]), _heads(context.b, [last.link.b])
    if ours and theirs and ours != theirs:
        return f"Attention has {ours} heads in PyTorch and {theirs} in Flax. Build the Flax model with {ours}."
    if not follows or is_reordered(last.input):
        return None
    for link in (pair.link for pair in pairs[-NEARBY:]):
        if (role := _role(link.a)) and _role(link.b) not in (None, role):
            return (
                f"The rules send {link.a} to {link.b}, so two projections are swapped. Check the order of their names."
            )
    return about_attention(ours)


def _with_parents(*modules: str) -> list[str]:
    return [name for module in modules for name in (module, *prefixes(module))]


def _heads(recording: Recording, names: Sequence[str]) -> int | None:
    return next(filter(None, (recording.module(name or ROOT).heads for name in names)), None)
