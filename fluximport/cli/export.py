"""Write saved Flax parameters as a PyTorch checkpoint, by running the rules backwards."""

import argparse
from pathlib import Path

import fluximport as fx
from fluximport.cli import options
from fluximport.cli.output import refuse_to_replace, show
from fluximport.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("params", help="what `convert` or fx.save_params wrote")
    parser.add_argument("out", help="a .pt or .safetensors file, or a folder for transformers")
    parser.add_argument("--template", required=True, metavar="SOURCE", help="any checkpoint of the PyTorch model")
    options.add_mapping_options(parser)
    options.add_reading_options(parser)
    parser.add_argument("--max-shard-bytes", type=int, metavar="N", help="for a folder; the default is 5 GB")


def run(arguments: argparse.Namespace) -> int:
    if arguments.rules is None and arguments.like is None:
        raise argparse.ArgumentError(None, "give the --rules, the --like or both that the import used")
    out = Path(arguments.out)
    # A folder's other files, such as config.json, stay as they are.
    for path in out.glob("model*.safetensors*") if out.is_dir() else [out]:
        refuse_to_replace(str(path), arguments)
    fx.export_torch_ckpt(
        arguments.params,
        out,
        template=arguments.template,
        max_shard_bytes=arguments.max_shard_bytes,
        progress=True,
        **options.mapping_options(arguments),
        **options.reading_options(arguments),
    )
    show(f"Wrote {printable(arguments.out)}")
    return 0
