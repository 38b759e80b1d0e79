"""Convert a checkpoint to Flax parameters, one leaf at a time."""

import argparse

import fluximport as fx
from fluximport.cli import options
from fluximport.cli.output import refuse_to_replace, show
from fluximport.text import format_bytes, printable

_DTYPE_ALIASES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a folder, hf://org/repo or a URL")
    parser.add_argument("out", help="a .safetensors file, or else an Orbax folder")
    options.add_mapping_options(parser)
    options.add_reading_options(parser)
    parser.add_argument("--dtype", type=floating_dtype, help="cast floating leaves, for example to bfloat16")
    parser.add_argument(
        "--missing", choices=["error", "keep"], default="error", help="what to do about leaves that no tensor reaches"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")


def floating_dtype(name: str) -> str:
    name = _DTYPE_ALIASES.get(name, name)
    if not name.startswith(("float", "bfloat")):
        raise argparse.ArgumentTypeError("it must be a floating type, such as bfloat16, float16 or float32")
    return name


def run(arguments: argparse.Namespace) -> int:
    if arguments.rules is None and arguments.like is None:
        raise argparse.ArgumentError(
            None, "give --rules, --like or both; `fluximport draft` writes rules to start from"
        )
    output = arguments.out if arguments.dry_run else refuse_to_replace(arguments.out, arguments)
    settings = options.mapping_options(arguments) | options.reading_options(arguments)
    with fx.plan_import(
        arguments.source, dtype=arguments.dtype, missing=arguments.missing, progress=True, **settings
    ) as plan:
        if arguments.dtype == "float64" and not any(row.dtype == "float64" for row in plan.rows):
            raise fx.RuleError("JAX would narrow float64 to float32. Set JAX_ENABLE_X64=1 to keep it.")
        if arguments.dry_run:
            from rich.console import Console

            console = Console()
            # A pipe has no width to wrap the table to.
            (console.print if console.is_terminal else show)(plan)
            return 0
        plan.save(output)
    size = format_bytes(sum(row.nbytes for row in plan.rows))
    show(f"Wrote {len(plan.rows)} leaves, {size}, to {printable(str(output))}")
    return 0
