"""From a finished search to a `Discovery`: the rules, the checker's verdict on them, and the report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.discovery import ambiguities
from fluximport.discovery.ambiguities import Ambiguity
from fluximport.discovery.inventory import Tensor
from fluximport.discovery.recipes import Layout, Recipe, names_in
from fluximport.discovery.result import Discovery
from fluximport.discovery.search import SearchResult
from fluximport.discovery.state import UnmatchedWeights
from fluximport.discovery.ties import vectors_without_effect
from fluximport.discovery.unreached import Placement, place_unreached
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.rule_file import Draft, best_draft, plain_draft
from fluximport.discovery.writing.rule_list import Findings
from fluximport.rules.model import Slot
from fluximport.targets import Target
from fluximport.text import format_shape, listing
from fluximport.verification import Verdict, check, require_verifiable
from fluximport.verification.picked import Picker
from fluximport.verification.verdict import folded

_MOST_AMBIGUITIES = 8
_GIVE_A_RULE = "If the port is right, write the rules for those leaves, and pass them as rules= to find the rest."


class Conclusion:
    def __init__(self, search: SearchResult, checkpoint: Checkpoint, target: Target, picker: Picker | None) -> None:
        self._search, self._checkpoint, self._target, self._picker = search, checkpoint, target, picker
        self._evaluator = search.problem.evaluator
        self._inventory = self._evaluator.inventory
        self._recording = search.problem.activations.recording

    def discovery(self) -> Discovery:
        return self._with_gaps() if self._search.unmatched else self._judged()

    def _judged(self) -> Discovery:
        recipes = self._search.recipes
        placement = self._placement(recipes)
        findings = self._findings(recipes, placement)
        draft, verdict = self._verdict(findings)
        if not verdict.ok and (stored := self._stored_constants(verdict.dropped)):
            findings = self._findings({**recipes, **stored}, placement)
            draft, verdict = self._verdict(findings)
        if not verdict.ok:
            draft = self._draft(replace(findings, skipped=self._safe_to_skip(findings.skipped, verdict)))

        open_choices = list(ambiguities.equal_tensors(recipes, self._inventory))
        open_choices = open_choices or list(ambiguities.undecided_ties(self._search))
        open_choices += ambiguities.undecided_leaves(placement.undecided)
        open_choices += self._leaves_without_tensors(draft)
        unconfirmed = [weight.name for weight in (*placement.recipes, *vectors_without_effect(self._search.ties))]
        report = [*_report(verdict, open_choices), *self._notes(verdict, draft, unconfirmed, placement)]
        return Discovery(verdict.ok and not open_choices, draft, report)

    def _with_gaps(self) -> Discovery:
        """Only confirmed recipes become rules. The likeliest ones for the gaps serve to find the first difference."""
        recipes, weights, gaps = self._search.recipes, self._evaluator.weights.all, self._search.unmatched
        report = [f"Not verified: {len(recipes)} of the model's {len(weights)} weights have a rule."]
        report += _about_gaps(gaps)
        if altered := self._inventory.replaced:
            report.append(
                f"The checkpoint's {listing(altered, 3)} differ from the weights that the trace was recorded with. "
                "Record the model that this checkpoint holds."
            )
        else:
            report += self._with_guesses()
            report.append(f"This alone does not show that the models differ. {_GIVE_A_RULE}")
        return Discovery(False, plain_draft(Findings(recipes), self._target, self._evaluator), report)

    def _with_guesses(self) -> list[str]:
        """What the checker says once the gaps have their likeliest recipes."""
        confirmed = self._search.recipes
        guessed = {weight: recipe for gap in self._search.unmatched for weight, recipe in gap.guesses.items()} | dict(
            confirmed
        )
        if len(guessed) == len(self._evaluator.weights.all):
            _, verdict = self._verdict(self._findings(guessed, self._placement(guessed)))
            if not verdict.compared and not verdict.import_error:
                return list(verdict.problems)
            if verdict.difference:
                return ["With the closest layouts, the checker finds this:", *verdict.difference.sentences()]
        if confirmed:
            return []
        return ["Check that the blueprint has the input that PyTorch was given, channels last for Flax."]

    def _spare(self, recipes: Mapping[ModelWeight, Recipe]) -> list[Tensor]:
        """The file's tensors that no recipe and none of the user's rules takes."""
        tensors = self._inventory.tensors
        used = {name for recipe in recipes.values() for name in names_in(recipe.source)}
        used |= self._inventory.given.claimed & tensors.keys()
        used |= {part for name in used for part in tensors[name].parts}
        originals = {tensors[name].original for name in used}
        return [t for t in tensors.values() if t.original not in originals and not t.is_alias and not t.parts]

    def _placement(self, recipes: Mapping[ModelWeight, Recipe]) -> Placement:
        filled = {weight.slot for weight in recipes} | self._inventory.given.slots
        slots = [slot for slot in self._target.entries if slot.required and slot not in filled]
        usable = set(self._inventory.usable)
        return place_unreached(slots, [tensor for tensor in self._spare(recipes) if tensor in usable], recipes)

    def _findings(self, recipes: Mapping[ModelWeight, Recipe], placement: Placement) -> Findings:
        recipes = {**recipes, **placement.recipes}
        filled = {weight.slot for weight, recipe in recipes.items() if recipe.source} | self._inventory.given.slots
        fresh = [slot for slot in self._target.entries if slot.required and slot not in filled]
        return Findings(recipes, [tensor.name for tensor in self._spare(recipes)], fresh)

    def _draft(self, findings: Findings) -> Draft:
        draft = best_draft(findings, self._checkpoint, self._target, self._evaluator)
        # If no style works, the checker says what is wrong with the first.
        return draft or plain_draft(findings, self._target, self._evaluator)

    def _verdict(self, findings: Findings) -> tuple[Draft, Verdict]:
        draft = self._draft(findings)
        self._evaluator.forget()
        verdict = check(
            self._checkpoint, draft.rules(), self._recording, self._target, own_rules=draft.given, outputs=self._picker
        )
        return draft, verdict

    def _stored_constants(self, dropped: Sequence[str]) -> dict[ModelWeight, Recipe]:
        """Recipes for the tables that the model computes for itself, where PyTorch read the same from its file."""
        tensors = [tensor for tensor in self._inventory.usable if tensor.name in dropped]
        found = {}
        for weight, recipe in self._search.recipes.items():
            if recipe.source is None and weight.slot not in self._inventory.given.slots:
                for tensor in (tensor for tensor in tensors if tensor.size == weight.size):
                    stored = Recipe(tensor.piece, Layout(weight.factors))
                    if np.allclose(
                        self._evaluator.make(weight, stored), self._evaluator.make(weight, recipe), atol=1e-6
                    ):
                        found[weight] = stored
        return found

    def _safe_to_skip(self, names: Sequence[str], verdict: Verdict) -> list[str]:
        """Those that PyTorch did not read on the way to the outputs. Only the user may skip the others."""
        if verdict.compared:
            return [name for name in names if name in verdict.unreached_tensors]
        read, recorded = set(require_verifiable(self._recording).tensors), self._inventory.recorded_names
        return [name for name in names if name in recorded and recorded[name] not in read]

    def _leaves_without_tensors(self, draft: Draft) -> Iterator[Ambiguity]:
        """A table that the model computes for itself is confirmed by the outputs. Zeros and ones are only neutral."""
        weights = [weight for weight in self._search.recipes if weight.slot in draft.fresh and weight.size > 1]
        if neutral := [
            weight.name for weight in weights if np.ptp(self._evaluator.make(weight, Recipe()).astype(np.float64)) == 0
        ]:
            yield Ambiguity(
                f"The checkpoint has no tensor for {folded(neutral)}, and the layers agree with their initial values.",
                "Remove such leaves from the JAX model, or keep them with fx.fresh in rules=.",
            )

    def _notes(self, verdict: Verdict, draft: Draft, unconfirmed: list[str], placement: Placement) -> Iterator[str]:
        if verdict.difference and not self._search.is_exact:
            yield (
                "The weights fit nearly but not exactly, so the models most likely differ there. "
                "If that layer has a layout that was not found, pass its rule as rules=."
            )
        if unconfirmed:
            yield f"Unconfirmed, since they do not change the output: {folded(unconfirmed)}. Check their rules."
        if placement.without_tensor:
            yield f"No tensor fits {_paths(placement.without_tensor)}, so the rules keep the initial values there."
        if any(line.comment for line in draft.lines):
            yield (
                "Some rules hold a size of this model that no shape shows. Read the comments before you use them for "
                "a model of another size."
            )
        if verdict.ok:
            yield from self._about_epsilons()

    def _about_epsilons(self) -> Iterator[str]:
        ours = list(self._evaluator.graph.epsilons.values())
        for name, module in self._recording.modules.items():
            epsilon = module.epsilon
            if ours and epsilon is not None and not any(math.isclose(epsilon, each, rel_tol=1e-2) for each in ours):
                yield (
                    f"The epsilon of {name} is {epsilon:g} in PyTorch, and the JAX model has {min(ours):g}. "
                    "That is too small to show on this input, but make them equal."
                )
                return


def _report(verdict: Verdict, open_choices: Sequence[Ambiguity]) -> list[str]:
    if not open_choices:
        return [str(verdict)]
    choices = [f"- {ambiguity.text}" for ambiguity in open_choices[:_MOST_AMBIGUITIES]]
    advice = dict.fromkeys(ambiguity.advice for ambiguity in open_choices)
    if verdict.ok:
        return ["Not verified: the outputs agree, but the values in this trace leave a choice open.", *choices, *advice]
    return [str(verdict), "The values in this trace also leave a choice open.", *choices, *advice]


def _paths(slots: Sequence[Slot]) -> str:
    return folded([slot.path for slot in slots])


def _about_gaps(gaps: Sequence[UnmatchedWeights]) -> Iterator[str]:
    """One line for each set of gaps that lie at the same place in their blocks."""
    places: dict[object, list[UnmatchedWeights]] = {}
    for gap in gaps:
        places.setdefault(tuple(weight.place for weight in gap.weights), []).append(gap)
    for first, *later in places.values():
        leaves = folded(list(dict.fromkeys(weight.slot.path for gap in (first, *later) for weight in gap.weights)))
        if first.unfilled and not first.guesses:
            weight = first.unfilled
            why = f"No tensor of the layers that PyTorch ran there fits {weight.name} {format_shape(weight.shape)}."
        else:
            value = f"the input of {first.goal.name}" if first.goal else "the model's output"
            why = f"With none of the tensors and layouts that were tried does {value} equal what PyTorch recorded."
        yield f"Found no layout for {leaves}. {why}"
