"""From recipes to a list of rules.

Take two blocks whose `qkv` is cut into the leaves `q`, `k` and `v` of one scanned layer. Then

1. `entries.py` gives an entry for each tensor and leaf, and the rule `stack("layers.{n}", "layers")`,
2. `blocks.py` would add a rule if the model kept the blocks in several places,
3. `edits.py` gives `split("h.0.qkv", ...)` and `split("h.1.qkv", ...)`,
4. `claims.py` gives `linear("h.0.q", to="layers.0.q")` and five more, with layouts from `notation.py`,
5. `captures.py` merges the blocks, into `split("h.{i}.qkv", ...)` and `linear("h.{i}.q", to="layers.{i}.q")`, and
6. `guards.py` adds rules that refuse a larger model, wherever the toy did not show what is right for one.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing import guards
from fluximport.discovery.writing.blocks import BlockWriter
from fluximport.discovery.writing.captures import Merger, NumberedName
from fluximport.discovery.writing.claims import ClaimLine, claim_lines, whole_layers
from fluximport.discovery.writing.derivations import derive_lines
from fluximport.discovery.writing.edits import Editor, skip_lines, tie_lines
from fluximport.discovery.writing.entries import LeafEntry, StackWriter, entries_for, path_of
from fluximport.discovery.writing.lines import Line, NameAt
from fluximport.discovery.writing.sizes import SizeNames
from fluximport.errors import Problem
from fluximport.patterns import join, prefixes
from fluximport.rules.building import build
from fluximport.rules.layers.norm import COUNTER
from fluximport.rules.model import Model, Slot
from fluximport.rules.moves import Moves
from fluximport.rules.sizes import ModelSize


class Style(Enum):
    """Each is plainer than the one before, for when the rules of that one do not give the weights that were found."""

    IDIOMATIC = auto()
    """A layer's own rule where there is one, with patterns, and with sizes that follow the model."""
    STEPS = auto()
    """Steps for every tensor, with this model's sizes."""
    LITERAL = auto()
    """The same with no patterns."""


@dataclass(frozen=True)
class Findings:
    """What the rules are to say."""

    recipes: Mapping[ModelWeight, Recipe]
    skipped: Sequence[str] = ()
    """The tensors to leave out."""
    fresh: Sequence[Slot] = ()
    """The leaves that need a rule to keep their own values."""
    questioned: Sequence[Problem] = ()
    """The layouts that an import would ask about, and that the values have confirmed."""


class RuleLines(NamedTuple):
    lines: list[Line]
    variables: Mapping[str, ModelSize]
    """The sizes that the lines refer to by name."""


class _TensorUses(NamedTuple):
    """The names of the inventory's tensors, by what becomes of them."""

    used: set[str]
    parts: set[str]
    """Those that a used tensor is merged or derived from."""
    skipped: list[str]
    kept: set[str]


@dataclass
class _Sections:
    """The lines of a rule list by kind, in the order that they stand in."""

    guards: list[Line] = field(default_factory=list)
    merges: list[Line] = field(default_factory=list)
    skips: list[Line] = field(default_factory=list)
    ties: list[Line] = field(default_factory=list)
    edits: list[Line] = field(default_factory=list)
    consents: list[Line] = field(default_factory=list)
    claims: list[Line] = field(default_factory=list)
    renames: list[Line] = field(default_factory=list)
    stacks: list[Line] = field(default_factory=list)
    fresh: list[Line] = field(default_factory=list)

    def lines(self) -> list[Line]:
        return [line for section in vars(self).values() for line in section]


def write_lines(
    findings: Findings, inventory: Inventory, model: Model, graph: UnrolledGraph, style: Style
) -> RuleLines:
    is_idiomatic = style is Style.IDIOMATIC
    paths = {path_of(slot) for slot in model.slots if slot.places}
    size_names = SizeNames(findings.recipes, inventory, model, graph, is_on=is_idiomatic)
    entries = entries_for(findings.recipes, size_names, every_size=not is_idiomatic)
    stacks = StackWriter(entries, paths, graph)
    blocks = BlockWriter(entries if is_idiomatic else [], stacks, model, graph)
    claims, editor = _claims(entries, inventory, model, size_names, is_idiomatic=is_idiomatic)

    tensors = _tensor_uses(findings, claims, inventory)
    sections = _Sections(
        merges=_weight_norms(inventory, tensors.used),
        skips=skip_lines(tensors.skipped, tensors.kept),
        ties=list(tie_lines(inventory, tensors.used | tensors.parts | inventory.given.claimed)),
        edits=[*derive_lines(inventory, tensors.used), *editor.lines(set(tensors.skipped))],
        consents=_consents(findings.questioned),
        claims=[claim.line for claim in claims],
        renames=blocks.lines,
        stacks=stacks.lines,
        fresh=_fresh_lines(findings.fresh, model),
    )
    sections.guards = guards.shape_guards(claims, editor, inventory, size_names)

    if style is not Style.LITERAL:
        merger = Merger(inventory.tensors.keys(), paths, blocks.offsets, [*stacks.numbered, *blocks.places])
        claimed = {entry.name or entry.first_tensor for entry in entries}
        _merge(sections, merger, claimed, tensors.kept, paths)
        sections.guards += guards.depth_guards(merger.irregular, blocks.unordered, inventory.tensors)
    moves = Moves([*inventory.given.rules, *(build(line.call) for line in sections.stacks)])
    sections.guards += guards.head_size_guards(entries, editor, model) + guards.inference_guards(entries, moves, model)
    sections.guards += guards.mesh_guards(entries, inventory, size_names)
    return RuleLines(sections.lines(), size_names.variables)


