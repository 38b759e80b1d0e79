"""Made-up BIDS cohorts, at the size of the reference checkpoints."""

import json

import nibabel
import numpy as np
from nibabel import cifti2

from tests.brainharmony.samples import REFERENCE, RELEASED, TABLES, expected

PARCELS = [f"17Networks_LH_Cont_Par_{number}" for number in range(1, 13)]
VOLUME = expected("harmonix_s.pth")["volume"][0, 0]
# Five windows of 12 samples, for which the authors' code gave tokens.
SCANS, TOKENS = expected(RELEASED)["signal_patch12"][:, 0], expected(RELEASED)["target_encoder_patch12"]
TR = 48 * 0.735 / 12
EMBED = {"heads": 4, "windows": 5, **TABLES}
T1_CHECKPOINT = REFERENCE / "harmonix_s.pth"


def write_series(path, scan, names=PARCELS, tr=TR):
    """As XCP-D writes it: a column for each parcel, `n/a` for no value, and a sidecar."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [names, *(["n/a" if np.isnan(value) else repr(float(value)) for value in row] for row in scan.T)]
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    if tr:
        path.with_suffix(".json").write_text(json.dumps({"RepetitionTime": tr}))
    return path


def write_cifti(path, scan, tr=TR):
    path.parent.mkdir(parents=True, exist_ok=True)
    vertices = [cifti2.BrainModelAxis.from_surface([at], 12, "CortexLeft") for at in range(12)]
    parcels = cifti2.ParcelsAxis.from_brain_models(list(zip(PARCELS, vertices, strict=True)))
    cifti2.Cifti2Image(scan.T, (cifti2.SeriesAxis(0, tr, scan.shape[1]), parcels)).to_filename(path)
    return path


def write_volume(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine).to_filename(path)
    return path


def write_cohort(root, subjects, seed=0):
    """Patients, the even subjects, have a slow wave in half of their regions. Every fourth subject has two runs."""
    random, lines = np.random.default_rng(seed), ["participant_id\tage\tgroup"]
    for number in range(1, subjects + 1):
        subject, is_patient = f"sub-{number:02}", number % 2 == 0
        for run in range(1, 2 + (number % 4 == 0)):
            scan = random.normal(size=(12, 60)).astype(np.float32)
            scan[:6] += 2 * is_patient * np.sin(2 * np.pi * np.arange(60) / 12)
            stem, raw = (
                root / subject / "func" / f"{subject}_task-rest_run-{run}",
                random.normal(1000, 10, (12, 1)) + 10 * scan,
            )
            if number % 3:
                write_series(stem.with_name(f"{stem.name}_timeseries.tsv"), raw, tr=None)
            else:
                write_cifti(stem.with_name(f"{stem.name}_bold.ptseries.nii"), raw)
        write_volume(
            root / subject / "anat" / f"{subject}_T1w.nii.gz", 500 + 100 * VOLUME + random.normal(0, 9, VOLUME.shape)
        )
        lines.append(f"{subject}\t{20 + number}\t{'patient' if is_patient else 'control'}")
    (root / "task-rest_bold.json").write_text(json.dumps({"RepetitionTime": TR}))
    (root / "participants.tsv").write_text("\n".join(lines) + "\n")
    return root
