"""Comparing two traces, and finding the first layer that diverges."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fluximport.errors import FluxImportError
from fluximport.parity.align.false_pairs import UNRELATED, is_mispaired
from fluximport.parity.align.links import ModuleLink, TracedModel
from fluximport.parity.align.module_names import link_modules
from fluximport.parity.align.pairs import NEARBY, OutputPair, pair_up
from fluximport.parity.closeness import check_tolerances
from fluximport.parity.diagnose import layer_hints
from fluximport.parity.diagnose.context_hints import Context, about_surroundings
from fluximport.parity.diagnose.tolerances import Judge
from fluximport.parity.recording import ROOT, Recording
from fluximport.parity.report import Report
from fluximport.parity.row import Row
from fluximport.parity.skips import skipped_names
from fluximport.parity.trace import recording_of
from fluximport.patterns import prefixes
from fluximport.rules.rule import Rule, checked_rules
from fluximport.text import listing


def compare_traces(
    a: Mapping[str, Any],
    b: Mapping[str, Any],
    rules: Rule | Iterable[Rule] = (),
    *,
    names: Mapping[str, str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Compare a PyTorch trace with a Flax one, and name the first layer that diverges.

    An output passes if `max|a - b| <= atol + rtol * max|a|`. NaN never passes. To learn whether a port is right, use
    `verify_rules`: this function is for looking closer, and says nothing of the modules that it cannot pair.

    Names pair up through the rules, as the weights did. A `stack` pairs layer `i` with turn `i` of the scan, and a
    `split` or `concat` pairs each part with its share of the features. A module that is called several times is
    compared call by call. Axes are arranged in whichever usual way agrees best, such as channels last. Two modules of
    one name whose outputs are unrelated count as unmatched if the models go on to agree.

    Args:
        a: The trace from `record_torch`, or any dict of arrays.
        b: The trace from `record_flax`, or any dict of arrays.
        rules: The rules of the import. The models' own outputs fail if one model lacks a layer of the other, unless
            `fresh` or `skip` names that layer.
        names: For a PyTorch module, subtree or pattern, its name in the Flax trace, or else in the checkpoint. One
            leading prefix, such as `transformer`, is found without it.
        rtol: The relative tolerance. By default it follows the coarsest dtype so far: 1e-9 for float64, 1e-4 for
            float32, 1e-2 for float16, 5e-2 for bfloat16 and 0 for integers. With the defaults, an epsilon or an
            activation that is provably wrong fails at any size. In float32 and float64 the default also follows
            rounding that grows gradually through a deep model, up to tenfold. If `rtol` or `atol` is given, those
            alone decide.
        atol: The absolute tolerance, which is 0 by default.

    Returns:
        A report with a row for each compared output, the first that diverges, and often the cause.

    Raises:
        FluxImportError: No output of one trace pairs with any of the other.

    Examples:
        >>> report = fx.compare_traces({"fc": [1.0, 2.0], "out": [3.0]}, {"fc": [1.0, 2.0], "out": [3.5]})
        >>> report.ok, report.first, report.compared
        (False, 'out', ['fc', 'out'])
    """
    check_tolerances(rtol=rtol, atol=atol)
    first, second = recording_of(a), recording_of(b)
    if (first.framework, second.framework) == ("flax", "torch"):
        first, second = second, first
    ours, theirs = TracedModel(first), TracedModel(second)
    listed = checked_rules(rules)
    links, note = link_modules(ours, theirs, listed, dict(names or {}))
    pairs, reasons = pair_up(first, second, links)
    judge = Judge(rtol, atol)
    rows = [judge.row(pair) for pair in pairs]
    for at in reversed(range(len(pairs))):
        if not rows[at].ok and is_mispaired(pairs[at], pairs[at + 1 :], judge.passes):
            reasons[pairs[at].link.a] = "a twin that computes something else"
            del pairs[at], rows[at]
    # Where the rules leave out or resize a layer, such as a head, the models' outputs need not have one shape.
    has_lone_layers = any(side.is_layer(name) for side, left in _unpaired(ours, theirs, pairs) for name in left)
    if has_lone_layers and _rules_change_a_layer(ours, pairs, links, listed):
        kept = [at for at, pair in enumerate(pairs) if pair.link.a != ROOT or pair.output]
        pairs, rows = [pairs[at] for at in kept], [rows[at] for at in kept]
    if not pairs:
        raise FluxImportError(
            f"the traces have nothing to compare. The first has {listing(list(a)) or 'no arrays'}; the second has "
            f"{listing(list(b)) or 'no arrays'}. Pass the rules of the import, or pair the modules with names=."
        )
    paired = {pair.link.a for pair in pairs}
    lone = [name for name in ours.names if name not in paired and ours.is_layer(name)]
    with np.errstate(all="ignore"):
        report = _diagnose(pairs, rows, judge, Context(first, second, lone))
        tolerance_note = _tolerance_note(pairs, report, judge)
    if tolerance_note and not report.ok:
        report, tolerance_note = replace(report, hint=tolerance_note), None
    notes = [note, tolerance_note, *_notes(pairs, report, first, second)]
    if has_lone_layers and any(pair.link.a == ROOT and pair.output is None for pair in pairs):
        notes.append("If the port is meant to lack a layer, such as a head, pass rules that say so with fx.skip.")
    if len(lone) > len(paired):
        notes.append("Most layers have no twin, so this says little. Pass the rules of the import, or names=.")
    return replace(report, _left_out=_left_out(ours, theirs, pairs, reasons), _notes=list(filter(None, notes)))


