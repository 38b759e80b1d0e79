"""The two encoders, each with the settings that make its embeddings alike."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from brainharmony.aliases import Source, Variables
from brainharmony.data.geometry import Geometry
from brainharmony.data.regions import Rows
from brainharmony.data.repetition_time import header_tr, stated_tr
from brainharmony.data.scaling import CohortScaling
from brainharmony.data.scans import pad_scan, patch_size_for, read_scan_table, scaled_with_gaps
from brainharmony.data.selection import Filters, kind_of
from brainharmony.data.tables.table import Table
from brainharmony.data.volumes import Orientation, read_volume
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.t1_encoder import T1Encoder, has_released_size
from brainharmony.study.digests import arrays_id, file_id
from brainharmony.study.embedding import Embedding, embed_scan, embed_volume
from brainharmony.study.scan_files import ScanFile


def _model_settings(model: Encoder | T1Encoder, *arrays: Any) -> dict[str, Any]:
    return {
        "checkpoint": arrays_id(arrays),
        "heads": model.heads,
        "dtype": jnp.dtype(model.dtype).name,
        "precision": str(model.precision or "default").lower(),
    }


@dataclass(kw_only=True)
class FmriEmbedder:
    """The fields are the arguments of `embed`. A `scale` of `"cohort"` serves only to `read`, until it is fitted."""

    model: Encoder
    variables: Variables
    regions: int | Geometry
    part: str
    tr: float | None
    windows: int
    rows: Rows | None
    scale: str | CohortScaling | None
    mask_missing: bool
    atlas: Source | None
    filters: Filters
    crop: bool
    interpolate: bool

    def __post_init__(self) -> None:
        geometry = self.model.geometry
        self._settings = _model_settings(self.model, self.variables) | {
            "geometry": geometry and arrays_id([geometry.gradients, geometry.eigenmodes]),
            "part": self.part,
            "windows": self.windows,
        }

    def recipe(self, scan: ScanFile) -> dict[str, str]:
        """The metadata that, with the file's content, settles the embedding."""
        scale = self.scale
        if isinstance(scale, CohortScaling):
            scale = f"cohort {arrays_id([scale.medians, scale.iqrs])}"
        side_files = (self.atlas or scan.place.atlas_table(), scan.place.outliers())
        reading = {
            "tr": stated_tr(scan.place, self.tr),
            "rows": self.rows,
            "scale": scale,
            "mask_missing": self.mask_missing,
            "crop": self.crop,
            "interpolate": self.interpolate,
            "side_files": [file and file_id(Path(file).expanduser()) for file in side_files],
        }
        return {
            "modality": "fmri",
            "settings": json.dumps(self._settings | {"scale": None if scale == "none" else scale}),
            "reading": json.dumps(reading),
            "kind": json.dumps(kind_of(scan.place, self.filters)),
        }

    def read(self, scan: ScanFile) -> tuple[Table, float]:
        """A scan that the encoder can take, not yet scaled and NaN in its missing regions, and its repetition time."""
        table = read_scan_table(scan.source, self.regions, self.rows, self.atlas, interpolate=self.interpolate)
        tr = header_tr(table.tr, stated_tr(scan.place, self.tr))
        values = table.values[:, : self.windows * patch_size_for(tr)] if self.crop else table.values
        scale = "none" if self.scale == "cohort" else self.scale
        scaled = scaled_with_gaps(values, scale, table.row_names, mask_missing=self.mask_missing)
        pad_scan(np.nan_to_num(scaled), tr=tr, windows=self.windows)
        return replace(table, values=np.where(np.isnan(scaled), scaled, values)), tr

    def embed(self, scan: ScanFile) -> tuple[Embedding, dict[str, str]]:
        table, tr = self.read(scan)
        embedding = embed_scan(
            self.model, self.variables, table.values, tr=tr, windows=self.windows, scale=self.scale, mask_missing=True
        )
        facts = {"tr": tr, "patch_size": patch_size_for(tr), "windows": self.windows, "samples": table.values.shape[1]}
        facts_as_text = {name: str(value) for name, value in facts.items()}
        return embedding, {**facts_as_text, "part": self.part, "regions": json.dumps(table.row_names)}


@dataclass
class T1Embedder:
    model: T1Encoder
    variables: Variables
    orientation: Orientation | None

    def __post_init__(self) -> None:
        self._settings = _model_settings(self.model, self.variables)

    def recipe(self, scan: ScanFile) -> dict[str, str]:
        return {"modality": "t1", "settings": json.dumps(self._settings), "reading": json.dumps(self.orientation)}

    def embed(self, scan: ScanFile) -> tuple[Embedding, dict[str, str]]:
        voxels, orientation = read_volume(
            scan.source, released=has_released_size(self.model), orientation=self.orientation
        )
        grid = f"{' x '.join(map(str, voxels.shape))} {orientation}"
        return embed_volume(self.model, self.variables, voxels), {"grid": grid}
