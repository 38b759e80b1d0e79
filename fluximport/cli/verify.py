"""Check that a JAX model, imported with some rules, computes what a recorded PyTorch model did."""

import argparse

import fluximport as fx
from fluximport.cli import options
from fluximport.cli.output import show
from fluximport.cli.user_code import load_object, load_rules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, hf://org/repo or a URL")
    parser.add_argument("--trace", required=True, metavar="FILE", help="a saved trace from fx.record_torch")
    parser.add_argument(
        "--like", required=True, metavar="FILE.py:NAME|MODULE:NAME", help="an fx.blueprint of the JAX model"
    )
    parser.add_argument("--rules", metavar="FILE.py[:NAME]|MODULE[:NAME]", help="a rule list, by default named RULES")
    parser.add_argument(
        "--outputs", metavar="FILE.py:NAME|MODULE:NAME", help="a function (ours, theirs) that picks what to compare"
    )
    parser.add_argument("--sharding", metavar="FILE.py:NAME|MODULE:NAME", help="how to shard the leaves, as on import")
    options.add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    verdict = fx.verify_rules(
        arguments.source,
        load_rules(arguments.rules),
        fx.Trace.load(arguments.trace),
        like=load_object(arguments.like),
        sharding=None if arguments.sharding is None else load_object(arguments.sharding),
        outputs=None if arguments.outputs is None else load_object(arguments.outputs),
        **options.reading_options(arguments),
    )
    show(verdict)
    return 0 if verdict.ok else 1
