"""Compare two traces layer by layer, or two checkpoints tensor by tensor. Exits 1 on a difference."""

import argparse
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import fluximport as fx
from fluximport.cli.options import add_reading_options, reading_options
from fluximport.cli.output import show
from fluximport.cli.user_code import load_rules
from fluximport.formats.orbax_files import find_orbax_folder
from fluximport.formats.output_kinds import TRACE_VERSION_KEY
from fluximport.tensors import LazyTensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the PyTorch trace, or a checkpoint")
    parser.add_argument("b", metavar="B", help="the Flax trace, or another checkpoint")
    parser.add_argument(
        "--rules", metavar="FILE.py[:NAME]|MODULE:NAME", help="the import's rules, to pair the names of traces"
    )
    parser.add_argument(
        "--name",
        action="append",
        type=_pair,
        default=[],
        metavar="OURS=THEIRS",
        help="pair a module of trace A with one of trace B; may be repeated",
    )
    parser.add_argument("--traces", action="store_true", help="take A and B for traces, whatever wrote them")
    parser.add_argument("--rtol", type=float, help="tolerance, as a share of an array's largest magnitude")
    parser.add_argument("--atol", type=float, help="absolute tolerance")
    parser.add_argument("--plot", metavar="FILE.png", help="draw error against depth")
    add_reading_options(parser)


def _pair(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OURS=THEIRS")
    return ours, theirs


def run(arguments: argparse.Namespace) -> int:
    from fluximport.parity.report import Report, table
    from fluximport.parity.weights import compare_checkpoints

    tolerances = {"rtol": arguments.rtol, "atol": arguments.atol}
    if _are_traces(arguments):
        if any(reading_options(arguments).values()):
            raise argparse.ArgumentError(None, "--key, --select, --strip-prefix and --raw are for checkpoints")
        a, b = fx.Trace.load(arguments.a), fx.Trace.load(arguments.b)
        report = fx.compare_traces(a, b, load_rules(arguments.rules), names=dict(arguments.name), **tolerances)
        text = str(report)
    else:
        with ExitStack() as stack:
            tensors = _open_both(arguments, stack)
            report = Report(compare_checkpoints(*tensors, **tolerances))
        failed, total = [row for row in report.rows if not row.ok], len(report.rows)
        text = (
            f"{table(failed)}\n\n{len(failed)} of {total} tensors differ." if failed else f"All {total} tensors agree."
        )
    show(text)
    if arguments.plot:
        report.plot(arguments.plot)
    return 0 if report.ok else 1


def _are_traces(arguments: argparse.Namespace) -> bool:
    if arguments.traces or arguments.rules or arguments.name:
        return True
    if find_orbax_folder(arguments.a) or find_orbax_folder(arguments.b):
        return False
    with fx.open_checkpoint(arguments.a, raw=True) as a, fx.open_checkpoint(arguments.b, raw=True) as b:
        return TRACE_VERSION_KEY in a.metadata or TRACE_VERSION_KEY in b.metadata


def _open_both(arguments: argparse.Namespace, stack: ExitStack) -> list[Mapping[str, LazyTensor]]:
    """Each reading option need fit only one side, since an export of a part holds nothing else."""
    options = {name: value for name, value in reading_options(arguments).items() if value not in (None, False)}
    both: list[Mapping[str, LazyTensor]] = []
    left_out: list[dict[str, fx.CheckpointError]] = []
    for source in (arguments.a, arguments.b):
        if folder := find_orbax_folder(source):
            from fluximport.saving.saved import open_orbax

            left_out.append(dict.fromkeys(options, folder.error("the reading options do not apply to an Orbax folder")))
            both.append(stack.enter_context(open_orbax(folder)).tensors)
        else:
            left_out.append(_absent_parts(source, options))
            fitting = {name: value for name, value in options.items() if name not in left_out[-1]}
            both.append(stack.enter_context(fx.open_checkpoint(source, **fitting)))
    for name, error in left_out[0].items():
        if name in left_out[1]:
            raise error
    return both


def _absent_parts(source: str, options: Mapping[str, Any]) -> dict[str, fx.CheckpointError]:
    """Which of `key` and `select` name a part that this source lacks, each with its error. Others are raised."""
    absent: dict[str, fx.CheckpointError] = {}
    key, select, raw = options.get("key"), options.get("select"), options.get("raw", False)
    if not (key or select):
        return absent
    with fx.open_checkpoint(source, raw=True) as whole:
        try:
            weights = fx.open_checkpoint(whole, key=key, raw=raw) if key or raw else _found_weights(source)
        except fx.CheckpointError as error:
            # Only a flat file stands for a key. One with other keys holds other weights.
            if not key or any(f"{name}.".startswith(f"{key}.") for name in whole):
                raise
            if (weights := _found_weights(source)).key:
                raise
            absent["key"] = error
        try:
            fx.open_checkpoint(weights, select=select)
        except fx.CheckpointError as error:
            if any(f"{name}.".startswith(f"{select}.") for name in weights):
                raise
            absent["select"] = error
    return absent


def _found_weights(source: str) -> fx.Checkpoint:
    """The source's weights, for their names alone."""
    with fx.open_checkpoint(source) as weights:
        return weights
