"""The `brainharmony` command."""

import argparse
import sys
from collections.abc import Sequence

import fluximport as fx
from brainharmony.data.scans import WINDOWS
from brainharmony.study.embed import embed


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = vars(_parser().parse_args(argv))
    del options["command"]
    try:
        written = embed(**options, progress=True)
    except (fx.FluxImportError, OSError) as error:
        print(_printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for scan, output in written.items():
        print(_printable(f"{scan} -> {output}"))
    return 0


def _printable(text: str) -> str:
    """A file's name must not drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="brainharmony", description="The Brain-Harmony models, in Flax.")
    about = "Embed fMRI scans. Each gives a safetensors file of tokens, their mask and a pooled vector."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("embed", help="embed fMRI scans", description=about).add_argument
    add("checkpoint", metavar="CHECKPOINT", help="an fMRI checkpoint, such as harmonix-f/model.pth")
    add("scans", metavar="SCAN", nargs="+", help="regions by time: .csv, .tsv, .gz, .npy, safetensors or latent")
    add("--tr", type=float, required=True, metavar="SECONDS", help="the scans' repetition time")
    add("--out", required=True, metavar="DIR", help="the folder to write to")
    add("--gradients", metavar="FILE", help="the gradient table, for geometric positions")
    add("--eigenmodes", metavar="FILE", help="the eigenmode table, for geometric positions")
    add("--part", choices=["target", "online"], default="target", help="which encoder (default: target)")
    add("--heads", type=_positive, metavar="N", help="attention heads (default: width / 64)")
    add("--windows", type=_positive, default=WINDOWS, metavar="N", help="windows to pad to (default: %(default)s)")
    add("--regions", type=_positive, metavar="N", help="the region count, where no table or checkpoint gives it")
    add("--rows", choices=["regions", "time"], help="what a table's rows are; a square table needs it")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in (default: float32)")
    return parser
