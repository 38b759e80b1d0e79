"""The likely cause of a difference in a JAX program.

The diagnoses are those of `compare_traces`. This module only finds the values and settings that they need, which for
a plain function no module holds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fluximport.dataflow import settings
from fluximport.dataflow.graph import Node
from fluximport.dataflow.primitives import Kind
from fluximport.parity.align.links import ModuleLink
from fluximport.parity.align.pairs import OutputPair
from fluximport.parity.closeness import is_reordered, line_up
from fluximport.parity.diagnose import activations, layer_hints, rotary
from fluximport.parity.diagnose.agreement import Agreement, activations_in
from fluximport.parity.diagnose.stretch import Stretch
from fluximport.parity.recording import ROOT, Array, ModuleCall, RecordedModule, Recording
from fluximport.patterns import prefixes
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
    stretch: Stretch
    altered: Sequence[str]

    @property
    def module(self) -> RecordedModule:
        return self.recording.module(self.call.module)

    @property
    def wrong(self) -> Array | None:
        """The first of the call's arrays that the JAX program lacks, or has and then goes on to change."""
        arrays = activations_in(self.call.outputs.values() if self.input_agreed else self.call.inputs)
        lacking = [array for array in arrays if self.agreement.twin_of(array) is None]
        changed = [array for array in arrays if self.agreement.twin_of(array) not in self.agreement.graph.outputs]
        return next(iter(lacking or (changed if self.stretch.before else [])), None)


class Cause(NamedTuple):
    text: str
    culprits: Sequence[Node] = ()
    """The operations at fault, where they are known more closely than by the stretch."""


def likely_cause(evidence: Evidence) -> Cause:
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
    arrays += activations_in(evidence.call.inputs)[:1] if evidence.call.module != ROOT or not arrays else []
    twins = {twin: array for array in arrays if (twin := evidence.agreement.twin_of(array)) is not None}
    return [(array, twin) for twin, array in twins.items()][-_RECENT_LAYERS:]


def _candidates(evidence: Evidence) -> list[int]:
    """The last values before the layer that may stand for the wrong array, the latest first."""
    graph, wrong = evidence.agreement.graph, evidence.wrong
    values = [
        *map(graph.origin, evidence.stretch.entering),
        *(node.results[0] for node in evidence.stretch.before[::-1]),
    ]
    fitting = [value for value in values if wrong is not None and math.prod(graph.shapes[value]) == wrong.size]
    return list(dict.fromkeys(fitting))[:_RECENT_VALUES]


def _values_to_look_at(evidence: Evidence, recent: Sequence[tuple[Array, int]]) -> list[int]:
    stretch = evidence.stretch
    angles = [value for node in (*stretch.before, *stretch.layer) if (value := settings.angles_of(node)) is not None]
    last = [node.results[0] for node in stretch.layer[-1:]]
    return [
        *angles,
        *last,
        *stretch.entering,
        *_candidates(evidence),
        *(twin for _, twin in recent),
        *_layer_inputs(evidence),
    ]


def _layer_inputs(evidence: Evidence) -> list[int]:
    """The value that enters the layer. A norm's weight comes last, so what enters that is not the norm's input."""
    inputs = activations_in(evidence.call.inputs)
    twin = evidence.agreement.twin_of(inputs[0]) if inputs else None
    starts_with_product = any(node.is_product for node in evidence.stretch.following[:1])
    return evidence.stretch.entering[:1] if starts_with_product or twin is None else [twin]


def _about_rotation(evidence: Evidence, arrays: dict[int, Array]) -> Cause | None:
    theirs = evidence.recording.run.rotary_bases if evidence.recording.run else []
    for node in (*evidence.stretch.before, *evidence.stretch.layer):
        angles = settings.angles_of(node)
        ours = rotary.base_of_angles(arrays[angles]) if angles in arrays else None
        if ours and theirs and not any(math.isclose(ours, base, rel_tol=0.02) for base in theirs):
            table = evidence.agreement.graph.ancestors(node.results)
            powers = [each for each in table if each.kind in (Kind.ROOT, Kind.EXP)]
            return Cause(rotary.explain(theirs[0], ours), [*powers, *table])
    return None


