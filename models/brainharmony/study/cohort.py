"""A folder of embeddings, joined by subject."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brainharmony.data.axes import out_of_order
from brainharmony.data.bids import ScanPath
from brainharmony.data.participants import subject_key
from brainharmony.data.selection import ScanKind, kind_of, kinds_mixed
from brainharmony.data.tables.table import Names
from brainharmony.errors import InputError
from brainharmony.files import TableFile, stored_json
from brainharmony.messages import differences, listing, note
from brainharmony.nn.harmonizer import FusionNetwork
from brainharmony.study.embedding import list_embeddings, read_embedding
from brainharmony.study.exclusions import EXCLUDED, read_exclusions
from fluximport.storage.output import Output

# In the order of the harmonizer's input.
_MODALITIES = ("fmri", "t1")
# The entities that say what the subject did and how the series was denoised.
_CONDITIONS = ("task", "desc", "feature")
Sample = tuple[str, ...]
"""The names of the embeddings that make one input of the harmonizer."""


@dataclass
class Subject:
    name: str
    files: dict[str, list[str]]
    """The names of its embeddings, by modality."""


def feature_table(file: Output) -> TableFile:
    return TableFile(file, "a table of features", (), "(?:fmri|t1)_[0-9]+")


def region_names(metadata: Mapping[str, str], file: str) -> Names:
    return tuple(stored_json(metadata, "regions", list, file))


class Cohort:
    """The embeddings in a folder, once they are known to be all alike.

    Attributes:
        metadata: That of each embedding, by its file's name.
        settings: For each modality, the checkpoint and the settings that made its embeddings.
        subjects: The subjects by their keys, in sorted order.
        modalities: Those that the folder has, in the order of the harmonizer's input.
    """

    def __init__(self, folder: Output, *, assume_alike: bool = False) -> None:
        self.folder = folder
        self.metadata = _usable_embeddings(folder)
        self.settings = _common_settings(folder, self.metadata)
        self.subjects = _by_subject(folder, self.metadata)
        self.modalities = [modality for modality in _MODALITIES if modality in self.settings]
        self._orders = {name: region_names(stored, name) for name, stored in self.metadata.items()}
        if problems := out_of_order(self._orders):
            name, problem = next(iter(problems.items()))
            raise InputError(f"{folder / name}: {problem}")
        if not assume_alike:
            self._require_one_kind()

    def names(self, subjects: Iterable[str]) -> list[str]:
        return [self.subjects[subject].name for subject in subjects]

    def write_features(self, table: TableFile) -> None:
        """Write each subject's pooled vectors, averaged over its scans. An absent modality is `n/a`."""
        pooled = {name: read_embedding(self.folder / name).pooled for name in self.metadata}
        widths = {_modality(self.metadata[name]): len(vector) for name, vector in pooled.items()}
        rows = []
        for subject in self.subjects.values():
            row: list[Any] = [subject.name]
            for modality in self.modalities:
                vectors = [pooled[name] for name in subject.files[modality]]
                row += list(np.mean(vectors, axis=0)) if vectors else ["n/a"] * widths[modality]
            rows.append(row)
        table.write([f"{modality}_{at}" for modality in self.modalities for at in range(widths[modality])], rows)
        self._note_incomplete("have n/a in the table")

    def samples(self) -> dict[str, list[Sample]]:
        """Each complete subject's inputs: every fMRI scan, with the T1 volume of its session, or the only one."""
        self._note_incomplete("are left out")
        samples: dict[str, list[Sample]] = {}
        for key, subject in self.subjects.items():
            if all(subject.files[modality] for modality in self.modalities):
                scans = subject.files[self.modalities[0]]
                both = len(self.modalities) == 2
                samples[key] = [(name, self._t1_for(name, subject)) if both else (name,) for name in scans]
        if not samples:
            raise InputError(f"{self.folder}: no subject has both modalities; name the files or folders sub-LABEL")
        return samples

    def read(self, samples: Sequence[Sample], model: FusionNetwork) -> dict[str, NDArray[Any]]:
        """Read a batch of the model's `tokens` and `valid`."""
        shape = (model.tokens, model.input_width or model.width)
        tokens, valid = np.empty((len(samples), *shape), np.float32), np.empty((len(samples), shape[0]), bool)
        for row, sample in enumerate(samples):
            parts = [read_embedding(self.folder / name) for name in sample]
            shapes = [part.tokens.shape for part in parts]
            if sum(count for count, _ in shapes) != shape[0] or any(width != shape[1] for _, width in shapes):
                raise InputError(
                    f"the model takes {shape[0]} tokens of width {shape[1]}, fMRI then T1, but {listing(sample)} in "
                    f"{self.folder} hold {listing(shapes)}; check --windows and --t1-checkpoint of `brainharmony embed`"
                )
            tokens[row] = np.concatenate([part.tokens for part in parts])
            valid[row] = np.concatenate([part.valid for part in parts])
        return {"tokens": tokens, "valid": valid}

    def region_order(self) -> Names:
        """The region names that most scans have, if any has names."""
        orders = Counter(filter(None, self._orders.values()))
        return next((names for names, _ in orders.most_common(1)), ())

    def conditions(self) -> dict[str, list[str]]:
        """The tasks and the denoising variants that the series' names state, as in `{"task": ["rest"]}`."""
        values = defaultdict(set)
        for _, kind in self._kinds():
            for key in kind.keys() & _CONDITIONS:
                values[key].update(kind[key].split("+"))
        return {key: sorted(values[key]) for key in sorted(values)}

    def content_ids(self, subject: str, modality: str | None = None) -> set[str]:
        """The digests of a subject's scans: by default, those that each make a sample."""
        names = self.subjects[subject].files[modality or self.modalities[0]]
        return {self.metadata[name].get("content_id") or self.metadata[name].get("scan_id", name) for name in names}

    def contents(self, subject: str) -> list[list[str | None]]:
        """What tells a subject's embeddings from others of the same settings."""
        names = [name for kind in self.modalities for name in self.subjects[subject].files[kind]]
        return [[name, *map(self.metadata[name].get, ("content_id", "patch_size"))] for name in names]

    def _kinds(self) -> list[tuple[str, ScanKind]]:
        """The subject and the kind of each series."""
        series = [(subject.name, name) for subject in self.subjects.values() for name in subject.files["fmri"]]
        return [(subject, _kind(self.metadata[name], subject, name)) for subject, name in series]

    def _require_one_kind(self) -> None:
        series = self._kinds()
        if mixed := kinds_mixed(series):
            raise InputError(f"{self.folder}: {mixed}")
        if len(series) > 1 and "checkpoint" not in self.settings["fmri"]:
            raise InputError(
                f"{self.folder}: its embeddings record no checkpoint, so they could be a mix. Embed the scans again, "
                "or pass --assume-alike to `finetune` and `predict`"
            )

    def _t1_for(self, scan: str, subject: Subject) -> str:
        session, volumes = self.metadata[scan].get("session"), subject.files["t1"]
        fitting = [name for name in volumes if self.metadata[name].get("session") == session] or volumes
        if len(fitting) > 1:
            advice = "embed a T1 volume of its session, or choose one with --t1-filter"
            raise InputError(f"{self.folder}: {scan} could go with any of {listing(fitting)}; {advice}")
        return fitting[0]

    def _note_incomplete(self, outcome: str) -> None:
        for modality in self.modalities:
            if lacking := [subject.name for subject in self.subjects.values() if not subject.files[modality]]:
                note(f"{listing(lacking)}: these subjects have no {modality} embedding, and {outcome}")


