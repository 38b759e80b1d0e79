"""The list of embeddings that a study must not use, since their scans failed, are gone or were not selected.

No embedding is ever deleted, as it may have taken hours and its scan may be elsewhere. It is listed in
`excluded.json` beside the others, until `embed` is given its scan again.
"""

import json
from collections.abc import Mapping
from functools import cache
from itertools import chain
from pathlib import Path

from brainharmony.data.bids import ScanPath
from brainharmony.errors import InputError
from brainharmony.study.digests import text_id
from brainharmony.study.scan_files import Metadata
from fluximport.storage.output import Output, OutputKind

EXCLUDED = "excluded.json"
_FORMAT = {"format": "brainharmony-excluded", "format_version": 1}
_KIND = OutputKind("a list of excluded embeddings", lambda old: b'"brainharmony-excluded"' in old.read_bytes())


def read_exclusions(folder: Output) -> dict[str, str]:
    """The reason for each excluded embedding, by its file's name."""
    file = folder / EXCLUDED
    if not file.exists():
        return {}
    try:
        record = json.loads(file.read_bytes())
        if _FORMAT.items() <= record.items():
            return dict(record["embeddings"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise InputError(f"{file}: it is no list of excluded embeddings that this release reads; move it, and embed again")


def write_exclusions(folder: Output, reasons: Mapping[str, str]) -> None:
    with (folder / EXCLUDED).write(_KIND) as stream:
        stream.write(json.dumps({**_FORMAT, "embeddings": reasons}, indent=2).encode() + b"\n")


def find_stale(
    leftovers: Mapping[str, Metadata], roots: Mapping[str, Path], unwanted: Mapping[Path, str]
) -> dict[str, str]:
    """Give a reason for each of these earlier embeddings whose scan is gone, or is `unwanted` for that reason.

    `roots` has the folder of each dataset that this call saw, by its id. Other datasets' embeddings stay in use.
    """

    @cache
    def places_in(root: Path) -> dict[str, ScanPath]:
        files = chain(root.glob("*"), root.glob("sub-*/**/*"))
        return {text_id(file.relative_to(root).as_posix()): ScanPath.of(file) for file in files}

    reason_at = {ScanPath.of(path): reason for path, reason in unwanted.items()}
    reasons = {}
    for name, stored in leftovers.items():
        if (root := roots.get(stored.get("dataset_id", ""))) is None:
            continue
        if (place := places_in(root).get(stored.get("place_id", ""))) is None:
            reasons[name] = "its scan is gone"
        elif place in reason_at:
            reasons[name] = reason_at[place]
    return reasons
