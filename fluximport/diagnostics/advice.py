"""Advice about a single problem. A rule is offered only once it has been tried on the tensors in question."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property

from fluximport.diagnostics.near_names import NearNames
from fluximport.diagnostics.shapes import DISCOVERY_HINT, ShapeAdvice, fills
from fluximport.errors import Problem
from fluximport.patterns import is_plain, join, prefixes
from fluximport.rules import Rule
from fluximport.rules.calls import Call
from fluximport.rules.edits import tie
from fluximport.rules.engine.matching import Leaf, Matching
from fluximport.rules.layers.attention import MultiHeadAttention
from fluximport.rules.model import spellings
from fluximport.rules.moves import fresh
from fluximport.tensors.shapes import Shape
from fluximport.text import format_shape, listing

_MOST_TIES = 3
_GUESS_FROM_NAMES = "That is a guess from the names, which fx.discover_rules can check."


def _one_of(rules: Sequence[Rule]) -> str:
    return " or ".join(dict.fromkeys(rule.call.advice() for rule in rules))


class Advice:
    """What to do about each problem of one matching."""

    def __init__(self, matching: Matching, *, is_export: bool) -> None:
        self._matching = matching
        self._is_export = is_export
        self._near = NearNames(matching)
        self._shapes = ShapeAdvice(matching, is_export=is_export)

    def about(self, problem: Problem) -> str:
        """Text to follow the problem's own words, or none."""
        if problem.kind == "shape" and problem.target in self._leaves:
            leaf = self._leaves[problem.target]
            value = next(value for value in (leaf.value, *leaf.twins) if value.entries()[0] == problem.source)
            return f" {self._shapes.about(leaf._replace(value=value), problem.facts['wanted'])}"
        if problem.kind == "unused" and problem.source is not None:
            bound = f": it is bound for {problem.target}, which the model lacks" if problem.target else ""
            advice = self._unused(problem.source)
            return f"{bound}. {advice}" if advice else bound
        if problem.kind == "missing" and (rules := self._ties.get(problem.target or "")):
            doubt = f" {DISCOVERY_HINT}" if len(rules) > 1 else ""
            return f". If it is tied to the embedding, add {_one_of(rules)}.{doubt}"
        return ""

    def kept_heads(self) -> list[Problem]:
        """The missing leaves that may be tied to a table, and so must not keep their initial values unasked."""
        modules = {slot.path: ".".join(slot.places[0][:-1]) for slot in self._matching.missing}
        problems = []
        for path, rules in self._ties.items():
            offers = {"fix": _one_of(rules), "otherwise": fresh(modules[path]).call.advice()}
            problems.append(Problem("kept_head", target=path, facts=offers))
        return problems

    @cached_property
    def _tables(self) -> dict[Shape, list[Leaf]]:
        """The embeddings that are imported, by their shapes."""
        tables: dict[Shape, list[Leaf]] = {}
        for leaf in self._matching.embeddings():
            tables.setdefault(leaf.value.shape, []).append(leaf)
        return tables

    @cached_property
    def _ties(self) -> dict[str, list[Rule]]:
        """For each missing head that an embedding would fill: a rule for each embedding that it may be tied to."""
        request = self._matching.request
        found: dict[str, list[Rule]] = {}
        if self._is_export or not self._tables:
            return found
        counts = Counter(slot.shape for slot in self._matching.missing)
        for slot in self._matching.missing:
            tables = self._tables.get(slot.shape[::-1]) or self._tables.get(slot.shape)
            module = spellings(slot.places[0][:-1])[0]
            # A numbered layer is a head only if no other block lacks its like.
            is_in_block = any(map(str.isdigit, module)) and counts[slot.shape] > 1
            if not tables or is_in_block or len(found) == _MOST_TIES:
                continue
            for table in tables[-_MOST_TIES:]:
                source = table.value.entries()[0]
                if is_plain(module) and is_plain(source):
                    rule = tie(join(module, "weight"), source)
                    if fills(self._matching, table._replace(slot=slot), [*request.rules, rule]):
                        found.setdefault(slot.path, []).append(rule)
        return found

    def _unused(self, name: str) -> str | None:
        request, destination = self._matching.request, self._matching.destination(name)
        if twin := self._used.get(self._matching.state.entries[name].tensor.identity):
            return f"It is tied to {twin}: say so with {Call.of('tie', name, twin).advice()}."
        if request.model is None:
            return None
        parent = destination.rpartition(".")[0]
        if name.endswith("weight") and any(
            isinstance(request.model.layer_at(p), MultiHeadAttention) for p in prefixes(parent)
        ):
            return "The model has an attention layer here: name its projections in fx.attention."
        is_unclaimed_weight = name.endswith("weight") and name not in self._matching.unplaced
        if is_unclaimed_weight and not request.infer and request.model.find(parent):
            return "No rule claims it, and rules are inferred only where like= is an fx.blueprint or a module."
        slots = self._near.missing_leaves(name)
        if len(slots) == 1:
            return f"Did you mean {slots[0].path} {format_shape(slots[0].shape)}? {_GUESS_FROM_NAMES}"
        if slots:
            return f"It fits each of {listing([slot.path for slot in slots], 4)}. {DISCOVERY_HINT}"
        return self._spare_head(name)

    def _spare_head(self, name: str) -> str | None:
        """Advice for an unused tensor of an embedding's shape, which is probably a head that the model ties."""
        tables = self._tables.get(self._matching.state.entries[name].shape)
        if not tables or not is_plain(name) or not is_plain(table := tables[0].value.entries()[0]):
            return None
        return (
            f"If the model uses its embedding as this head, add {tie(name, table).call.advice()}. "
            "That checks that the two are equal, where dropping a head that differs would give another model."
        )

    @cached_property
    def _leaves(self) -> dict[str, Leaf]:
        return {leaf.path: leaf for leaf in self._matching.leaves}

    @cached_property
    def _used(self) -> dict[Hashable, str]:
        unused = set(self._matching.unused)
        return {
            value.tensor.identity: name for name, value in self._matching.state.entries.items() if name not in unused
        }
