"""From recipes to a list of rules.

Take two blocks whose `qkv` is cut into the leaves `q`, `k` and `v` of one scanned layer. Then

1. `entries.py` gives an entry for each tensor and leaf, and the rule `stack("layers.{n}", "layers")`,
2. `edits.py` gives `split("h.0.qkv", ...)` and `split("h.1.qkv", ...)`,
3. `claims.py` gives `linear("h.0.q", to="layers.0.q")` and five more, and
4. `captures.py` merges the blocks, into `split("h.{i}.qkv", ...)` and `linear("h.{i}.q", to="layers.{i}.q")`.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.captures import Merger
from fluximport.discovery.writing.claims import claim_lines, whole_layers
from fluximport.discovery.writing.edits import Editor, skip_lines, tie_lines
from fluximport.discovery.writing.entries import Entry, entries_for, stack_lines
from fluximport.discovery.writing.lines import Line, Name
from fluximport.errors import Problem
from fluximport.patterns import Pattern, join
from fluximport.rules.layers.norm import COUNTER
from fluximport.rules.model import Model, Slot
from fluximport.rules.moves import dotted


class Style(Enum):
    """Each is plainer than the one before, for when the rules of that one do not give the weights that were found."""

    IDIOMATIC = auto()
    STEPS = auto()
    LITERAL = auto()


@dataclass(frozen=True)
class Contents:
    """What the rules are to say."""

    recipes: Mapping[ModelWeight, Recipe]
    skipped: Sequence[str] = ()
    """The tensors to leave out."""
    fresh: Sequence[Slot] = ()
    """The leaves that need a rule to keep their own values."""
    questioned: Sequence[Problem] = ()
    """The layouts that an import would ask about, and that the values have confirmed."""


def write_lines(contents: Contents, inventory: Inventory, model: Model, style: Style) -> list[Line]:
    paths = [_path_of(slot) for slot in model.slots if slot.places]
    entries = entries_for(contents.recipes, inventory)
    stacks = stack_lines(entries, paths)

    is_idiomatic = style is Style.IDIOMATIC
    whole = list(whole_layers(entries)) if is_idiomatic else []
    in_whole_layers = {entry for _, members in whole for entry in members}
    rest = [entry for entry in entries if entry not in in_whole_layers]
    editor = Editor(rest, inventory.tensors.keys(), every_size=not is_idiomatic)
    claimed = [*whole, *claim_lines(rest, model, is_idiomatic=is_idiomatic)]
    position = {entry: at for at, entry in enumerate(entries)}
    claims = [line for line, members in sorted(claimed, key=lambda pair: position[pair[1][0]])]

    used = {name for recipe in contents.recipes.values() for name in names_in(recipe.source)}
    # `fx.batch_norm` accounts for PyTorch's count of batches.
    counters = {join(line.names[0], COUNTER) for line in claims if line.function == "batch_norm"}
    skipped = [name for name in contents.skipped if name not in counters]
    kept = inventory.tensors.keys() - set(skipped) - _merged_from(skipped, inventory)
    skips = skip_lines(skipped, kept)
    merges = [Line("weight_norm", (module,)) for name, module in inventory.weight_norms.items() if name in used]
    ties = list(tie_lines(inventory, used | inventory.given.claimed))
    edits = editor.lines(set(skipped))
    consents = _consents(contents.questioned)
    fresh = [Line("fresh", (_path_of(slot),)) for slot in contents.fresh]

    with_sizes = [entry for line, members in claimed if line.comment for entry in members]
    if any(line.comment for line in edits):
        with_sizes += rest
    guards = _head_guards(with_sizes, contents.recipes, model)

    if style is not Style.LITERAL:
        merger = Merger(paths)
        claims = _each_reaching_its_own(merger.merge(claims, are_claims=True))
        skips = _reaching_nothing_kept(merger.merge(skips), kept)
        merges, ties, edits, consents, stacks, fresh = (
            _general(merger.merge(lines)) for lines in (merges, ties, edits, consents, stacks, fresh)
        )
    return [*guards, *merges, *skips, *ties, *edits, *consents, *claims, *stacks, *fresh]


def _path_of(slot: Slot) -> str:
    return dotted(".".join(slot.places[0]))


def _merged_from(names: Iterable[str], inventory: Inventory) -> set[str]:
    return {inventory.tensors[name].whole for name in names}


def _consents(questioned: Iterable[Problem]) -> list[Line]:
    """An edit with no steps says that a tensor's order is right as the other rules have it."""
    tensors: dict[str, dict[str, list[object]]] = {}
    for problem in questioned:
        for module in problem.facts["modules"]:
            tensors.setdefault(module, {}).update({tensor: [] for tensor in problem.facts["tensors"]})
    return [Line("edit", (module,), (Name(0), steps)) for module, steps in tensors.items()]


def _head_guards(with_sizes: Iterable[Entry], weights: Iterable[ModelWeight], model: Model) -> list[Line]:
    """`with_sizes` are the entries whose rules hold a number that no shape supplies."""
    matrices = [entry.weight.leader or entry.weight for entry in with_sizes]
    if model.flow is None or not any(weight.is_attention for weight in matrices):
        return []
    sizes = {weight.head for weight in weights if weight.head in model.flow.head_sizes}
    return [Line("expect_head_size", (), (size,)) for size in sorted(sizes)]


Merged = Sequence[tuple[Line, list[Line]]]
"""Lines with patterns, each with the lines that it stands for."""


def _general(merged: Merged) -> list[Line]:
    return list({line.call.text(): line for line, _ in merged}.values())


def _reaching_nothing_kept(skips: Merged, kept: Set[str]) -> list[Line]:
    lines = []
    for general, members in skips:
        pattern = Pattern(general.names[0])
        lines += members if any(pattern.match_start(name) for name in kept) else [general]
    return lines


def _each_reaching_its_own(claims: Merged) -> list[Line]:
    """The first claim on a tensor wins, so a module that an earlier pattern would catch gets its rule before all."""
    exceptions, lines = [], []
    patterns: list[tuple[Pattern, set[str]]] = []

    def is_caught(name: str) -> bool:
        return any(name not in own and pattern.match(name) is not None for pattern, own in patterns)

    for general, members in claims:
        caught = [line for line in members if is_caught(line.names[0])]
        exceptions += caught
        if len(caught) < len(members):
            lines.append(general)
            patterns.append((Pattern(general.names[0]), {line.names[0] for line in members}))
    return exceptions + lines
