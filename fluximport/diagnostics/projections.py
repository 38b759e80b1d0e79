"""Recognising attention by the names of its linear layers."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from fluximport.patterns import join
from fluximport.rules.layers.attention import OUT_NAMES, QKV_NAMES


class Projections(NamedTuple):
    """The arguments of `attention` for one module."""

    module: str
    qkv: list[str]
    out: str


def separate_projections(layers: Collection[str]) -> Iterator[Projections]:
    """The attention modules among these linear layers, where query, key and value are three of them."""
    below: dict[str, list[str]] = {}
    for layer in layers:
        segments = layer.split(".")
        for depth in range(1, min(len(segments), 2) + 1):
            below.setdefault(".".join(segments[:-depth]), []).append(".".join(segments[-depth:]))
    for module, children in below.items():
        for qkv in QKV_NAMES:
            if len(qkv) == 3 and set(qkv) <= set(children) and (found := _with_output(module, list(qkv), below)):
                yield found


def _with_output(module: str, qkv: list[str], below: Mapping[str, list[str]]) -> Projections | None:
    """The three projections with their output projection, if just one layer can be that."""
    # BERT and its heirs keep the three in a module of their own, beside another for the output.
    parent, _, inner = module.rpartition(".")
    nested = [join(inner, name) for name in qkv]
    for attention, names in ((module, qkv), (parent, nested)):
        others = [name for name in below[attention] if name not in names]
        outputs = [name for name in others if name in OUT_NAMES] or others
        if len(outputs) == 1:
            return Projections(attention, names, outputs[0])
    return None
