"""Which Flax module stands for which PyTorch module, going by names and rules."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fluximport.parity.align.features import Cut, Features
from fluximport.parity.recording import ROOT, Array, Recording
from fluximport.rules.layers.attention import PROJECTIONS, AttentionConversion
from fluximport.rules.layers.basic import CustomConversion, LinearConversion
from fluximport.rules.layers.layer_rule import LayerRule
from fluximport.rules.layers.projections import OUT_NAMES, QKV_NAMES
from fluximport.rules.layers.recurrent import RecurrentConversion
from fluximport.rules.model import Model, Slot, covers_place
from fluximport.rules.moves import Fresh, Move, dotted, follow
from fluximport.rules.patterns import join, prefixes
from fluximport.rules.rule import Rule
from fluximport.rules.values import Misfit, Value
from fluximport.tensors import from_array

_RECURRENT = ("LSTM", "GRU")


@dataclass(frozen=True, eq=False)
class Link:
    a: str
    b: str
    stacks: int = 0
    """How many `stack` rules lead to `b`."""
    is_sure: bool = False
    """Whether the weights make the outputs equal. A name alone does not: a residual may be added elsewhere."""
    a_cut: Cut | None = None
    b_cut: Cut | None = None
    has_steps: bool = False
    """Whether a rule reshapes the weights in a way of its own, which may change the size of the output."""


class Side:
    """The modules that one trace saw called."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.names = list(dict.fromkeys(call.module for call in recording.calls))
        self.shapes = {c.module: next(iter(c.outputs.values())).shape for c in recording.calls if c.outputs}
        self.parents = {prefix for name in self.names if name in recording.modules for prefix in prefixes(name)}
        self.parents -= {name.removesuffix(".attend") for name in self.names if name.endswith(".attend")}
        slots = [Slot(name, [(dotted(name),)], "", (), np.dtype(bool)) for name in self.names]
        self._model = Model(slots, {})

    def is_layer(self, name: str) -> bool:
        return name != ROOT and name not in self.parents and self.recording.module(name).has_weights

    def width(self, name: str) -> int:
        """The number of output features, or 1 if it is unknown."""
        shape = self.shapes.get(name) or (1,)
        return shape[1 if self.recording.module(name).is_convolution and len(shape) > 2 else -1] or 1

    def find(self, path: str) -> str | None:
        slots = self._model.slots_at(dotted(path))
        return slots[0][0].path if len(slots) == 1 else None

    def has(self, path: str) -> bool:
        return bool(self._model.find(dotted(path)))


