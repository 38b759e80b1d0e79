"""Choosing a study's scans among the files that pipelines write, and telling kinds of scan apart."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from brainharmony.data.bids import ScanPath, is_subject_folder
from brainharmony.data.schaefer import ATLAS_NAME, PARCELS
from brainharmony.errors import InputError
from brainharmony.messages import listing, note

Filters = Mapping[str, str | Sequence[str]]
"""For each BIDS entity, the value or values to keep. An empty one keeps the files without that entity."""
ScanKind = dict[str, str]
Scans = Literal["series", "volumes"]

_TIME_SERIES = re.compile(r"(timeseries\.(tsv|csv|txt|npy)|\.ptseries\.nii)(\.gz)?$")
_T1 = re.compile(r"T1w\.nii(\.gz)?$")
# fMRIPrep and XCP-D also call their tables of confounds and of motion "timeseries".
_NO_SCAN = re.compile(r"^\.|desc-(confounds|motion|filtered|melodic|aroma)", re.IGNORECASE)
# Scans that differ only in these are repeats of one measurement.
_REPEATS = ("sub", "ses", "run", "dir", "acq")
# The number of a repeat, in a name that is not quite BIDS.
_REPEAT_NUMBER = re.compile(r"(run|ses|session|scan|visit|rest)[-_]?[0-9]+", re.IGNORECASE)
# Subjects may differ in other entities, as by their site or file format, but not in these.
_STUDY_WIDE = ("task", "atlas", "seg", "desc", "feature")


@dataclass(frozen=True)
class Selection:
    scans: list[Path]
    passed_over: list[Path]
    """The scans that were given or found, and then left out."""


def select(paths: Sequence[Path], filters: Filters, t1_filters: Filters | None, regions: int | None) -> Selection:
    """Choose among these files, and those in these folders. With no `t1_filters`, folders give no T1 volumes."""
    given, found = [], set()
    for path in paths:
        files = _subject_files(path.expanduser()) if path.expanduser().is_dir() else []
        scans = [file for file in files if _is_series(file) or (t1_filters is not None and _is_volume(file))]
        given += scans or [path]
        found.update(scans)
    given = list(dict.fromkeys(given))
    subjects = {key: value for key, value in filters.items() if _entity_key(key) == "sub"}
    series = _filtered([file for file in given if not _is_volume(file)], filters, "--filter")
    volumes = _filtered(list(filter(_is_volume, given)), {**subjects, **(t1_filters or {})}, "--t1-filter")
    # A file that the user named is taken whatever else there is.
    kept = {file for file in series + volumes if file not in found}
    found_series = _preferred_series([file for file in series if file in found], regions)
    found_volumes = _preferred_volumes([file for file in volumes if file in found])
    _require_one_kind(found_series, filters, "series")
    _require_one_kind(found_volumes, t1_filters or {}, "volumes")
    kept.update(found_series, found_volumes)
    return Selection([file for file in given if file in kept], [file for file in given if file not in kept])


def _subject_files(folder: Path) -> list[Path]:
    """The files of one subject's folder, of a dataset, or of the datasets in a folder of derivatives."""
    if is_subject_folder(folder.absolute()):
        return sorted(folder.glob("**/*"))
    for pattern in ("sub-*/**/*", "*/sub-*/**/*", "derivatives/*/sub-*/**/*"):
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def _is_series(file: Path) -> bool:
    return bool(_TIME_SERIES.search(file.name)) and not _NO_SCAN.search(file.name)


def _is_volume(file: Path) -> bool:
    return bool(_T1.search(file.name)) and not file.name.startswith(".")


def _filtered(files: Sequence[Path], filters: Filters, option: str) -> list[Path]:
    for key, given in filters.items():
        wanted = {_plain(value) for value in _values(given)}
        values = {file: ScanPath.of(file).entities.get(_entity_key(key), "") for file in files}
        files = [file for file, value in values.items() if _plain(value) in wanted]
        if values and not files:
            present = listing(sorted({value or "none" for value in values.values()}), 20)
            raise InputError(f"{option}: no scan has {key}={','.join(_values(given))}; they have {present}")
    return list(files)


def _preferred_series(files: Sequence[Path], regions: int | None) -> list[Path]:
    """Leave out the atlases that the model cannot take, and second copies of a run."""
    places = {file: ScanPath.of(file) for file in files}
    if regions == PARCELS and any(ATLAS_NAME.search(place.stem) for place in places.values()):
        others = [
            file for file in files if "atlas" in places[file].entities and not ATLAS_NAME.search(places[file].stem)
        ]
        files = _without(files, others, "are of other atlases than the Schaefer atlas of 400 parcels")

    def scan_of(file: Path, *ignored: str) -> tuple[object, ...]:
        return file.parent, *sorted(item for item in places[file].entities.items() if item[0] not in ignored)

    tables = {scan_of(file, "den") for file in files if ".ptseries" not in file.name}
    copies = [file for file in files if ".ptseries" in file.name and scan_of(file, "den") in tables]
    files = _without(files, copies, "are CIFTI copies of a table beside them")

    # XCP-D can also join a subject's runs into one more file, which has no run or direction in its name.
    runs, whole = defaultdict(list), []
    for file in files:
        if places[file].entities.keys() & {"run", "dir"}:
            runs[scan_of(file, "run", "dir")].append(file)
        else:
            whole.append(file)
    return _without(
        files, [file for file in whole if len(runs[scan_of(file)]) > 1], "join runs that are embedded apart"
    )


