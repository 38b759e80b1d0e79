"""Printing text that may hold names from a file."""

import sys


def show(text: object) -> None:
    """Print, escaping what the output's encoding lacks as a Python literal would."""
    encoding = sys.stdout.encoding or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding))
