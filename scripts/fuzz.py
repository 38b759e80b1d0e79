"""Fuzz one of the file parsers with atheris (`pip install atheris`, beside the dev extra).

    python scripts/fuzz.py zip --seconds 600

The run fails on any exception but CheckpointError, on an input that takes 10 seconds, and on 2 GiB of memory.
The input at fault is saved in the work folder.
"""

import argparse
import re
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

with atheris.instrument_imports(include=["fluximport"]):
    from fluximport.formats import limits

from tests.formats.samples import PARSERS, read_everything, samples_for

# These keep a run on its own parser. The pickle run takes any input, and so covers detection too.
STARTS = {
    "latent": rb"\0{4}",
    "index": rb"\s*\{",
    "safetensors": rb".{4}\0{4}\s*\{",
    "tar": rb".{257}ustar",
    "distributed": rb"\x80.{,32}torch\.distributed",
    "nemo": rb".{257}ustar",
    "baselines": rb"PK\x03\x04.*policy\.pth",
    "zip": rb"PK\x03\x04",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parser", choices=PARSERS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--work", type=Path, help="folder for the corpus; by default a new temporary one")
    arguments = parser.parse_args()

    work = arguments.work or Path(tempfile.mkdtemp(prefix="fluximport-fuzz-"))
    corpus, files = work / "corpus", work / "files"
    corpus.mkdir(parents=True, exist_ok=True)
    files.mkdir(exist_ok=True)
    for number, sample in enumerate(samples_for(arguments.parser, files)):
        (corpus / f"sample-{number}").write_bytes(sample)

    # A small file may rightly expand to 1 GiB, and writing that out again and again would find nothing.
    limits.EXPANSION_BYTES = 16 << 20
    warnings.simplefilter("error")
    path = files / "input"
    start = re.compile(STARTS.get(arguments.parser, b""), re.DOTALL)

    def attempt(data: bytes) -> None:
        if not start.match(data):
            return
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        read_everything(path)

    options = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], str(corpus), *options, f"-artifact_prefix={work}/"], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
