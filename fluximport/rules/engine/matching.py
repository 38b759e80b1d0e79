"""Running a rule list, stage by stage, to pair a checkpoint's tensors with a model's leaves."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from fluximport.errors import RuleError
from fluximport.rules.edits import Edit, StateDict
from fluximport.rules.engine.assembly import Assembly, Item
from fluximport.rules.engine.infer import Inference
from fluximport.rules.layers.layer_rule import Claim, Conversion, LayerRule, Module, Scope
from fluximport.rules.model import Model, Path, Slot, covers_place, linen_path
from fluximport.rules.moves import Fresh, Move, Positions, follow
from fluximport.rules.patterns import prefixes
from fluximport.rules.problems import Problems
from fluximport.rules.rule import Rule
from fluximport.rules.values import Misfit
from fluximport.tensors import LazyTensor
from fluximport.text import listing


def checked_rules(rules: object) -> list[Rule]:
    """The rules as a flat list."""
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable):
        raise RuleError(
            f"a {type(rules).__name__} is not a rule. Rules are a list such as [fx.linear('fc'), fx.norm('ln')], "
            "and a model goes in like=."
        )
    return [rule for item in rules for rule in checked_rules(item)]


class Matching:
    """The outcome of a rule list. It raises nothing: whatever is wrong is left in its attributes."""

    def __init__(
        self,
        tensors: Mapping[str, LazyTensor],
        rules: Sequence[Rule],
        model: Model | None,
        *,
        infer: bool,
        ties: Mapping[str, str],
    ) -> None:
        self.tensors, self.rules, self.model, self.infer, self.file_ties = tensors, rules, model, infer, ties
        self.problems = Problems()
        self.state = StateDict(tensors)
        self.fresh: set[Slot] = set()
        self.homeless: dict[str, str] = {}
        """For each entry that a rule claimed for a path that the model lacks, that path."""
        self._moves = [rule for rule in rules if isinstance(rule, Move)]
        self._fresh_rules = [rule for rule in rules if isinstance(rule, Fresh)]
        self._matched: set[Rule] = set()
        self._used: set[str] = set()
        self._troubled: set[Slot] = set()
        self._assembly = Assembly(self.problems, self.state.ties)

        self._edit()
        self._mark_fresh()
        self._claim()
        if infer:
            self._infer()
        self.leaves = self._assembly.leaves()
        self.must_agree = self._assembly.must_agree
        """Pairs of values that stand for one parameter, so that loading must find them equal."""
        self.unused = self._unused()
        self.idle_rules = [rule for rule in rules if rule not in self._matched]
        settled = self._assembly.items.keys() | self.fresh | self._troubled
        self.missing = [slot for slot in (model.slots if model else ()) if slot.required and slot not in settled]

    def tied_groups(self) -> list[list[str]]:
        """The checkpoint's names in groups that are one tensor: the same view of the file, or declared tied."""
        groups: dict[Hashable, list[str]] = {}
        for name, tensor in self.tensors.items():
            groups.setdefault(tensor.identity, []).append(name)
        group_of = {name: group for group in groups.values() for name in group}
        for name, source in self.state.ties:
            first, second = group_of.get(name), group_of.get(source)
            if first and second and first is not second and self.tensors[name].shape == self.tensors[source].shape:
                first += second
                group_of.update(dict.fromkeys(second, first))
                second.clear()
        return [group for group in groups.values() if group]

    def destination(self, name: str) -> str:
        """The path that an unused entry was bound for."""
        return self.homeless.get(name) or follow(name, self._moves)[0]

    def _edit(self) -> None:
        for name, source in self.file_ties.items():
            if name not in self.state.entries and source in self.state.entries:
                self.state.tie(name, source)
        for rule in self.rules:
            if isinstance(rule, Edit) and rule.edit(self.state, self.problems):
                self._matched.add(rule)

    def _mark_fresh(self) -> None:
        for rule in self._fresh_rules:
            if self.model is None:
                self.problems.add(f"{rule!r} keeps the initial values of like=, and none was given. Or use fx.skip.")
                continue
            for slot in self.model.slots:
                if any(covers_place(rule, place) for place in slot.places):
                    self.fresh.add(slot)
                    self._matched.add(rule)

    def _is_fresh(self, path: str) -> bool:
        # A rule that covers no leaf of the model is a typo, and must not swallow tensors.
        rules = (rule for rule in self._fresh_rules if rule in self._matched)
        return any(rule.covers(path) or rule.covers(".".join(linen_path(path))) for rule in rules)

    def _claim(self) -> None:
        scope = Scope(self.state.entries, set(), self.model, self.problems, self._moves)
        modules = self.state.modules()
        for rule in self.rules:
            if isinstance(rule, LayerRule):
                for name, captures in rule.pattern.select(scope.values if rule.matches_tensors else modules):
                    module = Module(scope, name, rule.to, captures)
                    self._convert(module, rule.convert, rule)
                    if module.took:
                        self._matched.add(rule)
        self._unclaimed = [name for name in scope.values if name not in scope.taken]

    def _infer(self) -> None:
        scopes: dict[Positions, Scope] = {}
        for name in self._unclaimed:
            path, positions = follow(name, self._moves, self._matched)
            scope = scopes.get(positions) or scopes.setdefault(
                positions, Scope({}, set(), self.model, self.problems, (), positions)
            )
            if self._is_fresh(path):
                self._used.add(name)
            elif path in scope.values:
                self._used.add(name)
                self._assembly.collide(path, [scope.values[path], self.state.entries[name]])
            else:
                scope.values[path] = self.state.entries[name]
        inference = Inference(mixed_layouts=any(rule.mixes_layouts for rule in self.rules))
        for scope in scopes.values():
            # Outer modules first, so that attention takes its projections before they pass for linear layers.
            modules = dict.fromkeys(prefix for path in scope.values for prefix in prefixes(path))
            for name in sorted(modules, key=len):
                self._convert(Module(scope, name), inference.convert, None)
            for path in scope.values:
                if path not in scope.taken and (claim := inference.convert_tensor(scope, path)):
                    self._used.update(claim.value.entries())
                    self._place(claim, scope, inferred=True)

    def _convert(self, module: Module, convert: Conversion, rule: Rule | None) -> None:
        try:
            claims = list(convert(module))
        except Misfit as misfit:
            claims = []
            self._report(module, rule, misfit)
        for name in module.took:
            self._used.update(module.scope.values[name].entries())
        for claim in claims:
            self._place(claim, module.scope, inferred=rule is None)

    def _report(self, module: Module, rule: Rule | None, misfit: Misfit) -> None:
        path = follow(module.target(layer="0", direction="forward"), module.scope.moves)[0]
        names = [name for taken in module.took for name in module.scope.values[taken].entries()]
        if self._is_fresh(path) or (names and self.state.optional.issuperset(names) and self._lacks(path)):
            return
        self.problems.misfit(rule or "inference", module.name, misfit)
        # The leaves that this leaves empty are not worth a second complaint.
        for top in self.model.find(path) if self.model else ():
            self._troubled.update(slot for node in top.walk() for slot in node.slots)

    def _lacks(self, path: str) -> bool:
        return self.model is None or not self.model.find(path)

    def _place(self, claim: Claim, scope: Scope, *, inferred: bool) -> None:
        path, positions = follow(claim.path, scope.moves, self._matched)
        key: Slot | Path
        if not path:
            self.problems.add(f"{claim.value.entries()[0]} is moved to the empty path, and a leaf needs a name.")
            return
        if self.model is None:
            key = place = (claim.collection, *linen_path(path))
        elif len(slots := self.model.slots_at(path, claim.collection)) == 1:
            key, place = slots[0]
            if key in self.fresh:
                is_covered = any(covers_place(rule, place) for rule in self._fresh_rules)
                if not is_covered and not self.state.optional.issuperset(claim.value.entries()):
                    self.problems.add(
                        f"{claim.value.entries()[0]} would be dropped, as the model shares {key.path} with a fresh "
                        f"layer. Narrow that fx.fresh to keep it, or add fx.fresh({path!r}) to drop it."
                    )
                return
        else:
            if slots:
                self._troubled.update(slot for slot, _ in slots)
                choices = listing([slot.path for slot, _ in slots])
                self.problems.add(f"{path} could be any of {choices}. Name one with to= or fx.rename.")
            elif not self._is_fresh(path):
                self.homeless.update(dict.fromkeys(claim.value.entries(), path))
            return
        self._assembly.items.setdefault(key, []).append(Item(place, scope.positions + positions, claim.value, inferred))

    def _unused(self) -> list[str]:
        used = self._used - self.homeless.keys()
        entries = self.state.entries
        pairs = [way for pair in self.state.ties for way in (pair, pair[::-1]) if way[0] in entries]
        # Ties form chains, so one that is used may vouch for another in the next round.
        while spares := {spare: twin for spare, twin in pairs if spare not in used and twin in used}:
            used.update(spares)
            self.must_agree += [(entries[spare], entries[twin]) for spare, twin in spares.items()]
        return [name for name in entries if name not in used and name not in self.state.optional]
