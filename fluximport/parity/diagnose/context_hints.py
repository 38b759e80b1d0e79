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
    """The two traces that a pair of outputs comes from."""

    a: Recording
    b: Recording
    lone: Sequence[str]
    """The layers with weights in the first trace that have no twin."""


def about_surroundings(pairs: Sequence[OutputPair], input_agreed: bool | None, context: Context) -> str | None:
    """A hint about the last pair, from the modules before it and within it."""
    last = pairs[-1]
    follows_attention = not input_agreed and _follows_projections(pairs)
    if hint := _about_attention(pairs, follows_attention, context):
        return hint
    if input_agreed is False and not is_reordered(last.input):
        return _about_layers_before(pairs, context)
    if input_agreed and not last.link.is_sure:
        return _about_layers_inside(last, context)
    return None


def _follows_projections(pairs: Sequence[OutputPair]) -> bool:
    """Whether the last layer before the last pair is a query, key or value, so that attention lies between them.

    Flax's own attention, and some of PyTorch's, hold the output projection too. Others end before it.
    """
    for pair in reversed(pairs[:-1]):
        if pair.link.is_sure:
            return _role(pair.link.b) is not None
    return False


def _about_layers_before(pairs: Sequence[OutputPair], context: Context) -> str | None:
    """A hint on why the last pair's inputs differ, from what PyTorch ran since the pair before it."""
    *earlier, last = pairs
    calls = context.a.calls
    start = calls.index(earlier[-1].a_call) if earlier else 0
    between = calls[start : calls.index(last.a_call)]
    if without_twin := [call.label for call in between if call.module in context.lone]:
        return (
            f"Just before it PyTorch runs {listing(without_twin, 3)}, which has weights and no twin. "
            "The Flax model may lack that layer, or never call it."
        )
    if last.a_call is calls[0]:
        return "This is the first layer, so check that both models were given the same input, channels last in Flax."
    return None


def _about_layers_inside(pair: OutputPair, context: Context) -> str | None:
    """A hint if a container holds layers that were not compared."""
    container = pair.link.a
    inside = [name for name in context.lone if container == ROOT or name.startswith(f"{container}.")]
    if not inside:
        return None
    return (
        f"It holds layers that have no twin, and were not compared: {listing(inside, 3)}. "
        "If the Flax model has them, pass the rules of the import, or names=."
    )


def _role(module: str) -> str | None:
    """Whether a module's name is that of a query, a key or a value projection, and which."""
    return _ROLES.get(module.rpartition(".")[2])


def _about_attention(pairs: Sequence[OutputPair], follows: bool, context: Context) -> str | None:
    """A hint about heads or swapped projections. `follows` says that attention lies just before the last pair."""
    last = pairs[-1]
    if follows:
        before = pairs[-2]
        ours = heads_around(context.a, last.link.a, before.link.a)
        theirs = heads_around(context.b, last.link.b, before.link.b)
    else:
        ours, theirs = last.a_module.heads, last.b_module.heads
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


def heads_around(recording: Recording, *modules: str) -> int | None:
    """The number of heads of the nearest attention: that of one of these modules, or of a module around them."""
    for module in modules:
        for name in (module, *prefixes(module)):
            if heads := recording.module(name or ROOT).heads:
                return heads
    return None