class Linker:
    def __init__(self, a: Side, b: Side, rules: Sequence[Rule]) -> None:
        self._a, self._b, self._rules = a, b, rules
        self._moves = [rule for rule in rules if isinstance(rule, Move)]
        self._layer_rules = [rule for rule in rules if isinstance(rule, LayerRule)]
        self._fresh = [rule for rule in rules if isinstance(rule, Fresh)]

    def links(self, file_names: Mapping[str, str], pairs: Mapping[str, str]) -> list[Link]:
        """`file_names` are the names that the rules know the modules by. `pairs` need no rules."""
        a, b = self._a, self._b
        links = [Link(name, twin, is_sure=True) for name, path in pairs.items() if (twin := b.find(path))]
        linked = {link.a for link in links}
        rest = {name: file_name for name, file_name in file_names.items() if name not in linked and name != ROOT}
        links += self._layer_links({file_name: name for name, file_name in rest.items() if a.is_layer(name)})
        links += self._tied_heads(links)
        layers_in_a, layers_in_b = _below(links, "a"), _below(links, "b")
        taken = {link.b for link in links}
        for name, file_name in rest.items():
            if not a.is_layer(name):
                rule = self._attention_rule(file_name)
                twin, stacks = self._find(file_name if rule is None else _target(rule, file_name))
                holds_the_same = twin is not None and layers_in_a.get(name) == layers_in_b.get(twin)
                if twin is not None and twin not in taken and holds_the_same and self._are_alike(name, twin):
                    links.append(Link(name, twin, stacks))
        # Arrays that were added by hand keep their names, whatever the rules match.
        spare = set(b.names) - b.recording.modules.keys() - {link.b for link in links}
        spare -= a.recording.modules.keys() | {link.a for link in links}
        links += [Link(name, name, is_sure=True) for name in a.names if name in spare and name != ROOT]
        if ROOT in a.names and ROOT in b.names and ROOT not in linked and not any(map(self.is_fresh, b.names)):
            links.append(Link(ROOT, ROOT))
        return links

    def is_fresh(self, path: str) -> bool:
        return any(covers_place(rule, [path]) for rule in self._fresh)

    def _tied_heads(self, links: Sequence[Link]) -> list[Link]:
        """A head that shares an embedding's table is, in Flax, that embedding's `attend`."""
        twins = {link.a: link.b for link in links}
        tied = {name: module.tied_to for name, module in self._a.recording.modules.items() if name not in twins}
        heads = {name: self._b.find(f"{twins[table]}.attend") for name, table in tied.items() if table in twins}
        return [Link(name, twin) for name, twin in heads.items() if twin]

    def _are_alike(self, name: str, twin: str) -> bool:
        """An activation or a dropout can share its place in a list with quite another Flax layer."""
        ours, theirs = self._a.recording.module(name), self._b.recording.module(twin)
        if not theirs.kind:
            return True
        if theirs.has_weights and not ours.has_weights:
            return False
        return ("Dropout" in ours.kind) == ("Dropout" in theirs.kind) and not any(
            self.is_fresh(other) for other in self._b.names if self._fresh and other.startswith(f"{twin}.")
        )

    def _find(self, path: str) -> tuple[str | None, int]:
        moved, positions = follow(path, self._moves)
        twin = self._b.find(moved)
        return None if twin is None or self.is_fresh(twin) else twin, len(positions)

    def _layer_links(self, layers: Mapping[str, str]) -> Iterator[Link]:
        features = Features({file_name: self._a.width(name) for file_name, name in layers.items()})
        for edited, numbers in features.edited(self._rules).items():
            kind = self._a.recording.module(layers.get(edited, "")).kind
            for path, part, is_sure in self._destinations(edited, numbers, kind):
                twin, stacks = self._find(path)
                for file_name, a_cut, b_cut in features.sources(part) if twin else ():
                    yield Link(layers[file_name], twin or "", stacks, is_sure, a_cut, b_cut, has_steps=not is_sure)

    def _destinations(self, name: str, numbers: Array, kind: str) -> Iterator[tuple[str, Array, bool]]:
        """The paths that a layer's features go to, before any move."""
        for rule in self._layer_rules:
            convert = rule.convert
            if isinstance(convert, AttentionConversion):
                for parent in prefixes(name):
                    child = name.removeprefix(parent).removeprefix(".")
                    if child in (*convert.qkv, convert.out) and rule.pattern.match(parent) is not None:
                        yield from self._projections(_target(rule, parent), child, convert.qkv, numbers)
                        return
            claimed = join(name, "weight") if rule.matches_tensors else name
            if rule.pattern.match(claimed) is None or not _suits(rule, kind):
                continue
            if isinstance(convert, RecurrentConversion):
                yield self._last_recurrent_layer(name, rule, kind, len(numbers)), numbers, True
            elif isinstance(convert, CustomConversion):
                # Steps of the user's own may rescale, reorder or trim the features.
                target = _target(rule, claimed)
                yield target.rpartition(".")[0] if rule.matches_tensors else target, numbers, False
            else:
                arranged = _arranged(rule, numbers)
                yield _target(rule, name), arranged, np.array_equal(arranged, numbers)
            return
        yield from self._inferred(name, numbers, kind)

    def _inferred(self, name: str, numbers: Array, kind: str) -> Iterator[tuple[str, Array, bool]]:
        parent, _, child = name.rpartition(".")
        qkv = next((names for names in QKV_NAMES if child in names), ())
        if kind in _RECURRENT:
            yield self._last_recurrent_layer(name, None, kind, len(numbers)), numbers, True
        elif self._find(name)[0] is None and (qkv or child in OUT_NAMES):
            yield from self._projections(parent, child, qkv, numbers)
        else:
            yield name, numbers, True

    def _attention_rule(self, name: str) -> LayerRule | None:
        rules = (rule for rule in self._layer_rules if isinstance(rule.convert, AttentionConversion))
        return next((rule for rule in rules if rule.pattern.match(name) is not None), None)

    def _projections(
        self, target: str, child: str, qkv: Sequence[str], numbers: Array
    ) -> Iterator[tuple[str, Array, bool]]:
        paths = [join(target, projection) for projection in PROJECTIONS[:3]]
        if child not in qkv:
            yield join(target, "out"), numbers, True
        elif len(qkv) == 3:
            yield paths[qkv.index(child)], numbers, True
        else:
            widths = [math.prod(self._b.shapes.get(self._find(path)[0] or "", ())[-2:]) for path in paths]
            is_known = sum(widths) == len(numbers)
            parts = np.split(numbers, np.cumsum(widths)[:2]) if is_known else [numbers] * 3
            # A layer that the filter left out has no width, but its calls must still be counted.
            if is_known or len(numbers) == 1:
                yield from ((path, part, True) for path, part in zip(paths, parts, strict=True))

    def _last_recurrent_layer(self, name: str, rule: LayerRule | None, kind: str, width: int) -> str:
        """PyTorch gives the output of its last layer alone. In Flax that comes from a wrapper around the cells."""

        def cell(layer: int) -> str:
            if rule is not None and rule.to is not None and "layer" in rule.to.fields:
                return _target(rule, name, layer=str(layer), direction="forward")
            return join(name if rule is None else _target(rule, name, direction="forward"), str(layer))

        layers = itertools.takewhile(
            lambda path: self._b.has(follow(path, self._moves)[0]), map(cell, itertools.count())
        )
        last = [cell(0).removesuffix(".0"), *layers][-1]
        if kind.endswith("Cell"):
            return last
        wrappers = (
            path for path in (last, *prefixes(last)) if (twin := self._find(path)[0]) and self._wraps(twin, width)
        )
        return next(wrappers, last)

    def _wraps(self, twin: str, width: int) -> bool:
        outputs = (array for call in self._b.recording.calls if call.module == twin for array in call.outputs.values())
        is_wrapper = self._b.recording.module(twin).kind in ("RNN", "Bidirectional")
        return is_wrapper and any(array.shape[-1:] == (width,) for array in outputs)


