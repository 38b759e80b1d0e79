"""Compare two traces layer by layer, or two checkpoints tensor by tensor. Exits 1 on a difference."""

import argparse
from contextlib import ExitStack

import fluximport as fx
from fluximport.cli.diff_sources import open_both
from fluximport.cli.options import add_reading_options, reading_options
from fluximport.cli.output import show
from fluximport.cli.user_code import load_rules
from fluximport.formats.orbax_files import find_orbax_folder
from fluximport.formats.output_kinds import TRACE_VERSION_KEY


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
            raise argparse.ArgumentError(None, "the reading options, such as --key, are for checkpoints")
        a, b = fx.Trace.load(arguments.a), fx.Trace.load(arguments.b)
        report = fx.compare_traces(a, b, load_rules(arguments.rules), names=dict(arguments.name), **tolerances)
        text = str(report)
    else:
        with ExitStack() as stack:
            tensors = open_both(arguments.a, arguments.b, reading_options(arguments), stack)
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
    if arguments.parts or arguments.adapter or arguments.dequantize:
        return False
    if find_orbax_folder(arguments.a) or find_orbax_folder(arguments.b):
        return False
    options = {"raw": True, "verify": arguments.verify}
    with fx.open_checkpoint(arguments.a, **options) as a, fx.open_checkpoint(arguments.b, **options) as b:
        return TRACE_VERSION_KEY in a.metadata or TRACE_VERSION_KEY in b.metadata
