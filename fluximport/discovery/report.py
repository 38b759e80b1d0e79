"""The words that a `Discovery` prints above its rules.

They tell "found no layout" from "the models differ". Only the checker's difference, on rules that the values have
confirmed, is evidence for the second.
"""

from collections.abc import Iterator, Sequence

from fluximport.discovery.ambiguities import Ambiguity
from fluximport.discovery.search import SearchResult
from fluximport.discovery.state import UnmatchedWeights
from fluximport.discovery.ties import vectors_without_effect
from fluximport.discovery.unreached import Placement
from fluximport.discovery.writing.rule_file import Draft
from fluximport.text import format_shape, listing
from fluximport.verification import Verdict
from fluximport.verification.verdict import folded

_MOST_AMBIGUITIES = 8
_GIVE_A_RULE = "If the port is right, write the rules for those leaves, and pass them as rules= to find the rest."


def about_verdict(verdict: Verdict, open_choices: Sequence[Ambiguity]) -> list[str]:
    if not open_choices:
        return [str(verdict)]
    choices = [f"- {ambiguity.text}" for ambiguity in open_choices[:_MOST_AMBIGUITIES]]
    advice = dict.fromkeys(ambiguity.advice for ambiguity in open_choices)
    if verdict.ok:
        return ["Not verified: the outputs agree, but the values in this trace leave a choice open.", *choices, *advice]
    return [str(verdict), "The values in this trace also leave a choice open.", *choices, *advice]


def notes(search: SearchResult, verdict: Verdict, draft: Draft, placement: Placement) -> Iterator[str]:
    """What a user should know besides the verdict, once every weight has a rule."""
    if verdict.difference and not search.is_exact and verdict.dropped:
        yield f"If the JAX model has {folded(verdict.dropped)} folded into another layer, pass that rule as rules=."
    elif verdict.difference and not search.is_exact:
        yield (
            "The weights fit nearly but not exactly, so the models most likely differ there. "
            "If that layer has a layout that was not found, pass its rule as rules=."
        )
    if unconfirmed := [weight.name for weight in (*placement.recipes, *vectors_without_effect(search.ties))]:
        yield f"Unconfirmed, since they do not change the output: {folded(unconfirmed)}. Check their rules."
    if without_tensor := [slot.path for slot in placement.without_tensor]:
        yield f"No tensor fits {folded(without_tensor)}, so the rules keep the initial values there."
    if any(line.comment and "inferred" not in line.options for line in draft.lines):
        yield "Some rules hold a size of this model, and refuse a model that has another. Their comments say which."


def about_unmatched(search: SearchResult, on_guesses: Verdict | None) -> Iterator[str]:
    """The report where some weights have no rule. `on_guesses` is the verdict on their likeliest recipes."""
    evaluator = search.problem.evaluator
    yield f"Not verified: {len(search.recipes)} of the model's {len(evaluator.weights.all)} weights have a rule."
    places: dict[object, list[UnmatchedWeights]] = {}
    for unmatched in search.unmatched:
        places.setdefault(tuple(weight.place for weight in unmatched.weights), []).append(unmatched)
    yield from map(_about_one_place, places.values())

    if replaced := evaluator.inventory.replaced:
        yield (
            f"The checkpoint's {listing(replaced, 3)} differ from the weights that the trace was recorded with. "
            "Record the model that this checkpoint holds."
        )
        return
    if on_guesses is not None and not on_guesses.compared and not on_guesses.import_error:
        yield from on_guesses.problems
    elif on_guesses is not None and on_guesses.difference:
        yield "With the closest layouts, the checker finds this:"
        yield from on_guesses.difference.sentences()
    elif not search.recipes:
        yield "Check that the blueprint has the input that PyTorch was given, channels last for Flax."
    yield f"This alone does not show that the models differ. {_GIVE_A_RULE}"


def _about_one_place(in_each_block: Sequence[UnmatchedWeights]) -> str:
    """One line for the weights that are unmatched at the same place in several blocks."""
    paths = dict.fromkeys(weight.slot.path for unmatched in in_each_block for weight in unmatched.weights)
    first = in_each_block[0]
    if first.unfilled and not first.guesses:
        weight = first.unfilled
        why = f"No tensor of the layers that PyTorch ran there fits {weight.name} {format_shape(weight.shape)}."
    else:
        value = f"the input of {first.goal.name}" if first.goal else "the model's output"
        why = f"With none of the tensors and layouts that were tried does {value} equal what PyTorch recorded."
    return f"Found no layout for {folded(list(paths))}. {why}"
