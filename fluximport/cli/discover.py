"""Find the rules for a JAX model from a recorded PyTorch trace, and prove them."""

import argparse

import fluximport as fx
from fluximport.cli import options
from fluximport.cli.output import refuse_to_replace, show
from fluximport.cli.user_code import load_object


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, hf://org/repo or a URL")
    parser.add_argument("--trace", required=True, metavar="FILE", help="a saved trace from fx.record_torch")
    parser.add_argument(
        "--like", required=True, metavar="FILE.py:NAME|MODULE:NAME", help="an fx.blueprint of the JAX model"
    )
    parser.add_argument("--out", metavar="RULES.py", help="write the rules here, proven or not")
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    options.add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, to keep JAX out of the start-up time of `inspect`.
    from fluximport.discovery import discover_rules

    out = None if arguments.out is None else refuse_to_replace(arguments.out, arguments)
    trace, like = fx.Trace.load(arguments.trace), load_object(arguments.like)
    found = discover_rules(arguments.source, trace, like=like, **options.reading_options(arguments))
    show(found)
    if out is not None and (found.ok or found.rules):
        found.save(out)
    return 0 if found.ok else 1
