"""What a search is given, and what stays the same while it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import LeafView
from fluximport.dataflow.widening import widen
from fluximport.discovery.activations import RecordedActivations
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.given import Given
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.options import OptionFinder
from fluximport.discovery.outputs import ComparedOutputs
from fluximport.discovery.weights import ModelWeight, ModelWeights
from fluximport.rules.model import Slot
from fluximport.targets import Target
from fluximport.tensors import is_floating
from fluximport.verification.checker import require_verifiable
from fluximport.verification.picked import Picker
from fluximport.verification.port import trace_model

Goal = ModelWeight | None
"""A place where the search compares JAX with PyTorch, named by the matrix that comes next.

In `h @ w`, the goal `w` is met when `h` equals a value that PyTorch recorded. The last goal is the model's outputs,
which no matrix follows, so it is None. `SearchProblem.values_of` gives the values that a goal compares.
"""


@dataclass(frozen=True)
class SearchProblem:
    """The JAX model as a graph with open weights, and what PyTorch offers to fill them and to check them with."""

    graph: UnrolledGraph
    weights: ModelWeights
    inventory: Inventory
    options: OptionFinder
    activations: RecordedActivations
    outputs: ComparedOutputs
    evaluator: Evaluator

    def values_of(self, goal: Goal) -> Sequence[int]:
        """The values of the graph that are compared with PyTorch's at this goal."""
        if goal is None or goal.product is None:
            return self.outputs.values
        return [goal.product.operand]


def build_problem(
    target: Target, inventory: Inventory, activations: RecordedActivations, picker: Picker | None
) -> SearchProblem:
    """Trace the model on its example input, in float32, and keep the part that leads to the compared outputs."""
    recording, given = activations.recording, inventory.given
    optional = [slot for slot in target.entries if not slot.required and slot.has_initial]
    model_state = target.initial_values(dict.fromkeys(optional))
    constants = {slot for slot in model_state if slot not in given.values and _is_constant(slot, target)}
    slots = [slot for slot in target.entries if slot not in constants]

    program, structure = trace_model(target, model_state, {slot: _type_of(slot, target) for slot in slots})
    program = widen(program, recording.constants)
    graph = UnrolledGraph(program, [LeafView.whole(number, slot.shape) for number, slot in enumerate(slots)])
    dtypes = [result.dtype for result in program.out_avals]
    outputs = ComparedOutputs(graph, structure, dtypes, require_verifiable(recording), picker)
    graph.keep_only(outputs.values)

    weights = ModelWeights(graph, slots)
    evaluator = Evaluator(graph, weights, inventory, _OwnValues(target, given, model_state, weights))
    return SearchProblem(graph, weights, inventory, OptionFinder(graph, inventory), activations, outputs, evaluator)


def _is_constant(slot: Slot, target: Target) -> bool:
    """Whether a leaf of the model's state is one that no checkpoint could fill, or that Python code may read."""
    is_on_host = not isinstance(target.entries[slot].leaf, jax.Array | jax.ShapeDtypeStruct)
    could_be_filled = bool(slot.places) and is_floating(slot.dtype)
    return is_on_host or not could_be_filled


def _type_of(slot: Slot, target: Target) -> jax.ShapeDtypeStruct:
    """The type to trace a leaf with. On a mesh with explicit axes, its sharding is part of that."""
    sharding = getattr(target.entries[slot].leaf, "sharding", None)
    is_on_mesh = isinstance(sharding, jax.sharding.NamedSharding)
    dtype = jax.dtypes.canonicalize_dtype(slot.dtype)
    return jax.ShapeDtypeStruct(slot.shape, dtype, sharding=sharding if is_on_mesh else None)


class _OwnValues:
    """Gives what the user's rules put in a leaf, or else its initial values."""

    def __init__(self, target: Target, given: Given, model_state: Mapping[Slot, Any], weights: ModelWeights) -> None:
        self._target = target
        self._given = given
        self._known = dict(model_state)
        self._vectors = [weight.slot for weight in weights.all if weight.is_vector and weight.slot.has_initial]

    def __call__(self, slot: Slot) -> Any:
        if slot in self._given.values:
            tensor = self._given.values[slot].tensor
            return tensor.read(np.dtype(np.float32)) if is_floating(tensor.dtype) else tensor.read()
        if slot not in self._known:
            # Each call may trace and compile the model's whole constructor, so all vectors are made in one.
            slots = self._vectors if slot in self._vectors else [slot]
            self._known |= self._target.initial_values(dict.fromkeys(slots))
        return self._known[slot]
