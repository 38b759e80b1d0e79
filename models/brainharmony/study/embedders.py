"""The two encoders, each with the settings that make its embeddings alike."""

import json
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from brainharmony.aliases import Variables
from brainharmony.data.geometry import Geometry
from brainharmony.data.repetition_time import header_tr, stated_tr
from brainharmony.data.scans import Rows, Scale, missing_regions, pad_scan, patch_size_for, read_scan_table, scaled
from brainharmony.data.tables.table import Table
from brainharmony.data.volumes import read_volume
from brainharmony.errors import InputError
from brainharmony.nn.encoder import Encoder
from brainharmony.nn.t1_encoder import T1Encoder, has_released_size
from brainharmony.study.digests import arrays_id
from brainharmony.study.embedding import Embedding, embed_regions, embed_volume
from brainharmony.study.scan_files import ScanFile


def _model_settings(model: Encoder | T1Encoder, *arrays: Any) -> dict[str, Any]:
    return {
        "checkpoint": arrays_id(arrays),
        "heads": model.heads,
        "dtype": jnp.dtype(model.dtype).name,
        "precision": str(model.precision or "default").lower(),
    }


@dataclass
class FmriEmbedder:
    model: Encoder
    variables: Variables
    regions: int | Geometry
    part: str
    tr: float | None
    windows: int
    rows: Rows | None
    scale: Scale | None
    mask_missing: bool

    def __post_init__(self) -> None:
        geometry = self.model.geometry
        self._settings = _model_settings(self.model, self.variables) | {
            "geometry": geometry and arrays_id([geometry.gradients, geometry.eigenmodes]),
            "part": self.part,
            "windows": self.windows,
            "scale": self.scale,
        }

    def recipe(self, scan: ScanFile) -> dict[str, str]:
        """The metadata that, with the file's content, settles the embedding."""
        reading = {"tr": stated_tr(scan.place, self.tr), "rows": self.rows, "mask_missing": self.mask_missing}
        return {"modality": "fmri", "settings": json.dumps(self._settings), "reading": json.dumps(reading)}

    def read(self, scan: ScanFile) -> tuple[Table, float]:
        """A scan that the encoder can take, and its repetition time."""
        table = read_scan_table(scan.source, self.regions, self.rows)
        if (missing := missing_regions(table)) and not self.mask_missing:
            raise InputError(f"{missing}; pass mask_missing=True (--mask-missing) to leave them out")
        tr = header_tr(table.tr, stated_tr(scan.place, self.tr))
        pad_scan(np.nan_to_num(table.values), tr=tr, windows=self.windows)
        return table, tr

    def embed(self, scan: ScanFile) -> tuple[Embedding, dict[str, str]]:
        table, tr = self.read(scan)
        present = ~np.isnan(table.values[:, 0])
        signal = scaled(np.nan_to_num(table.values), self.scale)
        embedding = embed_regions(
            self.model, self.variables, signal, None if present.all() else present, tr=tr, windows=self.windows
        )
        facts = {"tr": tr, "patch_size": patch_size_for(tr), "windows": self.windows, "samples": signal.shape[1]}
        facts_as_text = {name: str(value) for name, value in facts.items()}
        return embedding, {**facts_as_text, "part": self.part, "regions": json.dumps(table.row_names)}


@dataclass
class T1Embedder:
    model: T1Encoder
    variables: Variables

    def __post_init__(self) -> None:
        self._settings = _model_settings(self.model, self.variables)

    def recipe(self, scan: ScanFile) -> dict[str, str]:
        return {"modality": "t1", "settings": json.dumps(self._settings)}

    def embed(self, scan: ScanFile) -> tuple[Embedding, dict[str, str]]:
        voxels, orientation = read_volume(scan.source, released=has_released_size(self.model))
        grid = f"{' x '.join(map(str, voxels.shape))} {orientation}"
        return embed_volume(self.model, self.variables, voxels), {"grid": grid}
