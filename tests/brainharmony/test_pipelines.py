"""Made-up cohorts in the layouts of HALFpipe, XCP-D and fMRIPrep, and the orders of the Schaefer atlas."""

import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import brainharmony as bh
from brainharmony.cli import main
from tests.brainharmony.cohorts import T1_CHECKPOINT, TR, VOLUME, write_series, write_volume
from tests.brainharmony.samples import REFERENCE, RELEASED, assert_close
from tests.brainharmony.test_cohort_files import in_empty_folder  # noqa: F401
from tests.brainharmony.test_study import read_tsv

pytestmark = pytest.mark.usefixtures("quick_compiles", "in_empty_folder")

_ROWS = list(csv.reader(Path(__file__).with_name("schaefer_names.tsv").read_text().splitlines()[1:], delimiter="\t"))
NAMES = {title: names for title, *names in zip(*_ROWS, strict=True)}
MADE_UP = [f"17Networks_{side}H_{net}_{n}" for side in "LR" for net in ("VisCent", "ContA") for n in range(1, 101)]
RANDOM = np.random.default_rng(0)
GEOMETRY = bh.Geometry(np.float32(RANDOM.normal(size=(400, 6))), np.float32(RANDOM.normal(size=(400, 10))))
SCAN = np.float32(RANDOM.normal(size=(400, 12)).round(3))
# The place of each of XCP-D's cortical columns in the 17-network order. The real one is in its atlas's table.
PLACES = RANDOM.permutation(400)
XCPD_NAMES = [name.removeprefix("7Networks_") for name in NAMES["seven"]] + [f"Thalamus_Region{n}" for n in range(56)]


def with_others(scan, count):
    return np.vstack([scan, np.random.default_rng(1).normal(size=(count, scan.shape[1]))])


def write_halfpipe(subject, scan):
    name = f"{subject}_ses-1_task-rest_feature-corr_atlas-Schaefer2018Combined_timeseries.tsv"
    path = Path("derivatives/halfpipe", subject, "ses-1/func/task-rest", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, with_others(scan, 34).T, "%.6f", "\t")
    path.with_suffix(".json").write_text(json.dumps({"RepetitionTime": TR}))
    path.with_name(name.replace("timeseries", "desc-correlation_matrix")).write_text("1\t0\n0\t1\n")
    return path


def write_xcpd(subject, scan, censored=(), run="run-1_"):
    atlas = Path("derivatives/xcpd/atlases/atlas-4S456Parcels/atlas-4S456Parcels_dseg.tsv")
    atlas.parent.mkdir(parents=True, exist_ok=True)
    places = [f"{place + 1}.0" for place in PLACES] + ["n/a"] * 56
    rows = [f"{at + 1}\t{name}\t{places[at]}\n" for at, name in enumerate(XCPD_NAMES)]
    atlas.write_text("index\tlabel\tindex_17network\n" + "".join(rows))

    stem = f"derivatives/xcpd/{subject}/func/{subject}_task-rest_{run}"
    kept = np.delete(with_others(scan[PLACES], 56), list(censored), axis=1)
    path = write_series(Path(f"{stem}space-fsLR_seg-4S456Parcels_stat-mean_timeseries.tsv"), kept, XCPD_NAMES, None)
    write_series(Path(f"{stem}space-fsLR_seg-Gordon_stat-mean_timeseries.tsv"), kept[:12], tr=None)
    Path(f"{stem}space-fsLR_den-91k_seg-4S456Parcels_stat-mean_timeseries.ptseries.nii").write_text("a copy")
    Path(f"{stem}space-fsLR_den-91k_desc-denoised_bold.json").write_text(json.dumps({"RepetitionTime": TR}))
    flags = [f"{int(at in censored)}\n" for at in range(scan.shape[1])]
    Path(f"{stem}outliers.tsv").write_text("framewise_displacement\n" + "".join(flags))
    return path


def write_fmriprep(subject, volume):
    stem = f"derivatives/fmriprep/{subject}/anat/{subject}_"
    write_volume(Path(f"{stem}space-MNI152NLin6Asym_res-1_desc-preproc_T1w.nii.gz"), volume)
    for other in ("", "space-MNI152NLin2009cAsym_", "space-MNI152NLin6Asym_res-2_"):
        write_volume(Path(f"{stem}{other}desc-preproc_T1w.nii.gz"), -volume[:2])
    write_series(
        Path(f"derivatives/fmriprep/{subject}/func/{subject}_task-rest_desc-confounds_timeseries.tsv"), SCAN[:12]
    )