def _rules_change_a_layer(
    a: TracedModel, pairs: Sequence[OutputPair], links: Sequence[ModuleLink], rules: Sequence[Rule]
) -> bool:
    """Whether the rules skip, or resize with steps of their own, a PyTorch layer that was not compared."""
    paired = {pair.link.a for pair in pairs}
    lone = [name for name in a.names if name not in paired and a.is_layer(name)]
    is_resized = any(link.has_steps and link.a in lone for link in links)
    return is_resized or bool(skipped_names([f"{name}.weight" for name in lone], rules))


def _diagnose(pairs: Sequence[OutputPair], rows: list[Row], judge: Judge, context: Context) -> Report:
    for at, (pair, row) in enumerate(zip(pairs, rows, strict=True)):
        if row.ok and (not judge.has_defaults or _has_other_bounds(pair)):
            continue
        if found := layer_hints.wrong_function(pair, pairs[max(at - NEARBY, 0) : at]):
            rows[at] = replace(row, problem=row.problem or "wrong function")
            return Report(rows, None if pair.input is None else not found[1], found[0])
        if not layer_hints.epsilon_shows(pair):
            if row.ok:
                continue
            if pair in judge.widened:
                return Report(rows, None, layer_hints.ROUNDING)
        rows[at] = replace(row, problem=row.problem or "wrong epsilon")
        agreed = _input_agreed(pair, judge)
        hint = about_surroundings(pairs[: at + 1], agreed, context)
        if agreed is False:
            return Report(rows, agreed, hint or layer_hints.about_input(pair, context.a))
        return Report(rows, agreed, hint or layer_hints.about_layer(pair, pairs[max(at - NEARBY, 0) : at + NEARBY]))
    return Report(rows)


def _has_other_bounds(pair: OutputPair) -> bool:
    """A right output from quite another input only shows that the layer's bounds are drawn differently."""
    return pair.input is not None and pair.input.error.rank > UNRELATED


def _tolerance_note(pairs: Sequence[OutputPair], report: Report, judge: Judge) -> str | None:
    """A note on what passed only through a tolerance that grew, or through one of the user's own."""
    if judge.has_defaults:
        if not report.ok or not judge.widened:
            return None
        return f"From {judge.widened[0].link.a} on, the tolerance follows an error that grew as rounding does."
    for at, (pair, row) in enumerate(zip(pairs, report.rows, strict=True)):
        if not row.ok:
            break
        if not _has_other_bounds(pair):
            found = layer_hints.wrong_function(pair, pairs[max(at - NEARBY, 0) : at])
            if found or layer_hints.epsilon_shows(pair):
                cause = found[0] if found else layer_hints.about_epsilon(pair)
                return f"The tolerance lets a fault pass at {row.name}. {cause}"
    return None


def _input_agreed(pair: OutputPair, judge: Judge) -> bool | None:
    if pair.input is None:
        # Inputs of different sizes explain outputs of different sizes.
        return False if pair.output is None and pair.a_call.inputs and pair.b_call.inputs else None
    # An input that only just passes is no alibi for an output that only just fails.
    return judge.passes(pair, pair.input) and (not pair.output or 3 * pair.input.error.rank <= pair.output.error.rank)


def _unpaired(a: TracedModel, b: TracedModel, pairs: Sequence[OutputPair]) -> Iterator[tuple[TracedModel, list[str]]]:
    """Each side's modules that no pair covers. One PyTorch layer, such as attention, covers all of its twin."""
    ours, theirs = {pair.link.a for pair in pairs}, {pair.link.b for pair in pairs}
    whole = {pair.link.b for pair in pairs if a.is_layer(pair.link.a)}
    yield a, [name for name in a.names if name not in ours]
    yield b, [name for name in b.names if name not in theirs and whole.isdisjoint(prefixes(name))]


def _left_out(
    a: TracedModel, b: TracedModel, pairs: Sequence[OutputPair], reasons: Mapping[str, str]
) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for (side, left), place in zip(_unpaired(a, b, pairs), ("first", "second"), strict=True):
        which = {"torch": "PyTorch", "flax": "Flax"}.get(side.recording.framework)
        where = which if a.recording.framework != b.recording.framework and which else f"the {place} trace"
        for name in filter(side.output_shapes.__contains__, left):
            what = "Layers with weights" if side.is_layer(name) and name in side.recording.modules else "Outputs"
            why = f"with {reasons[name]}" if side is a and name in reasons else "without a twin"
            groups.setdefault(f"{what} in {where} {why}", []).append(name)
        groups[f"Layers with weights in {where} that were never called"] = side.recording.unreached
    return groups


def _notes(pairs: Sequence[OutputPair], report: Report, a: Recording, b: Recording) -> Iterable[str]:
    if names := list(
        dict.fromkeys(p.link.a for p in pairs if layer_hints.epsilons_differ(p) and p.link.a != report.first)
    ):
        yield f"The two sides set another epsilon in {listing(names)}."
    if ROOT not in report.compared and all(any(c.module == ROOT and c.outputs for c in r.calls) for r in (a, b)):
        yield "The models' own outputs were not compared, as one model has layers that the other lacks."
    if not report.ok and not a.is_ordered and not b.is_ordered:
        yield "Neither file records an order of execution, so the order is that of the first file's names."
