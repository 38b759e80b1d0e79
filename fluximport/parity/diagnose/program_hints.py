"""The likely cause of a difference in a JAX program.

The diagnoses are those of `compare_traces`. This module only finds the values and settings that they need, which for
a plain function no module holds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.products import window_settings
from fluximport.parity.align.links import ModuleLink
from fluximport.parity.align.pairs import OutputPair
from fluximport.parity.closeness import is_reordered, line_up
from fluximport.parity.diagnose import activations, layer_hints, rotary
from fluximport.parity.diagnose.agreement import Agreement, activations_in
from fluximport.parity.diagnose.context_hints import heads_around
from fluximport.parity.diagnose.subgraph import Subgraph
from fluximport.parity.recording import ROOT, Array, ModuleCall, RecordedModule, Recording
from fluximport.text import listing

_RECENT_LAYERS = 3
_RECENT_VALUES = 8


@dataclass(frozen=True)
class Evidence:
    """What is known of the first call that differs."""

    recording: Recording
    call: ModuleCall
    agreed: Sequence[ModuleCall]
    """The calls before it whose outputs the JAX program has too."""
    input_agreed: bool
    own: int
    """A mask of the tensors that the call applies itself."""
    agreement: Agreement
    subgraph: Subgraph
    altered: Sequence[str]

    @property
    def module(self) -> RecordedModule:
        return self.recording.module(self.call.module)

    @property
    def wrong(self) -> Array | None:
        """The first of the call's arrays that the JAX program lacks, or has and then goes on to change."""
        arrays = activations_in(self.call.outputs.values() if self.input_agreed else self.call.inputs)
        for array in arrays:
            if self.agreement.twin_of(array) is None:
                return array
        changed = [array for array in arrays if self.agreement.twin_of(array) not in self.agreement.graph.outputs]
        return changed[0] if changed and self.subgraph.before else None


class Cause(NamedTuple):
    text: str
    culprits: Sequence[Node] = ()
    """The operations at fault, where they are known more closely than by the subgraph."""


def likely_cause(evidence: Evidence) -> Cause:
    """Try each diagnosis in turn, from the most certain to the most general."""
    if cause := _about_setup(evidence):
        return cause
    recent = _recent_twins(evidence)
    arrays = evidence.agreement.arrays_of(_values_to_look_at(evidence, recent))
    return (
        _about_rotation(evidence, arrays)
        or _about_activation(evidence, recent, arrays)
        or _about_layer(evidence, arrays)
        or _about_code(evidence, arrays)
    )


def _about_setup(evidence: Evidence) -> Cause | None:
    """The faults in how the trace was recorded: other weights, or training mode."""
    if evidence.altered:
        return Cause(
            f"The checkpoint's {listing(evidence.altered, 3)} differ from the weights that the trace was recorded "
            "with. Record the model that this checkpoint holds."
        )
    hints = map(layer_hints.about_training, evidence.recording.modules.values())
    return next((Cause(hint) for hint in hints if hint), None)


def _recent_twins(evidence: Evidence) -> list[tuple[Array, int]]:
    """The last arrays that both models have, each with its value in the JAX program."""
    arrays = [array for call in evidence.agreed for array in activations_in(call.outputs.values())[:1]]
    if evidence.call.module != ROOT or not arrays:
        arrays += activations_in(evidence.call.inputs)[:1]
    twins = {twin: array for array in arrays if (twin := evidence.agreement.twin_of(array)) is not None}
    return [(array, twin) for twin, array in twins.items()][-_RECENT_LAYERS:]


def _candidates(evidence: Evidence) -> list[int]:
    """The last values before the layer that may stand for the wrong array, the latest first."""
    graph, wrong = evidence.agreement.graph, evidence.wrong
    values = [
        *map(graph.origin, evidence.subgraph.entering),
        *(node.results[0] for node in evidence.subgraph.before[::-1]),
    ]
    fitting = [value for value in values if wrong is not None and math.prod(graph.shapes[value]) == wrong.size]
    return list(dict.fromkeys(fitting))[:_RECENT_VALUES]


def _values_to_look_at(evidence: Evidence, recent: Sequence[tuple[Array, int]]) -> list[int]:
    """The values of the JAX program that some diagnosis needs. One more run collects them all."""
    subgraph = evidence.subgraph
    angles = [node.operands[0] for node in (*subgraph.before, *subgraph.layer) if node.kind is Kind.COSINE]
    last = [node.results[0] for node in subgraph.layer[-1:]]
    return [
        *angles,
        *last,
        *subgraph.entering,
        *_candidates(evidence),
        *(twin for _, twin in recent),
        *_layer_inputs(evidence),
    ]


def _layer_inputs(evidence: Evidence) -> list[int]:
    """The value that enters the layer. A norm's weight comes last, so what enters that is not the norm's input."""
    inputs = activations_in(evidence.call.inputs)
    twin = evidence.agreement.twin_of(inputs[0]) if inputs else None
    starts_with_product = any(node.is_product for node in evidence.subgraph.following[:1])
    return evidence.subgraph.entering[:1] if starts_with_product or twin is None else [twin]


def _about_rotation(evidence: Evidence, arrays: dict[int, Array]) -> Cause | None:
    """A cause if the JAX program's rotary angles have a base that none of PyTorch's have."""
    theirs = evidence.recording.run.rotary_bases if evidence.recording.run else []
    for node in (*evidence.subgraph.before, *evidence.subgraph.layer):
        angles = node.operands[0] if node.kind is Kind.COSINE else None
        ours = rotary.base_of_angles(arrays[angles]) if angles in arrays else None
        if ours and theirs and not any(math.isclose(ours, base, rel_tol=0.02) for base in theirs):
            table = evidence.agreement.graph.ancestors(node.results)
            powers = [each for each in table if each.kind in (Kind.ROOT, Kind.EXP)]
            return Cause(rotary.explain(theirs[0], ours), [*powers, *table])
    return None


