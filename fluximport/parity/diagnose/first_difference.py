"""The first layer at which a JAX program differs from a PyTorch trace, with its lines in the JAX source.

A layer counts as right if its output turns up in the JAX program, or if some later value that depends on it does. A
port may fuse layers, and so never have their outputs. Take a trace of `conv`, `norm`, `fc1` and `fc2`:

    conv   not found    right all the same, since norm's output depends on it
    norm   found        right
    fc1    not found    the first difference
    fc2    not found

Sets of PyTorch's tensors are held as bit masks, as in `TorchRun.tensors`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fluximport.dataflow.graph import Node, Program
from fluximport.dataflow.source_lines import SourceLine, source_lines
from fluximport.parity.diagnose.agreement import Agreement, activations_in
from fluximport.parity.diagnose.program_hints import Evidence, likely_cause
from fluximport.parity.diagnose.subgraph import Subgraph, find_subgraph, union
from fluximport.parity.recording import ROOT, ModuleCall, Recording
from fluximport.text import printable

_MOST_LINES = 12


@dataclass(frozen=True)
class Difference:
    """Where a JAX model first differs from PyTorch's.

    Attributes:
        layer: The PyTorch module's name in the trace, such as `blocks.0.fc`, or `cell#2` for a second call.
        module: The same without the number of the call.
        kind: The name of its class.
        input_agreed: Whether its input was still right.
        last_agreed: The last layer before it whose output was right.
        cause: The likely cause, in a sentence or two.
        lines: The lines of the JAX source that compute what differs. Each prints as `file:number`.
        called_from: The lines that lead to the first of them, innermost first.
    """

    layer: str
    module: str
    kind: str
    input_agreed: bool
    last_agreed: str | None
    cause: str
    lines: Sequence[SourceLine]
    called_from: Sequence[SourceLine]

    def sentences(self) -> Iterator[str]:
        if self.module == ROOT:
            where = "The models first differ in the PyTorch model's own code, outside of its layers."
        else:
            how = "its input agrees, and its output does not" if self.input_agreed else "its input differs already"
            where = f"The first layer that differs is {self.layer} ({self.kind}): {how}."
        yield printable(f"{where} The last that agrees is {self.last_agreed}." if self.last_agreed else where)
        yield printable(f"Likely cause: {self.cause}")
        if self.lines:
            yield "In the JAX source, look at:"
        for number, line in enumerate(self.lines):
            yield printable(f"  {line}: {line.text}".removesuffix(": "))
            if number == 0 and self.called_from:
                yield printable(f"    called from {', '.join(map(str, self.called_from[:3]))}")


def first_difference(
    recording: Recording,
    reads: int,
    program: Program,
    leaves: Sequence[Any],
    leaf_reads: Sequence[int],
    tolerance: float,
    altered: Sequence[str],
) -> Difference | None:
    """Run a widened program against a trace. There is no answer if it lies in what `record_only` left out.

    Args:
        reads: A mask of the tensors behind the outputs that matter. Layers that read others are passed over.
        leaf_reads: For each leaf, a mask of the tensors that fill it.
        altered: The checkpoint's tensors whose values are not those of the recorded model.
    """
    calls = [call for call in recording.calls if call.module == ROOT or _is_within(call, reads)]
    with np.errstate(all="ignore"):
        agreement = Agreement(calls, program, leaves, tolerance)
        place = _first_wrong_call(calls, agreement)
        call = calls[place]
        if call.module == ROOT and _leaves_out_layers(recording):
            return None
        agreed = [earlier for earlier in calls[:place] if _output_agrees(earlier, agreement)]

        upstream = _reads_of(call) & reads
        own = upstream & ~_reads_before(call, agreed)
        subgraph = find_subgraph(agreement, leaf_reads, own, upstream)
        input_agreed = _input_agrees(call, recording, agreement, subgraph)
        evidence = Evidence(recording, call, agreed, input_agreed, own, agreement, subgraph, altered)
        cause, culprits = likely_cause(evidence)

    lines, called_from = _lines_of(culprits or _suspects(evidence))
    return Difference(
        layer=call.label,
        module=call.module,
        kind=recording.module(call.module).kind,
        input_agreed=input_agreed,
        last_agreed=agreed[-1].label if agreed else None,
        cause=cause,
        lines=lines,
        called_from=called_from,
    )


def _leaves_out_layers(recording: Recording) -> bool:
    """Whether `record_only` kept the outputs of some layer with weights out of the trace."""
    return any(not call.outputs and recording.module(call.module).has_weights for call in recording.calls)


def _reads_before(call: ModuleCall, agreed: Sequence[ModuleCall]) -> int:
    """The tensors behind a call's inputs, and behind the other modules that agreed before it."""
    of_others = [_reads_of(earlier) for earlier in agreed if earlier.module != call.module]
    return union([*call.input_reads, *of_others])


def _reads_of(call: ModuleCall) -> int:
    """The tensors behind any of a call's outputs."""
    return union(call.reads.values())


def _is_within(call: ModuleCall, reads: int) -> bool:
    """Whether some output of a call depends on no tensors but `reads`."""
    return any(not mask & ~reads for mask in call.reads.values())


def _output_agrees(call: ModuleCall, agreement: Agreement) -> bool:
    return any(agreement.twin_of(array) is not None for array in activations_in(call.outputs.values())[:1])


def _input_agrees(call: ModuleCall, recording: Recording, agreement: Agreement, subgraph: Subgraph) -> bool:
    inputs = activations_in(call.inputs)
    if inputs and agreement.twin_of(inputs[0]) is None:
        return False
    # The JAX model may have the right input and then change it. A linear layer does nothing before its product.
    return not (recording.module(call.module).kind == "Linear" and subgraph.layer and subgraph.before)


def _first_wrong_call(calls: Sequence[ModuleCall], agreement: Agreement) -> int:
    """The place of the first call that no value of the JAX program shows to be right. At worst it is the last."""
    outputs = {id(array) for call in calls if call.module != ROOT for array in call.outputs.values()}
    first, known_right = len(calls) - 1, 0
    for place in reversed(range(len(calls))):
        call = calls[place]
        for key, array in call.outputs.items():
            if agreement.twin_of(array) is not None:
                known_right |= call.reads.get(key, 0)
        is_missing = activations_in(call.outputs.values()) and not _output_agrees(call, agreement)
        if is_missing and _reads_of(call) & ~known_right:
            first = place
        for array, mask in zip(call.inputs, call.input_reads, strict=False):
            # An input that is some layer's output counts at that layer's place.
            if id(array) not in outputs and agreement.twin_of(array) is not None:
                known_right |= mask
    return first


def _suspects(evidence: Evidence) -> list[Node]:
    """The operations to look at where the cause does not point to any, the likeliest first."""
    subgraph, makers = evidence.subgraph, evidence.agreement.graph.makers
    if subgraph.layer and evidence.input_agreed:
        return [*subgraph.following, *subgraph.layer, *subgraph.before]
    if subgraph.before or subgraph.following:
        return [*subgraph.before, *subgraph.following]
    # Where something is missing at the very end, the place to add it is after the last operation.
    return [makers[value] for value in subgraph.entering if value in makers]


def _lines_of(nodes: Sequence[Node]) -> tuple[list[SourceLine], list[SourceLine]]:
    """The lines of source that made these operations, and the calls that lead to the first of those lines."""
    stacks = []
    for node in nodes:
        if stack := source_lines(node):
            stacks.append(stack)
    if not stacks:
        return [], []
    lines = list(dict.fromkeys(stack[0] for stack in stacks))
    return lines[:_MOST_LINES], stacks[0][1:]