def _preferred_volumes(files: Sequence[Path]) -> list[Path]:
    """Keep the volumes in the space nearest to FSL's 1 mm MNI152 grid, and one of each that two pipelines share."""

    def rank(file: Path) -> tuple[bool, ...]:
        entities = ScanPath.of(file).entities
        space, is_coarse = entities.get("space", ""), _plain(entities.get("res", "1")) not in ("1", "1mm")
        return space not in ("MNI152NLin6Asym", "MNI152"), not space.startswith("MNI"), not space, is_coarse

    best = min(map(rank, files), default=())
    files = _without(files, [file for file in files if rank(file) != best], "are in another space or resolution")

    # XCP-D warps fMRIPrep's volume again, and states no resolution in its name.
    entities = {file: ScanPath.of(file).entities for file in files}
    stated = {frozenset(names.items() - {("res", names["res"])}) for names in entities.values() if "res" in names}
    unstated = [file for file in files if frozenset(entities[file].items()) in stated]
    files = _without(files, unstated, "are also there with a stated resolution")

    first_of_name: dict[Path, Path] = {}
    copies = []
    for file in files:
        first = first_of_name.setdefault(ScanPath.of(file).relative, file)
        if first != file and filecmp.cmp(first, file, shallow=False):
            copies.append(file)
    return _without(files, copies, "are copies of a volume in another folder")


def _require_one_kind(files: Sequence[Path], filters: Filters, scans: Scans) -> None:
    """A subject's scans are averaged, so they may differ only as repeats do."""
    places = {file: ScanPath.of(file) for file in files}
    if mixed := kinds_mixed(((place.subject, kind_of(place, filters)) for place in places.values()), scans):
        raise InputError(mixed)
    first_with_entities: dict[frozenset[tuple[str, str]], tuple[Path, str]] = {}
    for file, place in places.items():
        wording = _REPEAT_NUMBER.sub("", str(place.relative.parent / place.stem))
        first, first_wording = first_with_entities.setdefault(frozenset(place.entities.items()), (file, wording))
        if wording != first_wording:
            raise InputError(
                f"{first} and {file}: no BIDS entity says whether these are repeats or different kinds of scan. Name "
                "the files to embed instead of their folder, or put entities such as run-2 or task-rest in their names"
            )


def kind_of(place: ScanPath, filters: Filters) -> ScanKind:
    """The entities that say what a series measures. Values that one filter lists are pooled on purpose, as one."""
    if not place.subject:
        return {}
    pooled = {_entity_key(key): "+".join(sorted(_values(given))) for key, given in filters.items()}
    entities = place.entities | {key: value for key, value in pooled.items() if "+" in value}
    return {key: value for key, value in entities.items() if key not in _REPEATS and key != "den"}


def kinds_mixed(scans: Iterable[tuple[str, ScanKind]], noun: Scans = "series") -> str:
    """A sentence on the first entity that makes these scans unlike, if any does. Each is a subject and a kind."""
    keyword, option = ("filters", "--filter") if noun == "series" else ("t1_filters", "--t1-filter")
    by_subject = defaultdict(list)
    for subject, kind in scans:
        by_subject[subject].append(kind)
    everyone = [kind for kinds in by_subject.values() for kind in kinds]
    for key in dict.fromkeys(key for kind in everyone for key in kind):
        groups = [{kind.get(key, "") for kind in kinds} for kinds in by_subject.values()]
        if key in _STUDY_WIDE:
            groups.insert(0, {kind[key] for kind in everyone if key in kind})
        for values in map(sorted, groups):
            if len(values) > 1:
                return (
                    f"the {noun} differ in their {key}: {listing(value or 'none' for value in values)}. Embed one "
                    f"kind with {keyword}= ({option} {key}={values[-1]}), or pool them with {option} "
                    f"{key}={','.join(values)}"
                )
    return ""


def _without(files: Sequence[Path], unwanted: Sequence[Path], reason: str) -> list[Path]:
    if unwanted:
        note(f"{listing((file.name for file in unwanted), 2)}: these {reason}, and are passed over")
    dropped = set(unwanted)
    return [file for file in files if file not in dropped]


def _values(given: str | Sequence[str]) -> list[str]:
    return [str(value) for value in given] if isinstance(given, list | tuple) else str(given).split(",")


def _entity_key(key: str) -> str:
    return {"seg": "atlas", "subject": "sub", "session": "ses"}.get(key, key)


def _plain(value: str) -> str:
    """`run-01` and `run-1` are one run."""
    return value.lstrip("0") or "0" if value.isdecimal() else value
