"""Options that several commands share."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from fluximport.checkpoint.precision import DENSE_DTYPES
from fluximport.cli.user_code import load_object, load_rules


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="dotted path of the dict that holds the weights")
    parser.add_argument("--select", help="keep only this subtree, and drop its prefix")
    parser.add_argument("--strip-prefix", metavar="PREFIX", help="drop this prefix from the names that have it")
    parser.add_argument("--raw", action="store_true", help="every tensor in the file, under its full path")
    parser.add_argument(
        "--dequantize",
        nargs="?",
        const=True,
        type=lambda text: text or True,
        default=False,
        choices=[*DENSE_DTYPES, True],
        metavar="DTYPE",
        help="decode the weights that config.json describes as quantized, by default to the model's dtype",
    )
    parser.add_argument(
        "--no-verify", dest="verify", action="store_const", const=False, help="read a zip even if its CRCs are wrong"
    )
    parser.add_argument("--adapter", metavar="FOLDER|FILE", help="merge this PEFT or kohya LoRA into the weights")
    parser.add_argument(
        "--parts",
        action="append",
        type=_cut,
        metavar="PATTERN=AXIS",
        help="join tensor-parallel files, in which these tensors are cut on this axis; may be repeated",
    )


def with_bare_flags(words: Sequence[str]) -> list[str]:
    """argparse would take a path that follows `--dequantize` for its dtype."""
    pairs = zip(words, [*words[1:], ""], strict=False)
    return [f"{word}=" if word == "--dequantize" and after not in DENSE_DTYPES else word for word, after in pairs]


def _cut(text: str) -> tuple[str, int | None]:
    if (found := re.fullmatch(r"(.+)=(-?[0-9]+|none)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form PATTERN=AXIS, such as '**.wq.weight=0'")
    return found[1], None if found[2] == "none" else int(found[2])


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("key", "select", "strip_prefix", "raw", "verify", "dequantize", "adapter")
    return {name: getattr(arguments, name) for name in names} | {"parts": arguments.parts and dict(arguments.parts)}


def add_mapping_options(parser: argparse.ArgumentParser) -> None:
    """The options of the commands that run rules and write a file."""
    parser.add_argument("--rules", metavar="FILE.py[:NAME]|MODULE:NAME", help="a list of rules; NAME defaults to RULES")
    parser.add_argument(
        "--like",
        metavar="FILE.py:NAME|MODULE:NAME",
        help="the JAX model, to infer rules from: an fx.blueprint, a module, or a function that builds one",
    )
    parser.add_argument(
        "--unused", choices=["error", "warn", "ignore"], default="error", help="what to do about unclaimed tensors"
    )
    parser.add_argument("--force", action="store_true", help="replace an existing output")


def mapping_options(arguments: argparse.Namespace) -> dict[str, Any]:
    like = None if arguments.like is None else load_object(arguments.like)
    return {"rules": load_rules(arguments.rules), "like": like, "unused": arguments.unused}
