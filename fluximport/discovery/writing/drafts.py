"""Choosing the plainest-reading rules that an import accepts, and that give the weights which the search found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.writing.calls import build
from fluximport.discovery.writing.lines import Line
from fluximport.discovery.writing.rule_file import Contents, Style, write_lines
from fluximport.loading.importer import match
from fluximport.rules import Rule
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.targets import Target

# Wide enough for any rounding. A wrong layout is off by the size of the values themselves.
_ROUNDING = 1e-2
_SAMPLES = 10_000


@dataclass(frozen=True)
class Draft:
    """A rule list: the user's own rules, and then those that were found."""

    given: Sequence[Rule]
    lines: Sequence[Line]
    fresh: Sequence[Slot] = ()
    """The leaves that the lines leave at their initial values."""

    def rules(self) -> list[Rule]:
        return [*self.given, *(build(line.call) for line in self.lines)]


def best_draft(contents: Contents, checkpoint: Checkpoint, target: Target, evaluator: Evaluator) -> Draft | None:
    """The draft in the first style that works, or None if none does."""
    for style in Style:
        draft = plain_draft(replace(contents, fresh=()), target, evaluator, style)
        matching = match(checkpoint, draft.rules(), target)
        # The engine says which layouts it questions, and which leaves it cannot fill. Some rules fill in zeros.
        questioned = [problem for problem in matching.errors if "modules" in problem.facts]
        fresh = [slot for slot in contents.fresh if slot in matching.missing]
        if questioned or fresh:
            draft = plain_draft(replace(contents, fresh=fresh, questioned=questioned), target, evaluator, style)
            matching = match(checkpoint, draft.rules(), target)
        if not matching.errors and _gives_what_was_found(matching, contents, evaluator):
            # The user's own rules may do the work of some lines already, as a `stack` does.
            idle = {repr(rule) for rule in matching.unmatched_rules}
            return replace(draft, lines=[line for line in draft.lines if repr(build(line.call)) not in idle])
    return None


def plain_draft(contents: Contents, target: Target, evaluator: Evaluator, style: Style = Style.IDIOMATIC) -> Draft:
    """A draft that nothing has checked."""
    inventory = evaluator.inventory
    return Draft(inventory.given.rules, write_lines(contents, inventory, target.model, style), contents.fresh)


def _gives_what_was_found(matching: Matching, contents: Contents, evaluator: Evaluator) -> bool:
    values = {leaf.slot: leaf.value for leaf in matching.leaves}
    compared = set()
    for weight, recipe in contents.recipes.items():
        if recipe.source is None:
            continue
        if weight.slot not in values:
            return False
        names = {piece.name for piece in recipe.source.pieces()}
        tensors = [evaluator.inventory.tensors[name] for name in names]
        if all(tensor.name in matching.tensors and tensor.original == tensor.name for tensor in tensors):
            is_tied = not names.isdisjoint(matching.state.tied_sources)
            if not is_tied and not names <= set(values[weight.slot].sources()):
                return False
        # One block stands for all that are filled alike, which saves reading a large model once more.
        kind = (weight.place, recipe.layout, *(p.treatment for p in recipe.source.pieces()))
        if kind in compared:
            continue
        compared.add(kind)
        box = [slice(span.start, span.stop) for span in weight.box]
        imported = values[weight.slot].tensor.region(box).astype(np.float32).read()
        found = evaluator.make(weight, recipe)
        evaluator.forget()
        some = slice(None, None, found.size // _SAMPLES | 1)
        ours, theirs = imported.flat[some], found.flat[some].astype(np.float32)
        if not np.allclose(ours, theirs, _ROUNDING, _ROUNDING * np.nanmean(np.abs(theirs)), equal_nan=True):
            return False
    return True
