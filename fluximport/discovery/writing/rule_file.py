"""The rule file: the plainest-reading rules that give the weights which the search found, and their text.

Discovery never runs the text. `Draft.rules` builds the rules from the same calls that `Draft.text` prints.
"""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.recipes import Recipe, Source, names_in
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.lines import Line
from fluximport.discovery.writing.rule_list import Findings, Style, write_lines
from fluximport.loading.importer import match
from fluximport.rules import Rule
from fluximport.rules.building import build
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.sizes import ModelSize
from fluximport.rules.values import Value
from fluximport.targets import Target
from fluximport.text import printable

# Wide enough for any rounding. A wrong layout is off by the size of the values themselves.
_ROUNDING = 1e-2
_SAMPLES = 10_000
_WIDTH = 115
_ABOUT_SIZES = "# An import reads this from the blueprint. Without one, the default serves a file with these shapes."


@dataclass(frozen=True)
class Draft:
    """A rule list: the user's own rules, and then those that were found."""

    given: Sequence[Rule]
    lines: Sequence[Line]
    variables: Mapping[str, ModelSize] = field(default_factory=dict)
    """The sizes that the lines refer to by name."""
    fresh: Sequence[Slot] = ()
    """The leaves that the lines leave at their initial values."""

    def rules(self) -> list[Rule]:
        return [*self.given, *(build(line.call) for line in self.lines)]

    def text(self) -> str:
        """Python that defines `RULES`, given the names `fx` and `np`."""
        definitions = [f"{name} = {size.call.text(_WIDTH - len(name))}" for name, size in self.variables.items()]
        rows = [textwrap.indent(row, "    ") for row in (*self._given_rows(), *self._found_rows())]
        heading = [_ABOUT_SIZES, *definitions, ""] if definitions else []
        return "\n".join([*heading, "RULES = [", *rows, "]"])

    def _given_rows(self) -> Iterator[str]:
        for rule in self.given:
            if rule.call.holds_function:
                # An undefined name stops the file from loading. Without the rule, an import might guess a layout.
                yield f"# This rule of yours holds a function, so copy it here: {printable(repr(rule))}"
                yield "YOUR_RULE,"
            else:
                yield f"{rule.call.text(_WIDTH)},"

    def _found_rows(self) -> Iterator[str]:
        last_comment = ""
        for line in self.lines:
            if line.comment not in ("", last_comment):
                yield f"# {line.comment}"
            yield f"{line.call.text(_WIDTH)},"
            last_comment = line.comment


def best_draft(findings: Findings, checkpoint: Checkpoint, target: Target, evaluator: Evaluator) -> Draft | None:
    """The draft in the first style that an import accepts and that gives what was found, or None if none does."""
    for style in Style:
        draft = plain_draft(replace(findings, fresh=()), target, evaluator, style)
        matching = match(checkpoint, draft.rules(), target)
        # The engine says which layouts it questions, and which leaves it cannot fill. Some rules fill in zeros.
        questioned = [problem for problem in matching.errors if "modules" in problem.facts]
        fresh = [slot for slot in findings.fresh if slot in matching.missing]
        if questioned or fresh:
            draft = plain_draft(replace(findings, fresh=fresh, questioned=questioned), target, evaluator, style)
            matching = match(checkpoint, draft.rules(), target)
        if not matching.errors and _gives_what_was_found(matching, findings.recipes, evaluator):
            # The user's own rules may do the work of some lines already, as a `stack` does.
            idle = set(matching.unmatched_rules)
            return replace(draft, lines=[line for line in draft.lines if build(line.call) not in idle])
    return None


def plain_draft(findings: Findings, target: Target, evaluator: Evaluator, style: Style = Style.IDIOMATIC) -> Draft:
    """A draft that nothing has checked."""
    inventory = evaluator.inventory
    lines, variables = write_lines(findings, inventory, target.model, evaluator.graph, style)
    return Draft(inventory.given.rules, lines, variables, findings.fresh)


def _gives_what_was_found(matching: Matching, recipes: Mapping[ModelWeight, Recipe], evaluator: Evaluator) -> bool:
    values = {leaf.slot: leaf.value for leaf in matching.leaves}
    compared = set()
    for weight, recipe in recipes.items():
        if recipe.source is None:
            continue
        value = values.get(weight.slot)
        if value is None or not _takes_tensors_of(recipe.source, value, matching, evaluator.inventory):
            return False
        # One block stands for all that are filled alike, which saves reading a large model once more.
        kind = (weight.place, recipe.layout, *(piece.treatment for piece in recipe.source.pieces()))
        if kind not in compared and not _has_values_of(recipe, weight, value, evaluator):
            return False
        compared.add(kind)
    return True


def _takes_tensors_of(source: Source, value: Value, matching: Matching, inventory: Inventory) -> bool:
    """Whether the value is made from the source's tensors. Tied and merged ones go by other names, and so pass."""
    names = set(names_in(source))
    have_own_names = all(name in matching.tensors and inventory.tensors[name].original == name for name in names)
    if not have_own_names or not names.isdisjoint(matching.state.tied_sources):
        return True
    return names <= set(value.sources())


def _has_values_of(recipe: Recipe, weight: ModelWeight, value: Value, evaluator: Evaluator) -> bool:
    box = [slice(span.start, span.stop) for span in weight.box]
    imported = value.tensor.region(box).astype(np.float32).read()
    found = evaluator.make(weight, recipe)
    evaluator.forget()
    # An odd step meets every column of a matrix whose width is a power of two.
    sample = slice(None, None, found.size // _SAMPLES | 1)
    ours, theirs = imported.flat[sample], found.flat[sample].astype(np.float32)
    return bool(np.allclose(ours, theirs, _ROUNDING, _ROUNDING * np.nanmean(np.abs(theirs)), equal_nan=True))
