"""What a file's place in a BIDS dataset says: its subject, its session and its repetition time."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, decode, naming, read_bytes

_EXTENSION = re.compile(r"(?<=.)(\.ptseries\.nii|\.[^.]*?)?(\.gz)?$", re.IGNORECASE)
_TIME_SERIES = re.compile(r"(timeseries\.(tsv|csv|txt|npy)|\.ptseries\.nii)(\.gz)?$")
_T1 = re.compile(r"T1w\.nii(\.gz)?$")


@dataclass(frozen=True)
class ScanPath:
    """A file, as the dataset's folder and the path below it, which stays the same when the dataset moves."""

    root: Path
    relative: Path

    @classmethod
    def of(cls, path: Source) -> Self:
        # Links are not followed, since git-annex points them at names that say nothing.
        file = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
        # The deepest layout is sub-X/ses-Y/func/FILE.
        subjects = [folder for folder in file.parents[:3] if _entity("sub", [folder.name])]
        root = (subjects[0] if subjects else file).parent
        return cls(root, file.relative_to(root))

    @property
    def stem(self) -> str:
        return _stem(self.relative.name)

    @property
    def subject(self) -> str:
        """Such as `sub-01`, or empty."""
        return _entity("sub", [*self.stem.split("_"), *self.relative.parts[:-1]])

    @property
    def session(self) -> str:
        return _entity("ses", [*self.stem.split("_"), *self.relative.parts[:-1]])

    @property
    def label(self) -> str:
        """The stem, led by the subject and the session where only the folders name them."""
        parts, leading = self.stem.split("_"), [entity for entity in (self.subject, self.session) if entity]
        if set(leading) <= set(parts):
            return self.stem
        return "_".join([*leading, *(part for part in parts if part not in leading)])

    def sidecars(self) -> Iterator[Path]:
        """The JSON files that apply by BIDS inheritance, the most specific first. A BOLD series' apply too."""
        *entities, suffix = self.label.split("_")
        for folder in self.relative.parents:
            names = [path.stem.split("_") for path in (self.root / folder).glob("*.json")]
            fitting = [name for name in names if name[-1] in (suffix, "bold") and _acquisition(name) <= set(entities)]
            for name in sorted(fitting, key=lambda name: (name[-1] != suffix, -len(name), name)):
                # Outside BIDS, a shared ending such as the 1 of `a_1` and `1` means nothing.
                if "_".join(name) == self.stem or (self.subject and all("-" in part for part in name[:-1])):
                    yield self.root / folder / f"{'_'.join(name)}.json"


def _acquisition(name: list[str]) -> set[str]:
    """A sidecar's entities, less those that preprocessing adds to a BOLD series, which leave its timing alone."""
    derived = ("desc-", "space-", "res-", "den-", "hemi-", "cohort-") if name[-1] == "bold" else ()
    return {entity for entity in name[:-1] if not entity.startswith(derived)}


def _stem(name: str) -> str:
    return name[: match.start()] if (match := _EXTENSION.search(name)) else name


def _entity(key: str, parts: list[str]) -> str:
    return next((part for part in parts if re.fullmatch(f"{key}-[A-Za-z0-9+]+", part)), "")


def read_sidecar_tr(sidecar: Path) -> float | None:
    with naming(sidecar):
        try:
            fields = json.loads(decode(read_bytes(sidecar)))
        except (ValueError, RecursionError) as error:
            raise ContentError(f"it is no valid JSON: {error}") from None
        if not isinstance(fields, dict) or (value := fields.get("RepetitionTime")) is None:
            return None
        try:
            return float(str(value))
        except ValueError:
            raise ContentError(f"its RepetitionTime, {str(value)[:40]!r}, is no number of seconds") from None


def find_scans(folder: Path, *, volumes: bool) -> list[Path]:
    """The parcellated time series of a dataset or of one subject's folder, and maybe the T1 volumes."""
    files = sorted(folder.glob("**/*" if _entity("sub", [folder.absolute().name]) else "sub-*/**/*"))
    # fMRIPrep and XCP-D also call their tables of confounds and of motion "timeseries".
    others = re.compile(r"^\.|desc-(confounds|motion|filtered)")
    names = [_TIME_SERIES, _T1] if volumes else [_TIME_SERIES]
    return [file for file in files if any(name.search(file.name) for name in names) and not others.search(file.name)]
