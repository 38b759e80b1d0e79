"""`verify_rules`: import with the rules, run the JAX model, and compare it with what PyTorch recorded.

A port is verified only if all of these hold:

1. The rules import (`port.py`).
2. Each output of the JAX model stands for one of PyTorch's (`outputs.py`, `backbones.py`, or `picked.py`).
3. With both models in float32, each agrees within a fixed limit (`limits.py`).
4. Each tensor that PyTorch read on the way there reaches a leaf that the JAX outputs depend on, or the user's own
   rule skips it (`tensors.py`).

The search for the first layer that differs only explains a refusal, and has no say in it.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.errors import FluxImportError, RuleError
from fluximport.loading.arguments import checked_reading_options, require_weights
from fluximport.loading.importer import match
from fluximport.parity.containers import leaves_in
from fluximport.parity.diagnose.first_difference import Difference, first_difference
from fluximport.parity.recording import ROOT, RecordedOutput, Recording, TorchRun
from fluximport.parity.trace import recording_of
from fluximport.rules.engine.matching import Matching
from fluximport.rules.rule import Rule, checked_rules
from fluximport.targets import Blueprint, Target, target_of
from fluximport.targets.shardings import mesh_of
from fluximport.text import listing, string_literal
from fluximport.verification.backbones import pair_with_backbone, reads_of
from fluximport.verification.inputs import examples_to_try
from fluximport.verification.limits import LIMIT, LIMIT_WITH_ROUNDED_CONSTANTS, is_inexact, relative_error
from fluximport.verification.outputs import ADVICE, Pair, Unpaired, pair_outputs
from fluximport.verification.picked import Paired, Picker, pick
from fluximport.verification.port import Port, import_leaves
from fluximport.verification.tensors import Twins, cut_short, skipped_by, sources_of
from fluximport.verification.verdict import Comparison, Verdict, folded, sentence


def verify_rules(
    source: Any,
    rules: Iterable[Rule],
    trace: Mapping[str, Any],
    *,
    like: Any,
    sharding: Any = None,
    outputs: Picker | None = None,
    **reading_options: Any,
) -> Verdict:
    """Import a checkpoint with these rules, run the JAX model, and compare its outputs with PyTorch's.

    Both models compute in float32 at full precision, whatever their dtypes and devices. PyTorch is not needed.

    Args:
        source: Anything that `open_checkpoint` takes.
        rules: The rules of the import, written by hand or discovered.
        trace: What `record_torch` gave for the PyTorch model with these weights, in eval mode.
        like: A `blueprint` of the JAX model, with the input that PyTorch was given, or with its shapes.
        sharding: As for `import_torch_ckpt`. The model runs on those shards.
        outputs: A function `(ours, theirs) -> (ours, theirs)` that picks what to compare, where the outputs do not
            pair by key or position. It gets both whole outputs, as NumPy arrays in their containers.
        reading_options: As for `open_checkpoint`.

    Returns:
        A `Verdict`, with `ok` and `error`. A wrong port is no error, even if its rules do not import: print the result.

    >>> import torch
    >>> from flax import linen
    >>> model, x = torch.nn.Linear(4, 4).eval(), torch.randn(3, 4)
    >>> like = fx.blueprint(linen.Dense(4), x.numpy())
    >>> fx.verify_rules(model.state_dict(), [], fx.record_torch(model, x), like=like).ok
    True
    """
    recording = recording_of(trace)
    require_verifiable(recording)
    check_arguments(like, outputs)
    with open_checkpoint(source, **checked_reading_options(reading_options)) as checkpoint:
        require_weights(checkpoint)
        target = target_of(like, mesh_of(sharding))
        return check(checkpoint, rules, recording, target, outputs=outputs, sharding=sharding)


def check_arguments(like: Any, outputs: Any) -> None:
    """Raise an error unless `like` can be run, and `outputs` can be called."""
    if inspect.isroutine(like):
        raise RuleError("like is a function: pass the blueprint itself, as in like = fx.blueprint(model, x)")
    if not isinstance(like, Blueprint):
        raise RuleError(
            "a verdict runs the model, so it needs an input: pass like=fx.blueprint(model, x), "
            "or fx.blueprint(params, x, call=forward)."
        )
    if outputs is not None and not callable(outputs):
        raise FluxImportError("outputs= is a function, such as lambda ours, theirs: (ours[0], theirs['logits'])")


def require_verifiable(recording: Recording) -> TorchRun:
    """The run that a trace holds, or an error that says how to record one."""
    again = "Record it with this release: trace = fx.record_torch(model.eval(), x)."
    if recording.framework != "torch":
        raise FluxImportError(f"a verdict needs a trace of the PyTorch model, and this is none. {again}")
    if recording.run is None:
        raise FluxImportError(
            "this trace is of version 1, which does not say what tensors PyTorch read, and may have been computed "
            f"in 16 bits. compare_traces still takes it, but a verdict needs a new one. {again}"
        )
    return recording.run


def check(
    checkpoint: Checkpoint,
    rules: Iterable[Rule],
    recording: Recording,
    target: Target,
    *,
    own_rules: Iterable[Rule] | None = None,
    outputs: Picker | None = None,
    sharding: Any = None,
    diagnose: bool = True,
) -> Verdict:
    """`verify_rules` for an open checkpoint and the target of a blueprint.

    Args:
        own_rules: Those of the rules that the user wrote, if not all. Only their skips excuse a tensor.
        diagnose: Whether to run a wrong port again, to find the first layer that differs.
    """
    assert target.example is not None
    run, all_rules = require_verifiable(recording), checked_rules(rules)
    twins = Twins(checkpoint, recording.samples)
    try:
        matching, leaves = import_leaves(checkpoint, all_rules, target, sharding, twins.held_as)
    except RuleError as error:
        return Verdict([f"The rules do not import. {error}"], import_error=error)
    own = all_rules if own_rules is None else checked_rules(own_rules)
    skipped = skipped_by(matching if own_rules is None else match(checkpoint, own, target))
    judge = _Judge(recording, run, twins, matching, own, skipped, outputs)

    filled = {leaf.slot for leaf in matching.leaves if leaf.slot}
    for example in examples_to_try(target.example, run):
        port = Port(target, example, leaves, filled, recording.constants)
        verdict, reads = judge.verdict(port)
        if verdict.compared and all(comparison.ok for comparison in verdict.compared):
            return verdict
    difference = judge.difference(port, reads, verdict.limit) if diagnose else None
    # If the outputs do not pair and every layer agrees, the models need not differ at all.
    if difference is None or (difference.module == ROOT and not verdict.compared):
        return verdict
    return replace(verdict, difference=difference)


@dataclass(frozen=True)
class _Judge:
    """All that a verdict rests on, apart from the JAX model's run."""

    recording: Recording
    run: TorchRun
    twins: Twins
    matching: Matching
    own_rules: Sequence[Rule]
    skipped: set[str]
    """The checkpoint's tensors that the user's own rules skip."""
    picker: Picker | None

    def verdict(self, port: Port) -> tuple[Verdict, int]:
        """The verdict, and a mask of the tensors behind the outputs that it compared."""
        inputs = {key: array.shape for key, array in self.run.inputs.items()}
        try:
            paired = self._pair(port.output)
        except Unpaired as reason:
            problem = sentence(str(reason) if self.picker else f"{reason} {ADVICE}")
            return Verdict([problem], inputs=inputs), reads_of(self.run.output)

        rounded = [f"{what} in JAX" for what in port.widening.still_rounded]
        rounded += [f"{what} in PyTorch" for what in self.run.rounded]
        limit = LIMIT
        compared = [_compare(pair, limit) for pair in paired.pairs]
        if rounded and LIMIT < max(comparison.error for comparison in compared) <= LIMIT_WITH_ROUNDED_CONSTANTS:
            limit = self._limit_with_rounded_constants(port, paired)
            compared = [_compare(pair, limit) for pair in paired.pairs]
        problems = [str(comparison) for comparison in compared if not comparison.ok]
        if not any(view.theirs.any() for pair in paired.pairs for view in pair.views):
            problems.append("PyTorch's output is empty or all zeros, which shows nothing. Record a trained model.")

        reads = reads_of(paired.their_outputs)
        read = self.run.names(reads)
        live = port.slots_behind(paired.our_places)
        dropped, absent = self.twins.lost(read, sources_of(self.matching, live) | self.skipped, self.own_rules)
        problems += self._about_lost_tensors(dropped, absent)

        verdict = Verdict(
            problems,
            compared,
            limit,
            inputs,
            paired.backbone,
            dropped=[*dropped, *absent],
            unreached_tensors=self.twins.unread(read, self.matching.tensors),
            unreached_leaves=[slot.path for slot in port.slots if slot not in live],
            notes=[*self._notes(read, dropped), *_about_rounding(rounded, compared)],
        )
        return verdict, reads

    def difference(self, port: Port, reads: int, limit: float) -> Difference | None:
        """The first layer that differs, among those whose tensors are in the mask `reads`."""
        sources = {leaf.slot: set(leaf.value.sources()) for leaf in self.matching.leaves}
        bits = {name: 1 << bit for bit, recorded in enumerate(self.run.tensors) for name in self.twins.of(recorded)}
        masks = [sum({bits.get(name, 0) for name in sources.get(slot, ())}) for slot in port.slots]
        with port.target.context():
            return first_difference(
                self.recording, reads, port.widening.program, port.arrays, masks, limit, self.twins.altered
            )

    def _pair(self, ours: Any) -> Paired:
        if self.picker is not None:
            return pick(self.picker, ours, self.run.output)
        if not any(leaves_in(ours)):
            raise Unpaired("the JAX model returns no array.")
        skipped = self._mask_of(self.skipped)

        def is_wanted(output: RecordedOutput) -> bool:
            return not output.reads & skipped

        backbone = None
        try:
            pairs = pair_outputs(ours, self.run.output, is_wanted)
        except Unpaired:
            imported = self._mask_of({name for leaf in self.matching.leaves for name in leaf.value.sources()})
            found = pair_with_backbone(ours, self.recording, self.run, is_wanted, imported)
            if found is None:
                raise
            backbone, pairs = found
        return Paired(pairs, [pair.place for pair in pairs], [pair.output for pair in pairs], backbone)

    def _limit_with_rounded_constants(self, port: Port, paired: Paired) -> float:
        if self.run.rounded or port.widening.computes_narrow:
            return LIMIT_WITH_ROUNDED_CONSTANTS
        # A fault in a constant makes it unknown to PyTorch, and that alone must not excuse the fault.
        nudged = self._pair(port.nudged_output())
        effects = [
            relative_error(after.views[0].ours, before.views[0].ours)
            for before, after in zip(paired.pairs, nudged.pairs, strict=True)
        ]
        return min(LIMIT + max(effects), LIMIT_WITH_ROUNDED_CONSTANTS)

    def _mask_of(self, names: set[str]) -> int:
        """The mask of the recorded tensors that are among these of the checkpoint."""
        return sum(1 << bit for bit, name in enumerate(self.run.tensors) if names.intersection(self.twins.of(name)))

    def _about_lost_tensors(self, dropped: Sequence[str], absent: Sequence[str]) -> Iterator[str]:
        imported = {name for leaf in self.matching.leaves for name in leaf.value.sources()}
        reasons = {
            "no leaf takes that": [name for name in dropped if name not in imported],
            "the JAX output does not depend on all of that": [name for name in dropped if name in imported],
            "the checkpoint lacks that": absent,
        }
        for reason, names in reasons.items():
            if names:
                yield (
                    f"PyTorch read {folded(names)} on the way to the output, and {reason}. Add what is missing or, "
                    f"if the JAX model rightly does without, say so with the rule fx.skip({string_literal(names[0])})."
                )

    def _notes(self, read: Sequence[str], dropped: Sequence[str]) -> Iterator[str]:
        if rows := {name: self.run.rows[name] for name in read if name in self.run.rows}:
            parts = [f"{total - count} of the {total} in {name}" for name, (count, total) in rows.items()]
            yield f"Rows that the run did not reach: {listing(parts, 4)}."
        if cut := cut_short(self.matching):
            yield f"The rules import only a part of {folded(cut)}."
        if skipped := [name for recorded in read for name in self.twins.of(recorded) if name in self.skipped]:
            yield f"PyTorch read {folded(skipped)}, which your rules skip."
        if unused := [name for name in self.matching.unused if name not in dropped]:
            yield f"No leaf takes {folded(unused)}, so an import needs fx.skip for that, or unused='ignore'."


def _about_rounding(rounded: Sequence[str], compared: Sequence[Comparison]) -> Iterator[str]:
    if rounded and any(comparison.error > LIMIT for comparison in compared):
        yield f"The rounding of 16 bits remains in {listing(rounded, 3)}. Build that in float32 for a closer check."


def _compare(pair: Pair, limit: float) -> Comparison:
    errors = [relative_error(view.ours, view.theirs) for view in pair.views]
    error, view = min(zip(errors, pair.views, strict=True), key=lambda scored: scored[0])
    are_inexact = is_inexact(view.ours) and is_inexact(view.theirs)
    is_ok = error <= limit if are_inexact else np.array_equal(view.ours, view.theirs)
    return Comparison(pair.place, pair.output.name, view.theirs.shape, view.how, error, is_ok)