def read(names, scan=SCAN, name="scan.tsv", **options):
    return bh.read_scan(write_series(Path(name), scan, names, tr=None), GEOMETRY, **options)


@pytest.mark.parametrize("names", [NAMES["current"], NAMES["earlier"], MADE_UP], ids=["current", "earlier", "made up"])
def test_schaefer_parcels_are_picked_and_ordered_by_their_names(names):
    everything, order = (
        [*names, *(f"FreeSurfer_Left-{n}" for n in range(34))],
        np.random.default_rng(0).permutation(434),
    )
    np.testing.assert_array_equal(read(names), SCAN)
    np.testing.assert_array_equal(read([everything[at] for at in order], with_others(SCAN, 34)[order]), SCAN)


@pytest.mark.parametrize(
    ("names", "file_name", "message"),
    [
        (NAMES["seven"], "a.tsv", "7-network order.*--atlas"),
        (XCPD_NAMES, "a.tsv", "7-network order.*--atlas"),
        (NAMES["kong"], "a.tsv", "Kong2022"),
        (range(1, 401), "sub-1_seg-Schaefer20187Networks400Parcels_timeseries.tsv", "'Schaefer20187' in its name"),
        (range(1, 401), "schaefer400_Kong2022_17Networks.tsv", "'Kong' in its name"),
        (range(1, 401), "sub-1_atlas-Schaefer7n400p_timeseries.tsv", "'Schaefer7' in its name"),
        (range(1, 401), "sub-1_atlas-Schaefer407_timeseries.tsv", "'Schaefer407' in its name"),
        (range(1, 401), "rest_400_parcels_7_networks.tsv", "'7_net' in its name"),
        (range(1, 401), "Schaefer2018_400Parcels_7Networks/sub-1/a.tsv", "7' in its folder's name"),
        (range(1, 401), "sub-1_atlas-craddock400_timeseries.tsv", "its atlas is 'craddock400'"),
        (range(1, 457), "a.tsv", "needs 400 regions.*--atlas"),
        ([MADE_UP[1], MADE_UP[0], "LH_VisCent_Other_1", *MADE_UP[3:]], "a.tsv", "out of order at .*VisCent_1'"),
        ([MADE_UP[1], *MADE_UP[1:]], "a.tsv", "twice"),
        (NAMES["current"][:300], "a.tsv", "names 300 parcels"),
        (NAMES["current"][1:], "a.tsv", "no values: 'number 1'"),
    ],
    ids=range(15),
)
def test_another_order_or_atlas_is_refused(names, file_name, message):
    with pytest.raises(bh.InputError, match=message):
        read(list(map(str, names)), with_others(SCAN, 56)[: len(names)], file_name)


@pytest.mark.parametrize(
    "name",
    [
        "sub-kong_seg-Schaefer201817Networks400Parcels_timeseries.tsv",
        "hongkong/sub-7/sub-7_atlas-Schaefer417_run-7_timeseries.tsv",
        "schaefer_400_17_networks/sub-7_atlas-Schaefer400x17_timeseries.tsv",
    ],
)
def test_17_networks_in_a_files_name_are_not_7(name):
    np.testing.assert_array_equal(read([str(n) for n in range(1, 401)], name=name), SCAN)


@pytest.mark.parametrize("write", [write_halfpipe, write_xcpd])
def test_a_run_of_400_volumes_is_not_transposed(write):
    scan = np.float32(np.random.default_rng(0).normal(size=(400, 400)).round(3))
    assert_close(bh.read_scan(write("sub-1", scan), GEOMETRY), scan, 1e-6)


def test_an_atlas_table_orders_a_table_with_no_names():
    write_xcpd("sub-1", SCAN)
    np.save("scan.npy", with_others(SCAN[PLACES], 56))
    (atlas,) = Path().rglob("*dseg.tsv")
    np.testing.assert_array_equal(bh.read_scan("scan.npy", GEOMETRY, atlas=atlas), SCAN)
    with pytest.raises(bh.InputError, match="are not those of"):
        read([f"Area_{at}{'ab'[at % 2]}" for at in range(456)], with_others(SCAN, 56), atlas=atlas)
    Path("headless.tsv").write_text("".join(f"{at + 1}\t{name}\n" for at, name in enumerate(NAMES["earlier"][::-1])))
    np.save("scan.npy", SCAN[::-1])
    np.testing.assert_array_equal(bh.read_scan("scan.npy", GEOMETRY, atlas="headless.tsv"), SCAN)