def _usable_embeddings(folder: Output) -> dict[str, Mapping[str, str]]:
    """The metadata of each embedding that is not excluded, by its file's name."""
    found, damaged = list_embeddings(folder)
    excluded = read_exclusions(folder)
    if left_out := [name for name in found if name in excluded]:
        note(f"{listing(left_out)}: these embeddings are left out; {folder / EXCLUDED} says why")
    if damaged:
        raise InputError(f"{folder}: {listing(damaged)} cannot be read; remove them, and embed those scans again")
    usable = {name: stored for name, stored in found.items() if name not in excluded}
    if not usable:
        raise InputError(f"{folder}: it holds no embeddings; make them with `brainharmony embed`")
    return usable


def _common_settings(folder: Output, metadata: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, Any]]:
    """The settings of each modality, which all its embeddings must share."""
    common: dict[str, dict[str, Any]] = {}
    first_file: dict[str, str] = {}
    for name, stored in metadata.items():
        modality, settings = _modality(stored), _settings(stored, name)
        if modality not in common:
            common[modality], first_file[modality] = settings, name
        if changes := differences(common[modality], settings):
            raise InputError(
                f"{folder}: it mixes unlike embeddings. From {first_file[modality]} to {name}: {changes}. "
                "Embed all scans alike, or keep each kind in its own folder"
            )
    return common


def _by_subject(folder: Output, metadata: Mapping[str, Mapping[str, str]]) -> dict[str, Subject]:
    """Group the embeddings by subject. One that names no subject is a subject of its own."""
    subjects: dict[str, Subject] = {}
    file_of_scan: dict[tuple[str, str], str] = {}
    for name, stored in metadata.items():
        subject = stored.get("subject") or ScanPath.of(f"/{name}").subject or name.removesuffix(".safetensors")
        scan = (subject, stored.get("place_id", name))
        if scan in file_of_scan:
            raise InputError(f"{folder}: {file_of_scan[scan]} and {name} claim to be one scan of {subject}; remove one")
        file_of_scan[scan] = name
        entry = subjects.setdefault(subject_key(subject), Subject(subject, defaultdict(list)))
        entry.files[_modality(stored)].append(name)
    return dict(sorted(subjects.items()))


def _modality(stored: Mapping[str, str]) -> str:
    return stored.get("modality", "fmri")


def _kind(stored: Mapping[str, str], subject: str, file: str) -> ScanKind:
    if "kind" in stored:
        return {key: str(value) for key, value in stored_json(stored, "kind", dict, file).items()}
    # Earlier releases recorded only the scan's name.
    return kind_of(ScanPath.of(f"/{subject}/{stored.get('scan', file)}"), {})


def _settings(stored: Mapping[str, str], file: str) -> dict[str, Any]:
    if "settings" not in stored:
        # All that the first release recorded.
        return {name: stored.get(name) for name in ("part", "windows")}
    return stored_json(stored, "settings", dict, file) | ({"grid": stored["grid"]} if "grid" in stored else {})
