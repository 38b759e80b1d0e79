"""Find the rules for a JAX model from a recorded PyTorch trace, and verify them."""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path

import fluximport as fx
from fluximport.checkpoint.checkpoint import files_of
from fluximport.cli import options
from fluximport.cli.output import refuse_to_replace, show
from fluximport.cli.user_code import load_object, load_rules
from fluximport.storage.output import resolve_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, hf://org/repo or a URL")
    parser.add_argument("--trace", required=True, metavar="FILE", help="a saved trace from fx.record_torch")
    parser.add_argument(
        "--like", required=True, metavar="FILE.py:NAME|MODULE:NAME", help="an fx.blueprint of the JAX model"
    )
    parser.add_argument(
        "--rules", metavar="FILE.py[:NAME]|MODULE:NAME", help="rules of your own to keep; NAME defaults to RULES"
    )
    parser.add_argument("--out", metavar="RULES.py", help="write the rules here, verified or not")
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    options.add_reading_options(parser)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, to keep JAX out of the start-up time of `inspect`.
    from fluximport.discovery import discover_rules
    from fluximport.discovery.result import RULE_FILE

    out = None if arguments.out is None else refuse_to_replace(arguments.out, arguments)
    trace, like = fx.Trace.load(arguments.trace), load_object(arguments.like)
    with ExitStack() as stack:
        checkpoint = stack.enter_context(fx.open_checkpoint(arguments.source, **options.reading_options(arguments)))
        if out is not None:
            specs = [arguments.like, arguments.rules or ""]
            inputs = [arguments.trace, *specs, *(spec.rpartition(":")[0] for spec in specs)]
            others = (resolve_output(path).open() for path in inputs if Path(path).is_file())
            out = out.protecting([*files_of(checkpoint), *(stack.enter_context(closing(file)) for file in others)])
            out.check_file(RULE_FILE)
        found = discover_rules(checkpoint, trace, like=like, rules=load_rules(arguments.rules))
        show(found)
        if out is not None and (found.ok or found.rules):
            found.save(out)
    return 0 if found.ok else 1
