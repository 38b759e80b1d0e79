"""Fuzz one of the file parsers with atheris (`pip install atheris`, beside the dev extra).

    python scripts/fuzz.py zip --seconds 600

The run fails on any exception but the library's own, on an input that takes 10 seconds, and on 2 GiB of memory.
The input at fault is saved in the work folder.
"""

import argparse
import gzip
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import safetensors.numpy

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

with atheris.instrument_imports(include=["fluximport"]):
    import fluximport.checkpoint  # noqa: F401 - a later import would not be instrumented
    from fluximport.errors import FluxImportError
    from fluximport.formats import limits

from tests.formats.samples import DESCRIPTIONS, PARSERS, described_samples, read_described, read_everything, samples_for

RELEASED_TRACE = Path(__file__).resolve().parents[1] / "tests/released/0.3/trace.safetensors"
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


Target = tuple[list[bytes], Callable[[bytes], None]]


def container(parser: str, files: Path) -> Target:
    path = files / "input"
    start = re.compile(STARTS.get(parser, b""), re.DOTALL)

    def attempt(data: bytes) -> None:
        if start.match(data):
            path.unlink(missing_ok=True)
            path.write_bytes(data)
            read_everything(path)

    return samples_for(parser, files), attempt


def description(parser: str, files: Path) -> Target:
    """An input's first byte picks a sample, and the rest replaces one of its files."""
    paths = described_samples(parser, files)

    def attempt(data: bytes) -> None:
        if data:
            path = paths[data[0] % len(paths)]
            path.unlink()
            path.write_bytes(data[1:])
            with suppress(FluxImportError), warnings.catch_warnings(action="ignore", category=UserWarning):
                read_described(path)

    return [bytes([number]) + path.read_bytes() for number, path in enumerate(paths)], attempt


def rank_file(parser: str, files: Path) -> Target:
    """An input is the text that says where the second of two ranks' slices belong."""
    slices = {"rows": np.ones((2, 3), np.float32), "scalar": np.ones((), np.float32)}

    def write_rank(rank: int, places: str) -> None:
        path = files / f"shard-{rank:05}-model-00001-of-00001.safetensors"
        safetensors.numpy.save_file(slices, path, {"DCP_SHARDING_INFO": places})

    def attempt(data: bytes) -> None:
        write_rank(2, data.decode(errors="replace"))
        read_everything(files)

    write_rank(1, '{"rows": {"saved_offsets": [0, 0]}}')
    return [b'{"rows": {"saved_offsets": [2, 0]}, "scalar": {"saved_offsets": []}}'], attempt


def trace_file(parser: str, files: Path) -> Target:
    """An input replaces the JSON in the metadata of a trace, which is then loaded and compared with itself."""
    with atheris.instrument_imports(include=["fluximport"]):
        from fluximport import Trace, compare_traces

    path = files / "input.safetensors"
    with safetensors.safe_open(RELEASED_TRACE, "np") as sample:
        arrays, metadata = {name: sample.get_tensor(name) for name in sample.keys()}, sample.metadata()  # noqa: SIM118

    def attempt(data: bytes) -> None:
        safetensors.numpy.save_file(arrays, path, metadata | {"recording": data.decode(errors="replace")})
        with suppress(FluxImportError):
            trace = Trace.load(path)
            str(compare_traces(trace, trace))

    return [metadata["recording"].encode()], attempt


def series_companion(parser: str, files: Path) -> Target:
    """The tables that say which regions a series has, and which of its volumes were censored."""
    with atheris.instrument_imports(include=["brainharmony"]):
        from brainharmony import InputError, read_scan

    series = files / "sub-01_task-rest_timeseries.tsv"
    series.write_text("a\tb\tc\n1\t5\t2\n2\t3\t7\n4\t1\t3\n3\t2\t9\n")
    if parser == "atlas":
        path = atlas = files / "atlas_dseg.tsv"
        samples = [b"index\tlabel\tindex_17network\n1\ta\t3\n2\tb\t1\n3\tc\t2\n", b"0\tBackground\n1\ta\n2\tb\n3\tc\n"]
    else:
        path, atlas = files / "sub-01_task-rest_outliers.tsv", None
        samples = [b"framewise_displacement\n0\n1\n0\n0\n0\n", b"denoising\tother\n0\t1\n0\t1\n1\t1\n0\t1\n0\t1\n"]

    def attempt(data: bytes) -> None:
        path.write_bytes(data)
        with suppress(InputError):
            read_scan(series, 3, atlas=atlas, interpolate=True)

    return samples, attempt


def study_file(parser: str, files: Path) -> Target:
    """The files that Brain-Harmony reads. They need JAX, which the other runs should not wait for."""
    with atheris.instrument_imports(include=["brainharmony"]):
        from brainharmony import InputError
        from brainharmony.data import bids, participants, scans, volumes
    from tests.brainharmony import cohorts

    scan = cohorts.SCANS[0]
    np.save(files / "scan.npy", scan)
    table = cohorts.write_series(files / "scan.tsv", scan).read_bytes()
    cifti = cohorts.write_cifti(files / "scan.ptseries.nii", scan).read_bytes()
    volume = cohorts.write_volume(files / "t1.nii", cohorts.VOLUME[:4, :4, :4]).read_bytes()
    samples, read = {
        "scan": (
            [table, gzip.compress(table), cifti, (files / "scan.npy").read_bytes()],
            lambda path: scans.read_scan_table(path, len(scan), None),
        ),
        "volume": ([volume, gzip.compress(volume)], lambda path: volumes.read_volume(path, released=False)),
        "sidecar": ([b'{"RepetitionTime": 0.8}'], bids.read_sidecar_tr),
        "participants": (
            [b"participant_id\tgroup\nsub-01\tcontrol\nsub-02\tn/a\n"],
            lambda path: participants.read_labels(path, "group"),
        ),
    }[parser]
    path = files / "input"

    def attempt(data: bytes) -> None:
        path.write_bytes(data)
        # nibabel warns of odd headers.
        with suppress(InputError, FluxImportError), warnings.catch_warnings(action="ignore"):
            read(path)

    return samples, attempt


TARGETS = (
    dict.fromkeys(PARSERS, container)
    | dict.fromkeys(DESCRIPTIONS, description)
    | dict.fromkeys(("scan", "volume", "sidecar", "participants"), study_file)
    | dict.fromkeys(("atlas", "outliers"), series_companion)
    | {"rank_file": rank_file, "trace": trace_file}
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parser", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--work", type=Path, help="folder for the corpus; by default a new temporary one")
    arguments = parser.parse_args()

    work = arguments.work or Path(tempfile.mkdtemp(prefix="fluximport-fuzz-"))
    corpus, files = work / "corpus", work / "files"
    corpus.mkdir(parents=True, exist_ok=True)
    files.mkdir(exist_ok=True)
    samples, attempt = TARGETS[arguments.parser](arguments.parser, files)
    for number, sample in enumerate(samples):
        (corpus / f"sample-{number}").write_bytes(sample)

    # A small file may rightly expand to 1 GiB, and writing that out again and again would find nothing.
    limits.EXPANSION_BYTES = 16 << 20
    warnings.simplefilter("error")
    options = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup([sys.argv[0], str(corpus), *options, f"-artifact_prefix={work}/"], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
