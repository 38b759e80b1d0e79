"""Move PyTorch and safetensors checkpoints into Flax, and back."""

import argparse
import os
import sys
from collections.abc import Sequence

from fluximport import __version__
from fluximport.cli import convert, diff, discover, draft, export, inspect, options, verify
from fluximport.dependencies import explaining_imports
from fluximport.errors import FluxImportError
from fluximport.text import printable

_COMMANDS = {
    "inspect": inspect,
    "draft": draft,
    "discover": discover,
    "verify": verify,
    "convert": convert,
    "export": export,
    "diff": diff,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fluximport", description=__doc__)
    parser.add_argument("--version", action="version", version=f"fluximport {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(options.with_bare_flags(sys.argv[1:] if argv is None else argv))
    try:
        with explaining_imports():
            status: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except argparse.ArgumentError as error:
        commands.choices[arguments.command].error(str(error))
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Keep the exit from flushing into the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FluxImportError, OSError) as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return status
