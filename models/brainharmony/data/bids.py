"""What a file's place in a BIDS dataset says: its entities, and the files that describe it."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from brainharmony.aliases import Source
from brainharmony.data.content import ContentError, decode, naming, read_bytes

_EXTENSION = re.compile(r"(?<=.)(\.ptseries\.nii|\.[^.]*?)?(\.gz)?$", re.IGNORECASE)
_ENTITY = re.compile(r"([a-z]+)-([A-Za-z0-9+]+)")
# Where XCP-D's releases, and others, keep the tables of their atlases.
_ATLAS_FOLDERS = ("", "atlases/", "atlases/atlas-*/", "sourcedata/atlases/", "sourcedata/atlases/*/")


@dataclass(frozen=True)
class ScanPath:
    """A file, as the dataset's folder and the path below it, which stays the same when the dataset moves."""

    root: Path
    relative: Path

    @classmethod
    def of(cls, path: Source) -> Self:
        # Links are not followed, since git-annex points them at names that say nothing.
        file = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
        # The deepest layout is HALFpipe's sub-X/ses-Y/func/task-Z/FILE.
        subjects = [folder for folder in file.parents[:4] if is_subject_folder(folder)]
        root = (subjects[0] if subjects else file).parent
        return cls(root, file.relative_to(root))

    @property
    def stem(self) -> str:
        return _stem(self.relative.name)

    @property
    def subject(self) -> str:
        """The scan's subject, such as `sub-01`. It is empty if the path names none."""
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

    @property
    def entities(self) -> dict[str, str]:
        """The BIDS entities, such as `{"sub": "01", "task": "rest"}`. The atlas is `atlas`, even if written `seg`."""
        return _entities(self.label)

    def outliers(self) -> Path | None:
        """XCP-D's table of this run's censored volumes, if there is one."""
        ours, fitting = self.entities.items(), {}
        for file in sorted((self.root / self.relative).parent.glob("*_outliers.tsv*")):
            theirs = {item for item in ScanPath.of(file).entities.items() if item[0] != "desc"}
            if theirs and theirs <= ours and not file.name.startswith("."):
                fitting[file] = len(theirs)
        return max(fitting, key=fitting.__getitem__, default=None)

    def atlas_table(self) -> Path | None:
        """The dataset's `dseg.tsv` for the atlas in this file's name, if there is one."""
        ours = self.entities
        if "atlas" not in ours:
            return None
        for folder in _ATLAS_FOLDERS:
            for file in sorted(self.root.glob(f"{folder}*dseg.tsv")):
                theirs = _entities(file.stem)
                # An atlas has the same regions in every space.
                naming_it = {item for item in theirs.items() if item[0] not in ("tpl", "space", "res", "den")}
                if "atlas" in theirs and naming_it <= ours.items() and not file.name.startswith("."):
                    return file
        return None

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


def is_subject_folder(folder: Path) -> bool:
    return bool(_entity("sub", [folder.name]))


def _entities(stem: str) -> dict[str, str]:
    entities = {match[1]: match[2] for part in stem.split("_") if (match := _ENTITY.fullmatch(part))}
    if "seg" in entities and "atlas" not in entities:
        entities["atlas"] = entities.pop("seg")
    return entities


def _acquisition(name: list[str]) -> set[str]:
    """A sidecar's entities, less those that preprocessing adds to a BOLD series, which leave its timing alone."""
    derived = ("desc-", "space-", "res-", "den-", "hemi-", "cohort-", "setting-") if name[-1] == "bold" else ()
    return {entity for entity in name[:-1] if not entity.startswith(derived)}


def _stem(name: str) -> str:
    return name[: match.start()] if (match := _EXTENSION.search(name)) else name


def _entity(key: str, parts: list[str]) -> str:
    return next((part for part in parts if re.fullmatch(f"{key}-[A-Za-z0-9+]+", part)), "")


def read_sidecar(sidecar: Path) -> dict[str, Any]:
    with naming(sidecar):
        try:
            fields = json.loads(decode(read_bytes(sidecar)))
        except (ValueError, RecursionError) as error:
            raise ContentError(f"it is no valid JSON: {error}") from None
    return fields if isinstance(fields, dict) else {}


def read_sidecar_tr(sidecar: Path) -> float | None:
    if (value := read_sidecar(sidecar).get("RepetitionTime")) is None:
        return None
    with naming(sidecar):
        try:
            return float(str(value))
        except ValueError:
            raise ContentError(f"its RepetitionTime, {str(value)[:40]!r}, is no number of seconds") from None
