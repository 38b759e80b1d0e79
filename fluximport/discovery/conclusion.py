"""From a finished search to a `Discovery`: the rules, and the checker's verdict on them. `report.py` has the words.

Where the search matched every weight, the leaves that the run did not reach are placed, the rules are written, and
the checker judges them. Where it did not, only the confirmed recipes become rules, and the checker runs on the
likeliest guesses to show where the models first differ.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fluximport.checkpoint import Checkpoint
from fluximport.discovery import ambiguities, report
from fluximport.discovery.ambiguities import Ambiguity
from fluximport.discovery.inventory import Tensor
from fluximport.discovery.recipes import Layout, Recipe, names_in
from fluximport.discovery.result import Discovery
from fluximport.discovery.search import SearchResult
from fluximport.discovery.unreached import Placement, place_unreached
from fluximport.discovery.weights import ModelWeight
from fluximport.discovery.writing.rule_file import Draft, best_draft, plain_draft
from fluximport.discovery.writing.rule_list import Findings
from fluximport.rules.model import Slot
from fluximport.targets import Target
from fluximport.verification import Verdict, check, require_verifiable
from fluximport.verification.picked import Picker
from fluximport.verification.verdict import folded

Recipes = Mapping[ModelWeight, Recipe]


class Conclusion:
    """Writes and checks the rules for one search. `picker` is the user's `outputs=`."""

    def __init__(self, search: SearchResult, checkpoint: Checkpoint, target: Target, picker: Picker | None) -> None:
        self._search, self._checkpoint, self._target, self._picker = search, checkpoint, target, picker
        self._evaluator = search.problem.evaluator
        self._inventory = self._evaluator.inventory
        self._recording = search.problem.activations.recording

    def discovery(self) -> Discovery:
        return self._partial_discovery() if self._search.unmatched else self._whole_discovery()

    def _whole_discovery(self) -> Discovery:
        recipes = self._search.recipes
        placement = self._placement(recipes)
        findings = self._findings(recipes, placement)
        draft, verdict = self._checked_draft(findings)
        if not verdict.ok and (stored := self._stored_constants(verdict.dropped)):
            findings = self._findings({**recipes, **stored}, placement)
            draft, verdict = self._checked_draft(findings)
        if not verdict.ok:
            draft = self._draft(replace(findings, skipped=self._safe_to_skip(findings.skipped, verdict)))

        open_choices = self._open_choices(placement, draft)
        lines = [*report.about_verdict(verdict, open_choices), *report.notes(self._search, verdict, draft, placement)]
        return Discovery(verdict.ok and not open_choices, draft, lines)

    def _partial_discovery(self) -> Discovery:
        verdict = None if self._inventory.replaced else self._verdict_on_guesses()
        draft = plain_draft(Findings(self._search.recipes), self._target, self._evaluator)
        return Discovery(False, draft, list(report.about_unmatched(self._search, verdict)))

    def _verdict_on_guesses(self) -> Verdict | None:
        """What the checker says once each unmatched weight has its likeliest recipe, if each has one."""
        recipes: dict[ModelWeight, Recipe] = {}
        for unmatched in self._search.unmatched:
            recipes.update(unmatched.guesses)
        recipes.update(self._search.recipes)
        if len(recipes) < len(self._evaluator.weights.all):
            return None
        _, verdict = self._checked_draft(self._findings(recipes, self._placement(recipes)))
        return verdict

    # What the rules are to say.

    def _placement(self, recipes: Recipes) -> Placement:
        unreached = self._leaves_other_than({weight.slot for weight in recipes})
        usable = set(self._inventory.usable)
        return place_unreached(unreached, [each for each in self._spare_tensors(recipes) if each in usable], recipes)

    def _findings(self, recipes: Recipes, placement: Placement) -> Findings:
        recipes = {**recipes, **placement.recipes}
        fresh = self._leaves_other_than({weight.slot for weight, recipe in recipes.items() if recipe.source})
        return Findings(recipes, [tensor.name for tensor in self._spare_tensors(recipes)], fresh)

    def _leaves_other_than(self, filled: set[Slot]) -> list[Slot]:
        """The leaves that need a value, but for these and for those that the user's rules settle."""
        settled = filled | self._inventory.given.slots
        return [slot for slot in self._target.entries if slot.required and slot not in settled]

    def _spare_tensors(self, recipes: Recipes) -> list[Tensor]:
        """The file's tensors that no recipe and none of the user's rules takes."""
        tensors = self._inventory.tensors
        used = {name for recipe in recipes.values() for name in names_in(recipe.source)}
        used |= self._inventory.given.claimed & tensors.keys()
        used |= {part for name in used for part in tensors[name].parts}
        originals = {tensors[name].original for name in used}
        in_file = [tensor for tensor in tensors.values() if not tensor.is_alias and not tensor.parts]
        return [tensor for tensor in in_file if tensor.original not in originals]

    def _stored_constants(self, dropped: Sequence[str]) -> dict[ModelWeight, Recipe]:
        """Recipes for the tables that the model computes for itself, where PyTorch read the same from its file."""
        tensors = [tensor for tensor in self._inventory.usable if tensor.name in dropped]
        found = {}
        for weight, recipe in self._search.recipes.items():
            if recipe.source is not None or weight.slot in self._inventory.given.slots:
                continue
            for tensor in (tensor for tensor in tensors if tensor.size == weight.size):
                stored = Recipe(tensor.piece, Layout(weight.factors))
                if np.allclose(self._evaluator.make(weight, stored), self._evaluator.make(weight, recipe), atol=1e-6):
                    found[weight] = stored
        return found

    def _safe_to_skip(self, names: Sequence[str], verdict: Verdict) -> list[str]:
        """The tensors that PyTorch did not read on the way to the outputs. Only the user may skip the others."""
        if verdict.compared:
            return [name for name in names if name in verdict.unreached_tensors]
        read, recorded = set(require_verifiable(self._recording).tensors), self._inventory.recorded_names
        return [name for name in names if name in recorded and recorded[name] not in read]

    # Writing and checking.

    def _draft(self, findings: Findings) -> Draft:
        draft = best_draft(findings, self._checkpoint, self._target, self._evaluator)
        # If no style works, the checker says what is wrong with the first.
        return draft or plain_draft(findings, self._target, self._evaluator)

    def _checked_draft(self, findings: Findings) -> tuple[Draft, Verdict]:
        draft = self._draft(findings)
        self._evaluator.forget()
        verdict = check(
            self._checkpoint, draft.rules(), self._recording, self._target, own_rules=draft.given, outputs=self._picker
        )
        return draft, verdict

    def _open_choices(self, placement: Placement, draft: Draft) -> list[Ambiguity]:
        """What the trace's values do not decide. Any of these keeps the result from being ok."""
        equal_tensors = list(ambiguities.equal_tensors(self._search.recipes, self._inventory))
        # Equal tensors are the cause of ties, and so the better explanation.
        ties = equal_tensors or ambiguities.undecided_ties(self._search)
        return [*ties, *ambiguities.undecided_leaves(placement.undecided), *self._leaves_without_tensors(draft)]

    def _leaves_without_tensors(self, draft: Draft) -> Iterator[Ambiguity]:
        """A table that the model computes for itself is confirmed by the outputs. Zeros and ones are only neutral."""
        neutral = []
        for weight in self._search.recipes:
            if weight.slot in draft.fresh and weight.size > 1:
                initial_values = self._evaluator.make(weight, Recipe()).astype(np.float64)
                if np.ptp(initial_values) == 0:
                    neutral.append(weight.name)
        if neutral:
            yield Ambiguity(
                f"The checkpoint has no tensor for {folded(neutral)}, and the layers agree with their initial values.",
                "Remove such leaves from the JAX model, or keep them with fx.fresh in rules=.",
            )
