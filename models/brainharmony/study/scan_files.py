"""A scan file to embed, and the name of its output, which stays the same when the cohort's folder moves."""

import os
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from brainharmony.data.bids import ScanPath
from brainharmony.data.content import naming, read_bytes
from brainharmony.data.volumes import is_volume
from brainharmony.messages import listing, note
from brainharmony.study.digests import file_id, text_id

Metadata = Mapping[str, str]


class ScanFile:
    """One file to embed.

    Its `identity` goes into the embedding's metadata. Folders are in that only as digests, since they may name people.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.place = path, ScanPath.of(path)
        self.source = path.expanduser()
        if self.source.is_fifo():
            # A pipe can be read only once, and a scan is read several times.
            descriptor, name = tempfile.mkstemp()
            weakref.finalize(self, os.unlink, name)
            with os.fdopen(descriptor, "wb") as copy, naming(path):
                copy.write(read_bytes(path))
            self.source = Path(name)
        self.is_volume = is_volume(self.source)
        self.identity = {
            "scan": os.fsencode(path.name).decode(errors="replace"),
            "subject": self.place.subject,
            "session": self.place.session,
            "scan_id": text_id(path.expanduser().resolve()),
            "dataset_id": text_id(self.place.root.resolve()),
            "place_id": text_id(self.place.relative.as_posix()),
            "content_id": file_id(self.source),
        }


def name_outputs(scans: Sequence[ScanFile], earlier: Mapping[str, Metadata], taken: list[str]) -> dict[ScanFile, str]:
    """Give each scan the name of its earlier embedding, or else the plainest name that is not `taken`."""
    names = _earlier_names(scans, earlier)
    used = {name.casefold() for name in taken}
    shared = Counter(scan.place.label.casefold() for scan in scans)
    for scan in scans:
        if scan not in names:
            label = scan.place.label
            stems = [label, f"{scan.place.root.name}_{label}", f"{label}_{scan.identity['scan_id']}"]
            if shared[label.casefold()] > 1 and label == scan.place.stem:
                # A file name that several scans share would not say which of them this is.
                del stems[0]
            free = (f"{stem}.safetensors" for stem in stems if f"{stem}.safetensors".casefold() not in used)
            if (name := next(free, None)) is not None:
                names[scan] = name
                used.add(name.casefold())
    return names


def _earlier_names(scans: Sequence[ScanFile], earlier: Mapping[str, Metadata]) -> dict[ScanFile, str]:
    names: dict[ScanFile, str] = {}
    # The first release recorded only `scan_id`.
    unclaimed: dict[str | None, list[str]] = defaultdict(list)
    for name, old in earlier.items():
        unclaimed[old.get("place_id") or old.get("scan_id")].append(name)

    def claim(key: str, is_same: Callable[[Metadata, Metadata], bool]) -> None:
        for scan in scans:
            for name in unclaimed[scan.identity[key]]:
                if scan not in names and is_same(earlier[name], scan.identity):
                    names[scan] = name
                    unclaimed[scan.identity[key]].remove(name)

    claim("place_id", lambda old, new: old.get("dataset_id") == new["dataset_id"])
    claim("scan_id", lambda old, new: True)
    claim("place_id", lambda old, new: old.get("content_id") == new["content_id"])

    def move(old: Metadata, new: Metadata) -> tuple[str | None, ...]:
        return old.get("modality"), old.get("dataset_id"), new["dataset_id"]

    # One unchanged scan shows that its dataset has moved, and so finds those that have also changed. It must be of
    # their modality, since two pipelines' outputs share their T1 volumes.
    moves = {move(earlier[name], scan.identity) for scan, name in names.items()}
    claim("place_id", lambda old, new: move(old, new) in moves)
    if twins := [
        scan.path for scan in scans if scan.place.subject and scan not in names and unclaimed[scan.identity["place_id"]]
    ]:
        note(
            f"the output folder holds other scans with the subjects and names of {listing(twins)}, from another "
            "dataset. Both are kept, but a table or a training run refuses them together"
        )
    return names
