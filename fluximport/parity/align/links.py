"""Which Flax module stands for which PyTorch module, going by names and rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fluximport.parity.align.features import Features, FeatureSubset
from fluximport.parity.recording import ROOT, Recording
from fluximport.patterns import prefixes
from fluximport.rules.layers.kind import all_kinds
from fluximport.rules.layers.layer_rule import LayerRule, TracedLayer, Twin
from fluximport.rules.model import Model, Slot, spellings
from fluximport.rules.moves import FreshRules, Moves, dotted
from fluximport.rules.rule import Rule


@dataclass(frozen=True, eq=False)
class ModuleLink:
    a: str
    b: str
    stacks: int = 0
    """How many `stack` rules lead to `b`."""
    is_sure: bool = False
    """Whether the weights make the outputs equal. A name alone does not: a residual may be added elsewhere."""
    a_cut: FeatureSubset | None = None
    b_cut: FeatureSubset | None = None
    has_steps: bool = False
    """Whether a rule reshapes the weights in a way of its own, which may change the size of the output."""


class TracedModel:
    """The modules that one trace saw called."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.names = list(dict.fromkeys(call.module for call in recording.calls))
        self.output_shapes = {c.module: [x.shape for x in c.outputs.values()] for c in recording.calls if c.outputs}
        self.parents = {prefix for name in self.names if name in recording.modules for prefix in prefixes(name)}
        self.parents -= {name.removesuffix(".attend") for name in self.names if name.endswith(".attend")}
        slots = [Slot(name, [(dotted(name),)], "", (), np.dtype(bool)) for name in self.names]
        self._model = Model(slots, {})

    def is_layer(self, name: str) -> bool:
        return name != ROOT and name not in self.parents and self.recording.module(name).has_weights

    def width(self, name: str) -> int:
        """The number of output features, or 1 if it is unknown."""
        shape = self.output_shapes.get(name, [()])[0] or (1,)
        return shape[1 if self.recording.module(name).is_convolution and len(shape) > 2 else -1] or 1

    def find(self, path: str) -> str | None:
        slots = self._model.slots_at(dotted(path))
        return slots[0][0].path if len(slots) == 1 else None

    def has(self, path: str) -> bool:
        return bool(self._model.find(dotted(path)))


class Linker:
    """It is also the `OtherTrace` that layer rules ask about the second trace."""

    def __init__(self, a: TracedModel, b: TracedModel, rules: Sequence[Rule]) -> None:
        self._a, self._b, self._rules = a, b, rules
        self._moves = Moves(rules)
        self._layer_rules = [rule for rule in rules if isinstance(rule, LayerRule)]
        self._fresh = FreshRules(rules)

    def links(self, file_names: Mapping[str, str], pairs: Mapping[str, str]) -> list[ModuleLink]:
        """`file_names` are the names that the rules know the modules by. `pairs` need no rules."""
        a, b = self._a, self._b
        links = [ModuleLink(name, twin, is_sure=True) for name, path in pairs.items() if (twin := b.find(path))]
        linked = {link.a for link in links}
        rest = {name: file_name for name, file_name in file_names.items() if name not in linked and name != ROOT}
        links += self._layer_links({file_name: name for name, file_name in rest.items() if a.is_layer(name)})
        links += self._tied_heads(links)
        layers_in_a, layers_in_b = _below(links, "a"), _below(links, "b")
        taken = {link.b for link in links}
        for name, file_name in rest.items():
            if not a.is_layer(name):
                paths = (rule.convert.container_twin(rule, file_name) for rule in self._layer_rules)
                twin, stacks = self._find(next((path for path in paths if path is not None), file_name))
                holds_the_same = twin is not None and layers_in_a.get(name) == layers_in_b.get(twin)
                if twin is not None and twin not in taken and holds_the_same and self._are_alike(name, twin):
                    links.append(ModuleLink(name, twin, stacks))
        # Arrays that were added by hand keep their names, whatever the rules match.
        spare = set(b.names) - b.recording.modules.keys() - {link.b for link in links}
        spare -= a.recording.modules.keys() | {link.a for link in links}
        links += [ModuleLink(name, name, is_sure=True) for name in a.names if name in spare and name != ROOT]
        if ROOT in a.names and ROOT in b.names and ROOT not in linked and not any(map(self.is_fresh, b.names)):
            links.append(ModuleLink(ROOT, ROOT))
        return links

    def is_fresh(self, path: str) -> bool:
        return bool(self._fresh.covering(spellings([path])))

    def _tied_heads(self, links: Sequence[ModuleLink]) -> list[ModuleLink]:
        """A head that shares an embedding's table is, in Flax, that embedding's `attend`."""
        twins = {link.a: link.b for link in links}
        tied = {name: module.tied_to for name, module in self._a.recording.modules.items() if name not in twins}
        heads = {name: self._b.find(f"{twins[table]}.attend") for name, table in tied.items() if table in twins}
        return [ModuleLink(name, twin) for name, twin in heads.items() if twin]

    def _are_alike(self, name: str, twin: str) -> bool:
        """An activation or a dropout can share its place in a list with quite another Flax layer."""
        ours, theirs = self._a.recording.module(name), self._b.recording.module(twin)
        if not theirs.kind:
            return True
        if theirs.has_weights and not ours.has_weights:
            return False
        return ("Dropout" in ours.kind) == ("Dropout" in theirs.kind) and not any(
            self.is_fresh(other) for other in self._b.names if self._fresh.rules and other.startswith(f"{twin}.")
        )

    def _find(self, path: str) -> tuple[str | None, int]:
        moved, positions, _ = self._moves.follow(path)
        twin = self._b.find(moved)
        return None if twin is None or self.is_fresh(twin) else twin, len(positions)

    def _layer_links(self, layers: Mapping[str, str]) -> Iterator[ModuleLink]:
        features = Features({file_name: self._a.width(name) for file_name, name in layers.items()})
        for edited, numbers in features.edited(self._rules).items():
            kind = self._a.recording.module(layers.get(edited, "")).kind
            for path, part, is_sure in self._twins(TracedLayer(edited, kind, numbers)):
                twin, stacks = self._find(path)
                for file_name, a_cut, b_cut in features.sources(part) if twin else ():
                    yield ModuleLink(
                        layers[file_name], twin or "", stacks, is_sure, a_cut, b_cut, has_steps=not is_sure
                    )

    def _twins(self, layer: TracedLayer) -> list[Twin]:
        """Where a layer's features go, before any move: by the first rule that takes it, or as inference would."""
        by_rule = (rule.convert.twins(rule, layer, self) for rule in self._layer_rules)
        by_kind = (kind.inferred_twins(layer, self) for kind in all_kinds())
        found = (twins for each in (by_rule, by_kind) for twins in each if twins is not None)
        return next(found, [Twin(layer.name, layer.features)])

    def holds(self, path: str) -> bool:
        return self._b.has(self._moves.follow(path).path)

    def module_class(self, path: str) -> str | None:
        twin = self._find(path)[0]
        return None if twin is None else self._b.recording.module(twin).kind

    def output_shapes(self, path: str) -> list[tuple[int, ...]]:
        return self._b.output_shapes.get(self._find(path)[0] or "", [])


def _below(links: Sequence[ModuleLink], side: str) -> dict[str, set[str]]:
    """For each module of one side, the Flax layers that are linked within it."""
    found: dict[str, set[str]] = {}
    for link in links:
        for parent in prefixes(getattr(link, side)):
            found.setdefault(parent, set()).add(link.b)
    return found
