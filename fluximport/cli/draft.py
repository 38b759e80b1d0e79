"""Print a rules file to start from."""

import argparse

import fluximport as fx
from fluximport.cli import options
from fluximport.cli.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, hf://org/repo or a URL")
    options.add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, to keep the rule engine out of the start-up time of `inspect`.
    from fluximport.diagnostics.draft import draft_rules

    with fx.open_checkpoint(arguments.source, **options.reading_options(arguments)) as checkpoint:
        show(draft_rules(checkpoint).removesuffix("\n"))
    return 0
