"""What a command prints, and what it may replace."""

import argparse
import os
import sys

from fluximport.storage.output import Output, resolve_output


def show(text: object) -> None:
    """Print, escaping what the output's encoding lacks as a Python literal would."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding))


def refuse_to_replace(path: str | os.PathLike[str], arguments: argparse.Namespace) -> Output:
    """The output, which must be free unless `--force` was given."""
    output = resolve_output(path)
    if arguments.force:
        return output.forced()
    refusal = "it exists already. Pass --force to replace it."
    if output.exists():
        raise output.error(refusal)
    return output.only_if_free(refusal)
