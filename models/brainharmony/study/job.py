"""One call of `embed`: checking its scans, embedding those that changed, and listing those that no longer count."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

import fluximport as fx
from brainharmony.data.axes import out_of_order
from brainharmony.data.bids import ScanPath
from brainharmony.data.scaling import CohortScaling
from brainharmony.data.scans import describe_missing
from brainharmony.data.selection import Selection
from brainharmony.data.tables.table import Names
from brainharmony.errors import InputError
from brainharmony.messages import listing, note
from brainharmony.study.cohort import region_names
from brainharmony.study.digests import text_id
from brainharmony.study.embedders import FmriEmbedder, T1Embedder
from brainharmony.study.embedding import list_embeddings, write_embedding
from brainharmony.study.exclusions import EXCLUDED, find_stale, read_exclusions, write_exclusions
from brainharmony.study.scan_files import ScanFile, name_outputs
from fluximport.storage.output import Output, OutputKind

SCALING = "scaling.npz"


class Job:
    """The scans of one call. One that fails is set aside, and the others go on."""

    def __init__(self, folder: Output, selection: Selection) -> None:
        self._folder, self._selection = folder, selection
        self._problems: dict[Path, str] = {}
        self._files: dict[ScanPath, ScanFile] = {}
        for path in selection.scans:
            with self._attempt(path):
                if (place := ScanPath.of(path)) not in self._files:
                    self._files[place] = ScanFile(path)
        self._earlier = list_embeddings(folder)[0]
        self._excluded = read_exclusions(folder)
        self._names = name_outputs(self.scans, self._earlier, list(folder.entries()))
        self._moments: dict[ScanFile, tuple[Any, Any]] = {}
        """Each checked series' regional means and standard deviations over time."""

    @property
    def scans(self) -> list[ScanFile]:
        return [scan for scan in self._files.values() if scan.path not in self._problems]

    @property
    def has_series(self) -> bool:
        return any(not scan.is_volume for scan in self.scans)

    @property
    def has_volumes(self) -> bool:
        return any(scan.is_volume for scan in self.scans)

    def settle_scaling(self, fmri: FmriEmbedder, bar: Progress) -> None:
        """Turn `"cohort"` into the folder's scaling, fitting it if there is none, and keep any scaling there."""
        if fmri.scale != "cohort" and not isinstance(fmri.scale, CohortScaling):
            return
        file = self._folder / SCALING
        saved = CohortScaling.parse(file.read_bytes(), file) if file.exists() else None
        scaling = fmri.scale if isinstance(fmri.scale, CohortScaling) else saved or self._fit_scaling(fmri, bar)
        if saved is None:
            with file.write(OutputKind("a scaling", lambda _: False)) as stream:
                stream.write(scaling.to_bytes())
        elif not np.array_equal([saved.medians, saved.iqrs], [scaling.medians, scaling.iqrs]):
            raise InputError(f"{file}: it is another scaling than the one given; use another --out")
        elif fmri.scale == "cohort":
            note(f"the scans are scaled by {file}, which an earlier call saved")
        fmri.scale = scaling

    def run(self, fmri: FmriEmbedder | None, t1: T1Embedder | None, bar: Progress) -> dict[Path, Output]:
        """Embed the scans that changed, and return the output of every scan. Failures are raised at the end."""
        pending = self._changed_scans(fmri, t1)
        if skipped := len(self.scans) - len(pending):
            note(f"skipped {skipped} unchanged scans, whose embeddings are in {self._folder}")
        if fmri:
            self._check_series(fmri, [scan for scan in pending if not scan.is_volume], bar)
        for scan in _tracked(bar, [scan for scan in self.scans if scan in pending], "Embedding"):
            with self._attempt(scan.path):
                embedder, recipe = pending[scan]
                embedding, facts = embedder.embed(scan)
                write_embedding(self._folder / self._names[scan], embedding, scan.identity | recipe | facts)
        self._update_exclusions()
        if self._excluded:
            note(f"{listing(self._excluded)}: these earlier embeddings are no longer used; {EXCLUDED} says why")
        self._raise_problems(f"{len(self.scans)} are written to {self._folder}")
        return {path: self._folder / self._names[self._files[ScanPath.of(path)]] for path in self._selection.scans}

    def _changed_scans(
        self, fmri: FmriEmbedder | None, t1: T1Embedder | None
    ) -> dict[ScanFile, tuple[FmriEmbedder | T1Embedder, dict[str, str]]]:
        """The scans whose embedding is missing or was made otherwise, each with its embedder and that one's recipe."""
        pending = {}
        for scan in self.scans:
            with self._attempt(scan.path):
                embedder = t1 if scan.is_volume else fmri
                if embedder is None:
                    raise InputError("it is a NIfTI volume; for a T1 volume, pass t1_checkpoint= (--t1-checkpoint)")
                if scan not in self._names:
                    raise InputError(f"other files in {self._folder} have every name that its embedding could take")
                recipe = embedder.recipe(scan) | {"content_id": scan.identity["content_id"]}
                if not recipe.items() <= self._earlier.get(self._names[scan], {}).items():
                    pending[scan] = embedder, recipe
        return pending

    def _fit_scaling(self, fmri: FmriEmbedder, bar: Progress) -> CohortScaling:
        series = [scan for scan in self.scans if not scan.is_volume]
        self._check_series(fmri, series, bar)
        if self._problems:
            self._update_exclusions()
        # A scaling of only the scans that passed would stay in force once the others are mended.
        self._raise_problems("none is written, since the cohort's scaling needs them all")
        means, deviations = zip(*(self._moments[scan] for scan in series), strict=True)
        return CohortScaling.fit(means, deviations)

    def _check_series(self, fmri: FmriEmbedder, scans: list[ScanFile], bar: Progress) -> None:
        """Read every series before any is embedded, since only the whole cohort shows which order is the odd one."""
        scans = [scan for scan in scans if scan not in self._moments]
        replaced = {self._names.get(scan) for scan in scans} | set(self._excluded)
        orders: dict[Any, Names] = {
            name: region_names(old, name) for name, old in self._earlier.items() if name not in replaced
        }
        notes = defaultdict(list)
        for scan in _tracked(bar, scans, "Checking"):
            with self._attempt(scan.path):
                table, _ = fmri.read(scan)
                values = table.values.astype(np.float64)
                orders[scan.path], self._moments[scan] = table.row_names, (values.mean(axis=1), values.std(axis=1))
                if table.left_out:
                    notes[f"left out {table.left_out}"].append(scan.path)
                if (is_missing := np.isnan(values[:, 0])).any():
                    notes[f"{describe_missing(is_missing, table.row_names)}; they are masked"].append(scan.path)
        odd = out_of_order(orders)
        self._problems |= {scan.path: odd[scan.path] for scan in scans if scan.path in odd}
        for text, paths in notes.items():
            note(f"{listing(paths, 3)}: {text}")

    def _update_exclusions(self) -> None:
        """List in `excluded.json` the earlier embeddings whose scans failed, are gone or were not selected."""
        current = {self._names.get(scan) for scan in self.scans}
        leftovers = {name: old for name, old in self._earlier.items() if name not in current}
        reasons = {name: reason for name, reason in self._excluded.items() if name in leftovers}
        unwanted = dict.fromkeys(self._selection.passed_over, "its scan was not selected")
        unwanted |= dict.fromkeys(self._problems, "its scan failed")
        reasons |= find_stale(leftovers, self._dataset_roots(), unwanted)
        # A scan may also be known by its content, or, from the first release, only by its whole path.
        failed_ids = {text_id(path.expanduser().resolve()) for path in self._problems}
        failed_names = {name for scan, name in self._names.items() if scan.path in self._problems}
        for name, old in leftovers.items():
            if name in failed_names or old.get("scan_id") in failed_ids:
                reasons[name] = "its scan failed"
        if reasons != self._excluded:
            write_exclusions(self._folder, reasons)
            self._excluded = reasons

    def _dataset_roots(self) -> dict[str, Path]:
        seen = [path for path in (*self._selection.scans, *self._selection.passed_over) if not path.is_fifo()]
        roots = {text_id(root.resolve()): root for root in {ScanPath.of(path).root for path in seen}}
        # The embeddings of a dataset that has moved still carry its old id.
        for scan, name in self._names.items():
            if (old_id := self._earlier.get(name, {}).get("dataset_id")) and scan.place.root in roots.values():
                roots.setdefault(old_id, scan.place.root)
        return roots

    def _raise_problems(self, outcome: str) -> None:
        if self._problems:
            summary = f"{len(self._problems)} of {len(self._selection.scans)} scans failed, and {outcome}:"
            raise InputError("\n  ".join([summary, *(f"{path}: {cause}" for path, cause in self._problems.items())]))

    @contextmanager
    def _attempt(self, path: Path) -> Iterator[None]:
        """Record an error in the block as this scan's problem, and go on."""
        try:
            yield
        except (fx.FluxImportError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
            self._problems[path] = cause.removeprefix(f"{path}: ")


def _tracked(bar: Progress, scans: list[ScanFile], description: str) -> Iterable[ScanFile]:
    return bar.track(scans, description=description) if scans else []
