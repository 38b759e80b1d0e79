"""Choosing a study's scans among the files that pipelines write, and telling kinds of scan apart.

A pipeline writes one scan in several forms, and only one of them is wanted:

    sub-01_task-rest_run-1_seg-4S456Parcels_stat-mean_timeseries.tsv    taken
    sub-01_task-rest_run-1_seg-Gordon_stat-mean_timeseries.tsv          passed over, since it is of another atlas
    sub-01_task-rest_run-1_desc-confounds_timeseries.tsv                no scan at all
    sub-01_task-nback_run-1_seg-4S456Parcels_stat-mean_timeseries.tsv   an error, until a filter chooses the task
"""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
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
    given, found = _expand_folders(paths, with_volumes=t1_filters is not None)
    t1_filters = t1_filters or {}
    subject_filters = _subject_filters(filters)
    series = _filtered([file for file in given if not _is_volume(file)], filters, "--filter")
    volumes = _filtered([file for file in given if _is_volume(file)], {**subject_filters, **t1_filters}, "--t1-filter")

    found_series = _preferred_series([file for file in series if file in found], regions)
    found_volumes = _preferred_volumes([file for file in volumes if file in found])
    _require_one_kind(found_series, filters, "series")
    _require_one_kind(found_volumes, t1_filters, "volumes")
    # A file that the user named is taken whatever else there is.
    named = {*series, *volumes} - found
    kept = named.union(found_series, found_volumes)
    return Selection([file for file in given if file in kept], [file for file in given if file not in kept])


def _expand_folders(paths: Sequence[Path], *, with_volumes: bool) -> tuple[list[Path], set[Path]]:
    """The paths with each folder replaced by its scans; and those scans, which the user did not name."""
    given, found = [], set()
    for path in paths:
        folder = path.expanduser()
        files = _subject_files(folder) if folder.is_dir() else []
        scans = [file for file in files if _is_series(file) or (with_volumes and _is_volume(file))]
        given += scans or [path]
        found.update(scans)
    return list(dict.fromkeys(given)), found


def _subject_filters(filters: Filters) -> Filters:
    """The filters that choose subjects, which apply to T1 volumes too."""
    return {key: value for key, value in filters.items() if _entity_key(key) == "sub"}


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
    if regions == PARCELS:
        files = _without(files, _of_other_atlases(files), "are of other atlases than the Schaefer atlas of 400 parcels")
    files = _without(files, _cifti_copies(files), "are CIFTI copies of a table beside them")
    return _without(files, _joined_runs(files), "join runs that are embedded apart")


def _of_other_atlases(files: Sequence[Path]) -> list[Path]:
    """The series that name another atlas than Schaefer's, if any series is of Schaefer's."""
    places = {file: ScanPath.of(file) for file in files}
    of_schaefer = {file for file, place in places.items() if ATLAS_NAME.search(place.stem)}
    if not of_schaefer:
        return []
    return [file for file, place in places.items() if "atlas" in place.entities and file not in of_schaefer]


def _cifti_copies(files: Sequence[Path]) -> list[Path]:
    """The CIFTI series that have a table of the same scan beside them. Only their names state a density."""
    tables = {_scan_key(file, ignoring=("den",)) for file in files if ".ptseries" not in file.name}
    return [file for file in files if ".ptseries" in file.name and _scan_key(file, ignoring=("den",)) in tables]


def _joined_runs(files: Sequence[Path]) -> list[Path]:
    """The files in which XCP-D joined several runs that are also there. They have no run or direction in their name."""
    runs = {file for file in files if ScanPath.of(file).entities.keys() & {"run", "dir"}}
    run_counts = Counter(_scan_key(file, ignoring=("run", "dir")) for file in runs)
    return [file for file in files if file not in runs and run_counts[_scan_key(file)] > 1]


def _scan_key(file: Path, ignoring: tuple[str, ...] = ()) -> Hashable:
    """A value that is equal for the files of one folder whose entities differ only in those that are ignored."""
    entities = ScanPath.of(file).entities
    return file.parent, frozenset((key, value) for key, value in entities.items() if key not in ignoring)


def _preferred_volumes(files: Sequence[Path]) -> list[Path]:
    """Keep the volumes in the space nearest to FSL's 1 mm MNI152 grid, and one of each that two pipelines share."""

    def rank(file: Path) -> tuple[bool, ...]:
        """The ways in which a volume falls short, the worst first. So the best volume has the least rank."""
        entities = ScanPath.of(file).entities
        space = entities.get("space", "")
        is_not_fsls = space not in ("MNI152NLin6Asym", "MNI152")
        is_not_mni = not space.startswith("MNI")
        is_native = not space
        is_coarse = _plain(entities.get("res", "1")) not in ("1", "1mm")
        return is_not_fsls, is_not_mni, is_native, is_coarse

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
    """Refuse scans that differ otherwise than repeats do, since a subject's scans are averaged."""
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
    by_subject = defaultdict(list)
    for subject, kind in scans:
        by_subject[subject].append(kind)
    keys = dict.fromkeys(key for kinds in by_subject.values() for kind in kinds for key in kind)
    for key in keys:
        if values := _conflicting_values(key, list(by_subject.values())):
            keyword, option = ("filters", "--filter") if noun == "series" else ("t1_filters", "--t1-filter")
            return (
                f"the {noun} differ in their {key}: {listing(value or 'none' for value in values)}. Embed one "
                f"kind with {keyword}= ({option} {key}={values[-1]}), or pool them with {option} "
                f"{key}={','.join(values)}"
            )
    return ""


def _conflicting_values(key: str, subjects: list[list[ScanKind]]) -> list[str]:
    """An entity's values, if it has several where it must have one: in one subject's scans, or in the whole study."""
    if key in _STUDY_WIDE:
        in_study = {kind[key] for kinds in subjects for kind in kinds if key in kind}
        if len(in_study) > 1:
            return sorted(in_study)
    for kinds in subjects:
        in_subject = {kind.get(key, "") for kind in kinds}
        if len(in_subject) > 1:
            return sorted(in_subject)
    return []


def _without(files: Sequence[Path], unwanted: Sequence[Path], reason: str) -> list[Path]:
    """The files without the unwanted ones, which a note names along with the reason."""
    if unwanted:
        note(f"{listing((file.name for file in unwanted), 2)}: these {reason}, and are passed over")
    dropped = set(unwanted)
    return [file for file in files if file not in dropped]


def _values(given: str | Sequence[str]) -> list[str]:
    return [str(value) for value in given] if isinstance(given, list | tuple) else str(given).split(",")


def _entity_key(key: str) -> str:
    return {"seg": "atlas", "subject": "sub", "session": "ses"}.get(key, key)


def _plain(value: str) -> str:
    """An entity's value without leading zeros, since `run-01` and `run-1` are one run."""
    if not value.isdecimal():
        return value
    return value.lstrip("0") or "0"
