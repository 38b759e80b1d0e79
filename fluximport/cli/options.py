"""Options that several commands share."""

import argparse
from typing import Any


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", help="dotted path of the dict that holds the weights")
    parser.add_argument("--select", help="keep only this subtree, and drop its prefix")
    parser.add_argument(
        "--strip-prefix", metavar="PREFIX", help="drop this prefix from the names that have it"
    )
    parser.add_argument("--raw", action="store_true", help="every tensor in the file, under its full path")


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("key", "select", "strip_prefix", "raw")}
