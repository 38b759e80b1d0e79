"""Finding the moments and the step counts in an optax state, however deeply it is wrapped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

from fluximport.optimizers.torch_state import MOMENTS, OptimizerKind
from fluximport.targets.trees import Keys, entries_of, is_box, key_of

STATE_TYPES: dict[OptimizerKind, type] = {"Adam": optax.ScaleByAdamState, "SGD": optax.TraceState}
# The fields that count the steps of the whole run. Any other count goes with statistics that start afresh.
_STEP_COUNTS = {
    "ScaleByAdamState": "count",
    "ScaleByScheduleState": "count",
    "InjectHyperparamsState": "count",
    "InjectStatefulHyperparamsState": "count",
    "WrappedScheduleState": "count",
    "WeightDecaySchedule": "count",
    "AddNoiseState": "count",
    "MultiStepsState": "gradient_step",
    "ConditionallyTransformState": "step",
    "ConditionallyMaskState": "step",
}


class Field(NamedTuple):
    """One leaf of an optax state."""

    owner: Keys
    """The path of the innermost state tuple that holds it."""
    owner_type: type
    name: Any
    below: Keys
    """Its path within the tuple's field: a parameter's path, for a moment."""

    def is_moment(self, kind: OptimizerKind) -> bool:
        return self.owner_type is STATE_TYPES[kind] and self.name in MOMENTS[kind]

    def is_step_count(self) -> bool:
        return not self.below and self.name is not None and self.name == _STEP_COUNTS.get(self.owner_type.__name__)

    def is_other_count(self) -> bool:
        return not self.below and self.name == "count" and not self.is_step_count()


def _is_state(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields") and type(node).__module__.startswith("optax")


def _owners(node: Any, keys: Keys) -> Iterator[tuple[Keys, type]]:
    if _is_state(node):
        yield keys, type(node)
    for path, child in jax.tree.leaves_with_path(node, lambda n: is_box(n) or (n is not node and _is_state(n))):
        if _is_state(child) and child is not node:
            yield from _owners(child, keys + tuple(map(key_of, path)))


def fields_of(state: Any) -> list[Field]:
    """A field for each leaf, in the order of `jax.tree.leaves`."""
    owners = {(): type(None)} | dict(_owners(state, ()))
    fields = []
    for entry in entries_of(state):
        end = next(end for end in range(max(len(entry.keys) - 1, 0), -1, -1) if entry.keys[:end] in owners)
        name = entry.keys[end] if entry.keys else None
        fields.append(Field(entry.keys[:end], owners[entry.keys[:end]], name, entry.keys[end + 1 :]))
    return fields