def test_dropped_volumes_are_refused_or_filled_in():
    path = write_xcpd("sub-1", SCAN, censored=(0, 4))
    with pytest.raises(bh.InputError, match=r"2 censored volumes were dropped.*--interpolate"):
        bh.read_scan(path, GEOMETRY)
    wanted = SCAN.copy()
    wanted[:, 4] = (SCAN[:, 3] + SCAN[:, 5]) / 2
    assert_close(bh.read_scan(path, GEOMETRY, interpolate=True), wanted[:, 1:], 1e-6)

    # In its other modes, XCP-D fills them in itself.
    write_series(path, with_others(SCAN[PLACES], 56), XCPD_NAMES, None)
    np.testing.assert_array_equal(bh.read_scan(path, GEOMETRY), SCAN)
    write_series(path, with_others(SCAN[PLACES], 56)[:, 1:], XCPD_NAMES, None)
    with pytest.raises(bh.InputError, match=r"it has 11 volumes, but .* lists 12 and keeps 10"):
        bh.read_scan(path, GEOMETRY, interpolate=True)


@pytest.mark.parametrize("form", ["{}", "{:.2e}", "0\t{}"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_outliers_as_they_are_saved(form, newline):
    path = write_xcpd("sub-1", SCAN, censored=(0,))
    (outliers,) = Path().rglob("*outliers.tsv")
    header = "framewise_displacement\tdenoising" if "\t" in form else "outlier"
    outliers.write_bytes(newline.join([header, *(form.format(int(at == 0)) for at in range(12))]).encode("utf-16"))
    np.testing.assert_array_equal(bh.read_scan(path, GEOMETRY, interpolate=True), SCAN[:, 1:])
    outliers.write_text(header)
    with pytest.raises(bh.InputError, match=r"outliers\.tsv: it must mark each volume"):
        bh.read_scan(path, GEOMETRY)


def test_volumes_that_a_sidecar_says_were_dropped_are_refused():
    path = write_halfpipe("sub-1", SCAN)
    path.with_suffix(".json").write_text('{"NumberOfVolumesDiscardedByMotionScrubbing": 3}')
    with pytest.raises(bh.InputError, match="3 censored volumes were dropped, but not which"):
        bh.read_scan(path, GEOMETRY)


def command(text):
    assert main(text.split()) == 0


def write_models():
    for name, path in {"fmri.pth": REFERENCE / RELEASED, "t1.pth": T1_CHECKPOINT}.items():
        shutil.copy(path, name)
    np.save("gradients.npy", GEOMETRY.gradients), np.save("eigenmodes.npy", GEOMETRY.eigenmodes)
    model = bh.Harmonizer(width=16, depth=1, heads=1, tokens=400 + 24, latents=2, input_width=48)
    bh.save_checkpoint(model, jax.jit(model.init)(jax.random.key(0), np.zeros((1, 424, 48))), "harmonizer")


EMBED = "embed fmri.pth {} --t1-checkpoint t1.pth --gradients gradients.npy --eigenmodes eigenmodes.npy --heads 4"
TRAINING = "--steps 80 --batch-size 4 --learning-rate 0.01"


@pytest.mark.slow
def test_halfpipes_folder_goes_from_embed_to_classes_with_families_apart(capsys):
    write_models()
    random, lines = np.random.default_rng(0), ["participant_id\tgroup\tfamily"]
    for number in range(20):
        subject, is_patient = f"sub-{number:02}", number % 2
        scan = random.normal(10_000, 40, (400, 1)) + 30 * (SCAN + is_patient * 2 * np.sin(np.arange(12)))
        scan[number] = np.nan
        write_halfpipe(subject, scan), write_fmriprep(subject, VOLUME + random.normal(0, 0.1, VOLUME.shape))
        lines.append(f"{subject}\t{['control', 'patient'][is_patient]}\t{number // 2}")
    Path("participants.tsv").write_text("\n".join(lines))

    command(f"{EMBED.format('derivatives')} --windows 1 --scale cohort --mask-missing --out e")
    assert len(list(Path("e").glob("*space-MNI152NLin6Asym_res-1_*"))) == len(list(Path("e").glob("*T1w*"))) == 20
    labels = "--participants participants.tsv --label group"
    command(f"finetune harmonizer e {labels} --group family {TRAINING} --out run")
    command(f"predict run/classifier.safetensors e {labels} --out predictions.tsv")
    assert capsys.readouterr().out.count("4 held-out subjects: accuracy 1.000, F1 1.000") == 2
    record = json.loads(Path("run/study.json").read_text())
    for members in (record["validation"], record["held_out"]):
        assert (len(members), len({int(name[4:]) // 2 for name in members})) == (4, 2)
    assert {read_tsv("predictions.tsv")[name]["held_out"] for name in record["validation"]} == {"no"}

    # Three more people: one of a family that was trained on, one of no stated family, and one of a new family.
    families = {"sub-a": int(record["trained"][0][4:]) // 2, "sub-b": "n/a", "sub-c": "new"}
    for subject, family in families.items():
        write_halfpipe(subject, scan + random.normal(size=scan.shape)), write_fmriprep(subject, VOLUME)
        lines.append(f"{subject}\tpatient\t{family}")
    Path("participants.tsv").write_text("\n".join(lines))
    command(f"{EMBED.format('derivatives')} --windows 1 --scale cohort --mask-missing --out e")
    predict = f"predict run/classifier.safetensors e {labels} --out predictions.tsv"
    for option, wanted in (("", ["unknown", "unknown", "yes"]), ("--new-subjects", ["yes"] * 3)):
        command(f"{predict} {option}")
        assert [read_tsv("predictions.tsv")[subject]["held_out"] for subject in families] == wanted
    Path("participants.tsv").write_text("\n".join(lines).replace("family", "site"))
    assert main(predict.split()) == 1
    assert "trained with --group family" in capsys.readouterr().err

    other = write_halfpipe("sub-d", scan)
    other = other.rename(other.with_name(other.name.replace("task-rest", "task-nback")))
    write_fmriprep("sub-d", VOLUME)
    scans = f"{other} derivatives/fmriprep/sub-d --tr {TR}"
    command(f"{EMBED.format(scans)} --windows 1 --scale e/scaling.npz --mask-missing --out nback")
    predict = "predict run/classifier.safetensors nback --out nback.tsv"
    assert main(predict.split()) == 1
    assert "have the task nback, but run/classifier.safetensors learnt from rest" in capsys.readouterr().err
    command(f"{predict} --assume-alike")


@pytest.mark.slow
def test_xcpds_folder_goes_from_embed_to_ages_with_a_given_split(capsys):
    write_models()
    random, ages, lines = np.random.default_rng(0), {}, ["participant_id\tage\tset"]
    for number in range(20):
        subject, ages[f"sub-{number:02}"] = f"sub-{number:02}", 20 + 2.5 * number
        scan = 20 * (random.normal(size=(400, 16)) + (number - 9.5) / 10 * np.sin(np.arange(16)))
        write_xcpd(subject, scan, censored=(3,))
        write_fmriprep(subject, VOLUME + random.normal(0, 0.01, VOLUME.shape))
        write_volume(
            Path(f"derivatives/xcpd/{subject}/anat/{subject}_space-MNI152NLin6Asym_desc-preproc_T1w.nii.gz"), VOLUME
        )
        lines.append(f"{subject}\t{ages[subject]}\t{['train', 'val', 'test', 'train', 'train'][number % 5]}")
    write_xcpd(subject, scan + random.normal(size=scan.shape), run="run-2_")
    write_xcpd(subject, np.hstack([scan, scan]), run="")
    Path("participants.tsv").write_text("\n".join(lines))

    folders = "derivatives/xcpd derivatives/fmriprep"
    command(f"{EMBED.format(folders)} --windows 1 --crop --interpolate --scale zscore --out e")
    assert len(list(Path("e").glob("*timeseries*"))) == 21
    labels = "--participants participants.tsv --label age"
    command(f"finetune harmonizer e {labels} --split set {TRAINING} --out run")
    command(f"predict run/classifier.safetensors e {labels} --out predictions.tsv")
    record, predictions = json.loads(Path("run/study.json").read_text()), read_tsv("predictions.tsv")
    assert record["held_out"] == ["sub-02", "sub-07", "sub-12", "sub-17"]
    errors = {name: abs(float(row["predicted"]) - ages[name]) for name, row in predictions.items()}
    scores = record["scores"]
    assert scores["mae"] == pytest.approx(np.mean([errors[name] for name in record["held_out"]]), abs=1e-3)
    assert scores["validation_mae"] == pytest.approx(np.mean([errors[name] for name in record["validation"]]), abs=1e-3)
    # Guessing the mean age would miss by 12.5 years.
    assert scores["mae"] < 5
    assert scores["correlation"] > 0.95
    assert capsys.readouterr().out.count(f"4 held-out subjects: MAE {scores['mae']:.3f}, correlation") == 2