def _target(rule: LayerRule, name: str, **fields: str) -> str:
    return name if rule.to is None else rule.to.fill({**(rule.pattern.match(name) or {}), **fields})


def _suits(rule: LayerRule, kind: str) -> bool:
    """A rule passes over a module without its tensors. A trace has no tensors, but it has the module's class."""
    if isinstance(rule.convert, RecurrentConversion):
        return not any(word in kind for word in ("Linear", "Conv", "Norm", "Embedding", "Attention"))
    if isinstance(rule.convert, AttentionConversion):
        return not any(word in kind for word in ("Linear", "Conv", "Norm", "Embedding", *_RECURRENT))
    return isinstance(rule.convert, CustomConversion) or kind not in (*_RECURRENT, "MultiheadAttention")


def _arranged(rule: LayerRule, numbers: Array) -> Array:
    """The features in the order that a `layout=` leaves them in, which is how it treats a bias."""
    if not isinstance(rule.convert, LinearConversion) or not (steps := rule.convert.output_steps()):
        return numbers
    try:
        return Value(from_array(numbers)).then(*steps).tensor.read().reshape(-1)
    except Misfit:
        return numbers


def _below(links: Sequence[Link], side: str) -> dict[str, set[str]]:
    """For each module of one side, the Flax layers that are linked within it."""
    found: dict[str, set[str]] = {}
    for link in links:
        for parent in prefixes(getattr(link, side)):
            found.setdefault(parent, set()).add(link.b)
    return found
