"""Write saved parameters as a PyTorch checkpoint or a PEFT adapter, by running the rules backwards."""

import argparse
import json
from typing import Any

import fluximport as fx
from fluximport.cli import convert, options
from fluximport.cli.output import refuse_to_replace, show
from fluximport.formats.earlier_weights import weight_files
from fluximport.storage.output import Output, resolve_output
from fluximport.text import printable

_WHOLE_MODEL_OPTIONS = ("dtype", "resize", "config", "max_shard_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("params", help="what `convert` or fx.save_params wrote")
    parser.add_argument("out", help="a .pt or .safetensors file, or a folder for from_pretrained")
    parser.add_argument("--template", required=True, metavar="SOURCE", help="any checkpoint of the PyTorch model")
    options.add_mapping_options(parser)
    options.add_reading_options(parser)
    parser.add_argument(
        "--as-adapter", action="store_true", help="write LoRA factors for PEFT, instead of merging them"
    )
    parser.add_argument(
        "--dtype", type=convert.floating_dtype, help="of the floating tensors, instead of the template's"
    )
    parser.add_argument("--resize", action="store_true", default=None, help="let tensors take the parameters' size")
    parser.add_argument(
        "--config", type=_json_object, metavar="JSON", help="for a folder: keys to change in config.json"
    )
    parser.add_argument("--max-shard-bytes", type=int, metavar="N", help="for a folder; the default is 5 GB")


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"use_cache": false}'""")


def run(arguments: argparse.Namespace) -> int:
    if arguments.rules is None and arguments.like is None:
        raise argparse.ArgumentError(None, "give the --rules, the --like or both that the import used")
    whole = {name: value for name in _WHOLE_MODEL_OPTIONS if (value := getattr(arguments, name)) is not None}
    if arguments.as_adapter and whole:
        flag = next(iter(whole)).replace("_", "-")
        raise argparse.ArgumentError(None, f"--{flag} is for a whole model, and not for --as-adapter")
    out = _output(arguments)
    settings = options.mapping_options(arguments) | options.reading_options(arguments)
    if arguments.as_adapter:
        fx.export_adapter(arguments.params, out, template=arguments.template, **settings)
    else:
        fx.export_torch_ckpt(arguments.params, out, template=arguments.template, progress=True, **whole, **settings)
    show(f"Wrote {printable(arguments.out)}")
    return 0


def _output(arguments: argparse.Namespace) -> Output:
    """A folder needs `--force` only if it holds weights, since its other files stay."""
    from fluximport.exporting.model_folder import ADAPTER, STEMS

    out = resolve_output(arguments.out)
    if arguments.force or not out.is_folder():
        return refuse_to_replace(out, arguments)
    for stem in [ADAPTER] if arguments.as_adapter else STEMS:
        for name in weight_files(out, stem):
            refuse_to_replace(out / name, arguments)
    return out
