"""Recognising attention by the names of its linear layers."""

from collections.abc import Collection, Iterator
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
        for qkv in (list(names) for names in QKV_NAMES if len(names) == 3 and set(names) <= set(children)):
            # BERT and its heirs keep the three in a module of their own, beside another for the output.
            parent, _, inner = module.rpartition(".")
            nested = [join(inner, name) for name in qkv]
            for found, names in ((module, qkv), (parent, nested)):
                others = [name for name in below[found] if name not in names]
                if len(outs := [name for name in others if name in OUT_NAMES] or others) == 1:
                    yield Projections(found, names, outs[0])
                    break