def _claims(
    entries: Sequence[LeafEntry], inventory: Inventory, model: Model, size_names: SizeNames, *, is_idiomatic: bool
) -> tuple[list[ClaimLine], Editor]:
    """The claims in the order of the entries, and the editor that named their tensors."""
    whole = list(whole_layers(entries)) if is_idiomatic else []
    in_whole_layers = {entry for claim in whole for entry in claim.entries}
    rest = [entry for entry in entries if entry not in in_whole_layers]
    editor = Editor(rest, inventory.tensors.keys(), size_names, every_size=not is_idiomatic)
    claims = [*whole, *claim_lines(rest, model, is_idiomatic=is_idiomatic)]
    position = {entry: at for at, entry in enumerate(entries)}
    return sorted(claims, key=lambda claim: position[claim.entries[0]]), editor


def _merge(sections: _Sections, merger: Merger, claimed: Set[str], kept: Set[str], paths: Set[str]) -> None:
    """Give the lines patterns. Each kind is told which names its patterns must not catch by accident."""
    modules = _with_modules(claimed | kept)
    sections.claims = merger.claims(sections.claims, _with_modules(claimed))
    sections.guards = merger.edits(sections.guards, kept)
    # A weight norm's rule passes over a module that has none.
    sections.merges = merger.edits(sections.merges, set())
    sections.ties = merger.edits(sections.ties, kept)
    sections.skips = merger.edits(sections.skips, _with_prefixes(kept))
    sections.edits = merger.edits(sections.edits, modules)
    sections.consents = merger.edits(sections.consents, modules)
    sections.stacks = merger.moves(sections.stacks, set())
    sections.fresh = merger.moves(sections.fresh, paths)


def _with_modules(tensors: Set[str]) -> set[str]:
    """The tensors, and the modules that hold them directly."""
    return {*tensors, *(name.rpartition(".")[0] for name in tensors)}


def _with_prefixes(names: Set[str]) -> set[str]:
    return {*names, *(prefix for name in names for prefix in prefixes(name))}


def _tensor_uses(findings: Findings, claims: Iterable[ClaimLine], inventory: Inventory) -> _TensorUses:
    tensors = inventory.tensors
    used = {name for recipe in findings.recipes.values() for name in names_in(recipe.source)}
    parts = {part for name in used for part in tensors[name].parts}
    # `fx.batch_norm` accounts for PyTorch's count of batches, so that needs no `skip`.
    counters = {join(claim.line.names[0], COUNTER) for claim in claims if claim.line.function == "batch_norm"}
    skipped = [name for name in findings.skipped if name not in counters]
    return _TensorUses(used, parts, skipped, _kept(inventory, skipped, used))


def _kept(inventory: Inventory, skipped: Sequence[str], used: Set[str]) -> set[str]:
    """All the tensors but those that are skipped, and those that no rule will make from others."""
    never_merged = {inventory.tensors[name].whole for name in skipped}
    never_derived = {name for name, tensor in inventory.tensors.items() if tensor.derived and name not in used}
    return inventory.tensors.keys() - skipped - never_merged - never_derived


def _weight_norms(inventory: Inventory, used: Set[str]) -> list[Line]:
    return [Line("weight_norm", (module,)) for name, module in inventory.weight_norms.items() if name in used]


def _fresh_lines(slots: Sequence[Slot], model: Model) -> list[Line]:
    """Where other blocks fill the same leaf, the rule goes by whether the model uses it, and so fits any depth."""
    fresh = set(slots)
    filled = {NumberedName.of(path_of(slot)).texts for slot in model.slots if slot.places and slot not in fresh}
    lines = []
    for slot in slots:
        name = NumberedName.of(path_of(slot))
        if name.texts in filled and _are_all_unused(name, fresh, model):
            lines.append(Line("fresh", ("*".join(name.texts),), options={"if_unused": True}))
        else:
            lines.append(Line("fresh", (path_of(slot),)))
    return list({line.names: line for line in lines}.values())


def _are_all_unused(name: NumberedName, fresh: Set[Slot], model: Model) -> bool:
    """Whether, of the leaves whose paths differ only in numbers, the fresh ones are just those that are unused."""
    uses = model.flow.uses if model.flow else {}
    alike = (slot for slot in model.slots if slot.places and NumberedName.of(path_of(slot)).texts == name.texts)
    return all((slot in fresh) == (slot not in uses) for slot in alike)


def _consents(questioned: Iterable[Problem]) -> list[Line]:
    """An edit with no steps says that a tensor's order is right as the other rules have it."""
    tensors: dict[str, dict[str, list[object]]] = {}
    for problem in questioned:
        for module in problem.facts["modules"]:
            tensors.setdefault(module, {}).update({tensor: [] for tensor in problem.facts["tensors"]})
    return [Line("edit", (module,), (NameAt(0), steps)) for module, steps in tensors.items()]
