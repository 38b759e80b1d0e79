"""What a command prints, and what it may replace."""

import argparse
import os
import sys

from fluximport.errors import CheckpointError


def show(text: object) -> None:
    """Print, escaping what the output's encoding lacks as a Python literal would."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding))


def refuse_to_replace(path: str, arguments: argparse.Namespace) -> None:
    if os.path.lexists(path) and not arguments.force:
        raise CheckpointError(f"{path} exists already. Pass --force to replace it.")