def _about_activation(
    evidence: Evidence, recent: Sequence[tuple[Array, int]], arrays: dict[int, Array]
) -> Cause | None:
    if evidence.wrong is None or (evidence.input_agreed and evidence.stretch.layer):
        return None
    theirs = activations.function_between([array for array, _ in recent], evidence.wrong)
    earlier = [arrays[twin] for _, twin in recent if twin in arrays]
    for value in _candidates(evidence) if theirs else []:
        if value in arrays and (ours := activations.function_between(earlier, arrays[value])):
            return Cause(activations.explain(theirs, ours, "JAX")) if theirs and ours != theirs else None
    return None


def _about_layer(evidence: Evidence, arrays: dict[int, Array]) -> Cause | None:
    """The diagnoses of one layer, from the values that enter and leave its operations."""
    call, stretch, graph = evidence.call, evidence.stretch, evidence.agreement.graph
    outputs = activations_in(call.outputs.values())
    if not stretch.layer or not outputs or stretch.layer[-1].results[0] not in arrays:
        return None
    nodes = [*stretch.before, *stretch.layer] if evidence.input_agreed else stretch.layer
    epsilons = {node: epsilon for node in nodes if (epsilon := settings.epsilon_of(graph, node)) is not None}
    module = RecordedModule(
        "layer", epsilon=next(iter(epsilons.values()), None), window=settings.window_of(stretch.following[0])
    )
    result = arrays[stretch.layer[-1].results[0]]
    twin = ModuleCall("", "", {"": result}, [arrays[value] for value in _layer_inputs(evidence) if value in arrays])
    match = line_up(outputs[0], result, channels_first=evidence.module.is_convolution)
    pair = OutputPair(
        ModuleLink(call.module, ""), call, twin, evidence.module, module, "", "", outputs[0], result, match, "JAX"
    )

    # Shapes that differ say something only of a convolution. A recurrent layer's operations show a single step.
    is_comparable = match is not None or evidence.module.is_convolution
    if evidence.input_agreed and is_comparable and (hint := layer_hints.about_values(pair)):
        additions = [graph.makers[graph.origin(node.operands[0])] for node in epsilons]
        return Cause(hint, [*additions, *stretch.following] if layer_hints.epsilons_differ(pair) else ())
    if is_reordered(pair.input) or not (evidence.input_agreed or _has_attention(stretch.before)):
        hint = (pair.input and layer_hints.about_factor(pair.input)) or layer_hints.about_input(
            pair, evidence.recording
        )
        if hint and evidence.input_agreed:
            hint += " If a rule states that order already, check the layer's weights."
        return Cause(hint) if hint else None
    return None


def _has_attention(nodes: Sequence[Node]) -> bool:
    kinds = {node.kind for node in nodes}
    return Kind.MATMUL in kinds and Kind.EXP in kinds


def _about_code(evidence: Evidence, arrays: dict[int, Array]) -> Cause:
    """What to compare where no single layer's values tell."""
    call, stretch, wrong = evidence.call, evidence.stretch, evidence.wrong
    if evidence.own and not stretch.layer and call.module != ROOT:
        return Cause("The JAX model does not apply this layer's weights here. It may lack the layer, or never call it.")
    for value in _candidates(evidence)[:1] if not stretch.layer else []:
        match = line_up(wrong, arrays[value]) if wrong is not None and value in arrays else None
        if match and (hint := layer_hints.about_factor(match)):
            return Cause(hint)
    if _has_attention([*stretch.before, *stretch.layer]):
        around = [evidence.recording.module(name or ROOT) for name in (call.module, *prefixes(call.module))]
        heads = next((module.heads for module in around if module.heads), None)
        hint = layer_hints.about_attention(heads, is_inside=evidence.input_agreed)
        return Cause(f"{hint} Check that no two projections are swapped.")
    if wrong is None:
        return Cause("Compare the order of the outputs and of their axes, and any that are integers.")
    if not evidence.agreed and not evidence.input_agreed:
        return Cause("Nothing agrees before it. Check that the blueprint has the input that PyTorch was given.")
    if evidence.input_agreed and stretch.layer:
        return Cause(
            "Check which tensors the rules give its leaves, and their layout. Then compare the layer's own code."
        )
    return Cause("Compare the code between the layers: an activation, a residual, a scale, a pool or a reshape.")
