"""Which Flax module stands for which PyTorch module, going by names and rules.

Throughout `parity`, `a` is the first trace, which is PyTorch's, and `b` is the second. A module's counterpart in the
other trace is its twin. Names follow the rules as the weights did. With `fx.rename("h.{i}", "blocks.{i}")`:

    a           b              why they are linked
    h.0.fc      blocks.0.fc    the rules send the weights of this layer there
    h.0         blocks.0       the rules rename this container, and it holds the same linked layers
    <model>     <model>        these are the models themselves
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fluximport.parity.align.features import FeatureNumbering, FeatureSubset
from fluximport.parity.recording import ROOT, Recording
from fluximport.patterns import prefixes
from fluximport.rules.layers.kind import all_kinds
from fluximport.rules.layers.layer_rule import LayerRule, TracedLayer, Twin
from fluximport.rules.model import Model, Slot, spellings
from fluximport.rules.moves import FreshRules, Moves, dotted
from fluximport.rules.rule import Rule


@dataclass(frozen=True, eq=False)
class ModuleLink:
    """A module of the first trace, and its twin in the second."""

    a: str
    b: str
    stacks: int = 0
    """How many `stack` rules lead to `b`."""
    is_sure: bool = False
    """Whether the weights make the outputs equal. A name alone does not: a residual may be added elsewhere."""
    a_features: FeatureSubset | None = None
    """The features of `a`'s output that `b` computes, after a `split`. None stands for all of them."""
    b_features: FeatureSubset | None = None
    """The features of `b`'s output that `a` computes, after a `concat`. None stands for all of them."""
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
        """Whether a module has weights, and calls no other module."""
        return name != ROOT and name not in self.parents and self.recording.module(name).has_weights

    def width(self, name: str) -> int:
        """The number of output features, or 1 if it is unknown."""
        shape = self.output_shapes.get(name, [()])[0] or (1,)
        is_channels_first = self.recording.module(name).is_convolution and len(shape) > 2
        return shape[1 if is_channels_first else -1] or 1

    def find(self, path: str) -> str | None:
        """The name of the one module that a path spells, if there is just one."""
        slots = self._model.slots_at(dotted(path))
        return slots[0][0].path if len(slots) == 1 else None

    def has(self, path: str) -> bool:
        """Whether there is a module at a path or below it."""
        return bool(self._model.find(dotted(path)))