def _about_activation(
    evidence: Evidence, recent: Sequence[tuple[Array, int]], arrays: dict[int, Array]
) -> Cause | None:
    """A cause if the two sides apply different activation functions to an array that they share."""
    if evidence.wrong is None or (evidence.input_agreed and evidence.subgraph.layer):
        return None
    theirs = activations.function_between([array for array, _ in recent], evidence.wrong)
    if theirs is None:
        return None
    earlier = [arrays[twin] for _, twin in recent if twin in arrays]
    for value in _candidates(evidence):
        if value in arrays and (ours := activations.function_between(earlier, arrays[value])):
            return Cause(activations.explain(theirs, ours, "JAX")) if ours != theirs else None
    return None


def _about_layer(evidence: Evidence, arrays: dict[int, Array]) -> Cause | None:
    """The diagnoses of one layer, from the values that enter and leave its operations."""
    subgraph, graph = evidence.subgraph, evidence.agreement.graph
    nodes = [*subgraph.before, *subgraph.layer] if evidence.input_agreed else subgraph.layer
    epsilons = {node: epsilon for node in nodes if (epsilon := graph.epsilon_before(node)) is not None}
    pair = _as_pair(evidence, arrays, epsilon=next(iter(epsilons.values()), None))
    if pair is None:
        return None

    # Shapes that differ say something only of a convolution. A recurrent layer's operations show a single step.
    is_comparable = pair.output is not None or evidence.module.is_convolution
    if evidence.input_agreed and is_comparable and (hint := layer_hints.about_values(pair)):
        if not layer_hints.epsilons_differ(pair):
            return Cause(hint)
        additions = [graph.makers[graph.origin(node.operands[0])] for node in epsilons]
        return Cause(hint, [*additions, *subgraph.following])
    return _about_input(evidence, pair)


def _as_pair(evidence: Evidence, arrays: dict[int, Array], epsilon: float | None) -> OutputPair | None:
    """Pair the PyTorch call with the JAX operations that stand for it, as if those were a call of a module."""
    call, subgraph = evidence.call, evidence.subgraph
    outputs = activations_in(call.outputs.values())
    if not subgraph.layer or not outputs or subgraph.layer[-1].results[0] not in arrays:
        return None
    result = arrays[subgraph.layer[-1].results[0]]
    inputs = [arrays[value] for value in _layer_inputs(evidence) if value in arrays]
    return OutputPair(
        link=ModuleLink(call.module, ""),
        a_call=call,
        b_call=ModuleCall("", "", {"": result}, inputs),
        a_module=evidence.module,
        b_module=RecordedModule("layer", epsilon=epsilon, window=window_settings(subgraph.following[0])),
        a_key="",
        b_key="",
        a=outputs[0],
        b=result,
        output=line_up(outputs[0], result, channels_first=evidence.module.is_convolution),
        port="JAX",
    )


def _about_input(evidence: Evidence, pair: OutputPair) -> Cause | None:
    """The diagnoses of a layer's input: a wrong order, a scale, or the module that made it."""
    if not is_reordered(pair.input) and (evidence.input_agreed or _has_attention(evidence.subgraph.before)):
        return None
    hint = layer_hints.about_factor(pair.input) if pair.input else None
    hint = hint or layer_hints.about_input(pair, evidence.recording)
    if not hint:
        return None
    if evidence.input_agreed:
        hint += " If a rule states that order already, check the layer's weights."
    return Cause(hint)


def _has_attention(nodes: Sequence[Node]) -> bool:
    kinds = {node.kind for node in nodes}
    return Kind.MATMUL in kinds and Kind.EXP in kinds


def _about_scale(evidence: Evidence, arrays: dict[int, Array]) -> str | None:
    """A hint if the JAX program has a multiple of the wrong array, between two layers."""
    candidates = _candidates(evidence)
    if evidence.subgraph.layer or evidence.wrong is None or not candidates or candidates[0] not in arrays:
        return None
    match = line_up(evidence.wrong, arrays[candidates[0]])
    return layer_hints.about_factor(match) if match else None


def _about_code(evidence: Evidence, arrays: dict[int, Array]) -> Cause:
    """What to compare where no single layer's values tell."""
    call, subgraph, wrong = evidence.call, evidence.subgraph, evidence.wrong
    if evidence.own and not subgraph.layer and call.module != ROOT:
        return Cause("The JAX model does not apply this layer's weights here. It may lack the layer, or never call it.")
    if hint := _about_scale(evidence, arrays):
        return Cause(hint)
    if _has_attention([*subgraph.before, *subgraph.layer]):
        heads = heads_around(evidence.recording, call.module)
        hint = layer_hints.about_attention(heads, is_inside=evidence.input_agreed)
        return Cause(f"{hint} Check that no two projections are swapped.")
    if wrong is None:
        return Cause("Compare the order of the outputs and of their axes, and any that are integers.")
    if not evidence.agreed and not evidence.input_agreed:
        return Cause("Nothing agrees before it. Check that the blueprint has the input that PyTorch was given.")
    if evidence.input_agreed and subgraph.layer:
        return Cause(
            "Check which tensors the rules give its leaves, and their layout. Then compare the layer's own code."
        )
    return Cause("Compare the code between the layers: an activation, a residual, a scale, a pool or a reshape.")
