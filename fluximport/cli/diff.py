"""Compare two traces layer by layer, or two checkpoints tensor by tensor. Exits 1 on a difference."""

import argparse
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import fluximport as fx
from fluximport.cli.options import add_reading_options, reading_options
from fluximport.cli.output import show
from fluximport.cli.user_code import load_rules
from fluximport.formats.output_kinds import TRACE_VERSION_KEY
from fluximport.storage.local import is_orbax_folder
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
    if is_orbax_folder(Path(arguments.a)) or is_orbax_folder(Path(arguments.b)):
        return False
    with fx.open_checkpoint(arguments.a, raw=True) as a, fx.open_checkpoint(arguments.b, raw=True) as b:
        return TRACE_VERSION_KEY in a.metadata or TRACE_VERSION_KEY in b.metadata


def _open_both(arguments: argparse.Namespace, stack: ExitStack) -> list[Mapping[str, LazyTensor]]:
    """The reading options need fit only one side, since an export of a part holds nothing else."""
    options = reading_options(arguments)
    both: list[Mapping[str, LazyTensor]] = []
    misfits: list[Exception] = []
    for source in (arguments.a, arguments.b):
        if is_orbax_folder(Path(source)):
            from fluximport.saving.saved import open_params

            both.append(stack.enter_context(open_params(source)).tensors)
            if any(options.values()):
                misfits.append(fx.CheckpointError(f"{source}: the reading options do not apply to an Orbax folder"))
            continue
        try:
            both.append(stack.enter_context(fx.open_checkpoint(source, **options)))
        except fx.CheckpointError as error:
            misfits.append(error)
            both.append(plain := stack.enter_context(fx.open_checkpoint(source)))
            if plain.key:
                raise
    if len(misfits) == len(both):
        raise misfits[0]
    return both