class Linker:
    """Links the modules of two traces through a list of rules.

    It is also the `OtherTrace` that layer rules ask about the second trace.
    """

    def __init__(self, a: TracedModel, b: TracedModel, rules: Sequence[Rule]) -> None:
        self._a, self._b, self._rules = a, b, rules
        self._moves = Moves(rules)
        self._layer_rules = [rule for rule in rules if isinstance(rule, LayerRule)]
        self._fresh = FreshRules(rules)

    def links(self, file_names: Mapping[str, str], given: Mapping[str, str]) -> list[ModuleLink]:
        """Link the layers first, and then what can be told from them.

        Args:
            file_names: For each module of the first trace, the name that the rules know it by.
            given: The twins that the user named, which need no rules.
        """
        links = [ModuleLink(name, twin, is_sure=True) for name, path in given.items() if (twin := self._b.find(path))]
        linked_by_user = {link.a for link in links}
        layers, containers = {}, {}
        for name, file_name in file_names.items():
            if name == ROOT or name in linked_by_user:
                continue
            if self._a.is_layer(name):
                layers[file_name] = name
            else:
                containers[name] = file_name

        links += self._layer_links(layers)
        links += self._tied_heads(links)
        links += self._container_links(containers, links)
        links += self._added_arrays(links)
        if ROOT not in linked_by_user and self._are_outputs_comparable():
            links.append(ModuleLink(ROOT, ROOT))
        return links

    def _container_links(self, containers: Mapping[str, str], links: Sequence[ModuleLink]) -> list[ModuleLink]:
        """Link modules that are not layers, such as blocks and activations. Twins must hold the same linked layers."""
        layers_in_a = _twins_within((link.a, link.b) for link in links)
        layers_in_b = _twins_within((link.b, link.b) for link in links)
        taken = {link.b for link in links}
        found = []
        for name, file_name in containers.items():
            twin, stacks = self._find(self._container_path(file_name))
            if twin is None or twin in taken:
                continue
            if layers_in_a.get(name) == layers_in_b.get(twin) and self._are_alike(name, twin):
                found.append(ModuleLink(name, twin, stacks))
        return found

    def _container_path(self, file_name: str) -> str:
        """Where the first layer rule that takes a whole container, such as attention, puts it."""
        for rule in self._layer_rules:
            if (path := rule.convert.container_twin(rule, file_name)) is not None:
                return path
        return file_name

    def _added_arrays(self, links: Sequence[ModuleLink]) -> list[ModuleLink]:
        """Link the arrays that the user added to both traces. They keep their names, whatever the rules match."""
        in_a = set(self._a.names) - self._a.recording.modules.keys() - {link.a for link in links}
        in_b = set(self._b.names) - self._b.recording.modules.keys() - {link.b for link in links}
        in_both = (in_a & in_b) - {ROOT}
        return [ModuleLink(name, name, is_sure=True) for name in self._a.names if name in in_both]

    def _are_outputs_comparable(self) -> bool:
        """Whether both traces have the model's own output. A fresh layer would make the two differ."""
        has_fresh_layer = any(self._is_fresh(name) for name in self._b.names)
        return ROOT in self._a.names and ROOT in self._b.names and not has_fresh_layer

    def _is_fresh(self, path: str) -> bool:
        return bool(self._fresh.covering(spellings([path])))

    def _tied_heads(self, links: Sequence[ModuleLink]) -> list[ModuleLink]:
        """A head that shares an embedding's table is, in Flax, that embedding's `attend`."""
        twins = {link.a: link.b for link in links}
        found = []
        for name, module in self._a.recording.modules.items():
            if name in twins or module.tied_to not in twins:
                continue
            if twin := self._b.find(f"{twins[module.tied_to]}.attend"):
                found.append(ModuleLink(name, twin))
        return found

    def _are_alike(self, name: str, twin: str) -> bool:
        """Whether two modules can do one job. An activation can share its place in a list with quite another layer."""
        ours, theirs = self._a.recording.module(name), self._b.recording.module(twin)
        if not theirs.kind:
            return True
        if theirs.has_weights and not ours.has_weights:
            return False
        if ("Dropout" in ours.kind) != ("Dropout" in theirs.kind):
            return False
        if not self._fresh.rules:
            return True
        inside_twin = [other for other in self._b.names if other.startswith(f"{twin}.")]
        return not any(self._is_fresh(other) for other in inside_twin)

    def _find(self, path: str) -> tuple[str | None, int]:
        """The module that `rename` and `stack` send a path to, unless it is fresh; and the number of stacks."""
        moved, positions, _ = self._moves.follow(path)
        twin = self._b.find(moved)
        if twin is None or self._is_fresh(twin):
            return None, len(positions)
        return twin, len(positions)

    def _layer_links(self, layers: Mapping[str, str]) -> Iterator[ModuleLink]:
        """Link the layers with weights. `layers` maps the name that the rules know each by to its name in the trace."""
        features = FeatureNumbering({file_name: self._a.width(name) for file_name, name in layers.items()})
        for edited, numbers in features.edited(self._rules).items():
            kind = self._a.recording.module(layers.get(edited, "")).kind
            for path, part, is_sure in self._twins(TracedLayer(edited, kind, numbers)):
                twin, stacks = self._find(path)
                if not twin:
                    continue
                for file_name, in_a, in_b in features.sources(part):
                    yield ModuleLink(layers[file_name], twin, stacks, is_sure, in_a, in_b, has_steps=not is_sure)

    def _twins(self, layer: TracedLayer) -> list[Twin]:
        """Where a layer's features go, before any move: by the first rule that takes it, or as inference would."""
        for rule in self._layer_rules:
            if (twins := rule.convert.twins(rule, layer, self)) is not None:
                return twins
        for kind in all_kinds():
            if (twins := kind.inferred_twins(layer, self)) is not None:
                return twins
        return [Twin(layer.name, layer.features)]

    def holds(self, path: str) -> bool:
        return self._b.has(self._moves.follow(path).path)

    def module_class(self, path: str) -> str | None:
        twin = self._find(path)[0]
        return None if twin is None else self._b.recording.module(twin).kind

    def output_shapes(self, path: str) -> list[tuple[int, ...]]:
        return self._b.output_shapes.get(self._find(path)[0] or "", [])


def _twins_within(layers: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    """Given layers' names, each with its Flax twin, the twins of the layers that each container holds."""
    found: dict[str, set[str]] = {}
    for name, twin in layers:
        for container in prefixes(name):
            found.setdefault(container, set()).add(twin)
    return found
