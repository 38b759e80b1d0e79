"""The whole rule file."""

import textwrap
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from enum import Enum, auto
from typing import Any, NamedTuple

from fluximport.discovery.cells import Cell
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Recipe, names_in
from fluximport.discovery.writing.captures import Merger
from fluximport.discovery.writing.claims import claim_lines, whole_layers
from fluximport.discovery.writing.edits import Editor, skip_lines, tie_lines, unused_names
from fluximport.discovery.writing.entries import Entry, entries_for, path_of, stack_lines
from fluximport.discovery.writing.lines import Line
from fluximport.patterns import Pattern, join
from fluximport.rules import Rule
from fluximport.rules.layers.norm import COUNTER
from fluximport.rules.model import Model
from fluximport.rules.moves import dotted

HEADING = '"""Rules found by fluximport from the values in a trace."""\n'
_UNPROVEN = "# These rules are not proven, and may be incomplete. The report that came with them says why.\n"


class Style(Enum):
    """Each is plainer than the one before, for when the rules of that one do not give the weights that were found."""

    IDIOMATIC = auto()
    STEPS = auto()
    LITERAL = auto()


class RuleFile(NamedTuple):
    lines: list[Line]
    skipped: list[str]
    """The tensors that fill nothing."""
    unfilled: list[Cell]
    """The weights that keep their initial values."""

    def text(self, is_proven: bool = True) -> str:
        rows, said = [], ""
        for line in self.lines:
            rows += [f"    # {line.comment}\n"] if line.comment not in ("", said) else []
            rows.append(textwrap.indent(f"{line.text(width=115)},\n", "    "))
            said = line.comment
        return f"{HEADING}\nimport fluximport as fx\n\n{'' if is_proven else _UNPROVEN}RULES = [\n{''.join(rows)}]\n"

    def rules(self) -> list[Rule]:
        """What the text defines. It holds names only as escaped literals, so running it runs nothing of the file's."""
        defined: dict[str, Any] = {}
        exec(compile(self.text(), "<discovered rules>", "exec"), defined)
        return list(defined["RULES"])


def write_rules(
    recipes: Mapping[Cell, Recipe],
    inventory: Inventory,
    model: Model,
    style: Style,
    *,
    is_complete: bool,
    fresh: Container[str | None] = (),
    spelled_out: Set[str] = frozenset(),
) -> RuleFile:
    """Only a complete search shows that the other tensors are to be skipped.

    `fresh` has the paths of leaves that need a rule to keep their own values. The tensors and modules in `spelled_out`
    get explicit steps.
    """
    paths = [dotted(".".join(slot.places[0])) for slot in model.slots if slot.places]
    entries = entries_for(recipes)
    stacks = stack_lines(entries, paths)
    spelled = {
        e for e in entries if any(n in spelled_out or n.rpartition(".")[0] in spelled_out for n in names_in(e.source))
    }
    whole = [pair for pair in whole_layers(entries) if style is Style.IDIOMATIC and spelled.isdisjoint(pair[1])]
    covered = {entry for _, members in whole for entry in members}
    rest = [entry for entry in entries if entry not in covered]
    editor = Editor(rest, inventory.tensors.keys(), every_size=style is not Style.IDIOMATIC)
    position = {entry: at for at, entry in enumerate(entries)}
    spelled.update(
        e
        for e in rest
        if style is not Style.IDIOMATIC or not spelled_out.isdisjoint([e.name, e.name.rpartition(".")[0]])
    )
    found = [*whole, *claim_lines(rest, model, spelled, every_size=style is not Style.IDIOMATIC)]
    claims = [line for line, _ in sorted(found, key=lambda pair: position[pair[1][0]])]

    used = {name for recipe in recipes.values() for name in names_in(recipe.source)}
    counters = {join(line.names[0], COUNTER) for line in claims if line.function == "batch_norm"}
    unused = [name for name in unused_names(inventory, used) if is_complete and name not in counters]
    unfilled = [cell for cell, recipe in recipes.items() if recipe.source is None and cell.slot.path in fresh]
    kept = inventory.tensors.keys() - set(unused)
    merged = [Line("weight_norm", (module,)) for module in inventory.weight_norms]
    edits = editor.lines(set(unused))
    kept_own = [Line("fresh", (path,)) for path in dict.fromkeys(".".join(path_of(cell)) for cell in unfilled)]
    skips, ties = skip_lines(unused, kept), list(tie_lines(inventory, used))
    sized = [entry for line, members in found if line.comment for entry in members]
    guards = _head_guards(sized + rest * any(line.comment for line in edits), recipes, model)
    if style is Style.LITERAL:
        return RuleFile([*guards, *merged, *skips, *ties, *edits, *claims, *stacks, *kept_own], unused, unfilled)

    merger = Merger(paths)
    claims = _each_reaching_its_own(merger.merge(claims, are_claims=True))
    skips = [
        line
        for general, members in merger.merge(skips)
        for line in (members if any(map(Pattern(general.names[0]).match_start, kept)) else [general])
    ]
    merged, ties, edits, stacks, kept_own = (
        _general(merger.merge(lines)) for lines in (merged, ties, edits, stacks, kept_own)
    )
    return RuleFile([*guards, *merged, *skips, *ties, *edits, *claims, *stacks, *kept_own], unused, unfilled)


def _head_guards(sized: Iterable[Entry], cells: Iterable[Cell], model: Model) -> list[Line]:
    """`sized` are the entries whose rules hold a number that no shape supplies."""
    matrices = [entry.notation.cell.leader or entry.notation.cell for entry in sized]
    if model.flow is None or not any(cell.is_attention for cell in matrices):
        return []
    sizes = {cell.head for cell in cells if cell.head in model.flow.head_sizes}
    return [Line("expect_head_size", (), (size,)) for size in sorted(sizes)]


def _general(merged: Iterable[tuple[Line, list[Line]]]) -> list[Line]:
    return list({line.text(): line for line, _ in merged}.values())


def _each_reaching_its_own(merged: Sequence[tuple[Line, list[Line]]]) -> list[Line]:
    """The first claim on a tensor wins, so a module that an earlier pattern would catch gets its rule before all."""
    first, lines = [], []
    patterns: list[tuple[Pattern, set[str]]] = []
    for general, members in merged:
        caught = [
            line
            for line in members
            if any(line.names[0] not in own and pattern.match(line.names[0]) is not None for pattern, own in patterns)
        ]
        first += caught
        if len(caught) < len(members):
            lines.append(general)
            patterns.append((Pattern(general.names[0]), {line.names[0] for line in members}))
    return first + lines
