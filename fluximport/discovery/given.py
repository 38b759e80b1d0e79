"""What the user's own rules settle before the search begins."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from fluximport.checkpoint import Checkpoint
from fluximport.diagnostics.messages import check
from fluximport.loading.importer import match
from fluximport.rules import Rule
from fluximport.rules.engine import pipeline
from fluximport.rules.model import Slot
from fluximport.rules.values import Value
from fluximport.targets import Target


@dataclass(frozen=True)
class Given:
    rules: Sequence[Rule] = ()
    slots: Set[Slot] = frozenset()
    """The leaves that the rules fill, or leave at their initial values."""
    values: Mapping[Slot, Value] = field(default_factory=dict)
    made: Mapping[str, Value] = field(default_factory=dict)
    """The tensors that their edits make or change, such as the parts of a split."""
    removed: Set[str] = frozenset()
    """The tensors that their edits skip or use up."""
    claimed: Set[str] = frozenset()
    """The tensors that they take to a leaf, by their names after the edits."""


def apply_given_rules(checkpoint: Checkpoint, rules: Sequence[Rule], target: Target) -> Given:
    """Run the rules with no inference, which would guess at what the search is to find."""
    if not rules:
        return Given()
    matching = pipeline.match(replace(match(checkpoint, rules, target).request, infer=False))
    check(matching, "The given rules do not fit.", unused=list(matching.unplaced), missing=[])
    state = matching.state
    values = {leaf.slot: leaf.value for leaf in matching.leaves if leaf.slot}
    fresh = {slot for slot in target.entries if slot.required} - set(matching.missing)
    made = {name: value for name, value in state.entries.items() if value.inputs and name not in state.optional}
    claimed = state.entries.keys() - set(matching.unused) - state.optional
    claimed |= {name for value in values.values() for name in value.entries()}
    return Given(rules, fresh | values.keys(), values, made, state.in_file.keys() - state.entries.keys(), claimed)
