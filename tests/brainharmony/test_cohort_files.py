"""What `embed` makes of a cohort's files: sidecars, CIFTI, T1 volumes, missing parcels, and a second run."""

import json
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open

import brainharmony as bh
import fluximport as fx
from brainharmony.data.volumes import read_volume
from brainharmony.study.cohort import Cohort
from fluximport.storage.output import resolve_output
from tests.brainharmony.cohorts import (
    EMBED,
    PARCELS,
    SCANS,
    T1_CHECKPOINT,
    TOKENS,
    TR,
    VOLUME,
    write_cifti,
    write_series,
    write_volume,
)
from tests.brainharmony.samples import REFERENCE, RELEASED, assert_close, encoder

pytestmark = pytest.mark.usefixtures("quick_compiles", "in_empty_folder")
FIRST, SECOND = (Path(f"cohort/sub-0{number}/func/timeseries.tsv") for number in (1, 2))


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def embed(scans="cohort", **options):
    return bh.embed(REFERENCE / RELEASED, scans, **{"out": "out", **EMBED, **options})


def tokens(path):
    return bh.read_embedding(path).tokens


def versions():
    return {path.name: path.stat().st_ino for path in Path("out").iterdir()}


def test_the_repetition_time_comes_from_the_nearest_sidecar_or_the_cifti_header():
    inherits = write_series(Path("cohort/sub-01/ses-a/func/sub-01_task-rest_timeseries.tsv"), SCANS[0], tr=None)
    inherits.with_suffix(".json").write_text("{}")
    Path("cohort/sub-01/sub-01_task-rest_bold.json").write_bytes(json.dumps({"RepetitionTime": TR}).encode("utf-16"))
    Path("cohort/sub-01/sub-01_task-nback_bold.json").write_text('{"RepetitionTime": 1}')
    Path("cohort/task-rest_bold.json").write_text('{"RepetitionTime": 0.8}')
    inherits.with_name("sub-01_desc-confounds_timeseries.tsv").write_text("not a scan")
    cifti = write_cifti(Path("cohort/sub-02/func/sub-02.ptseries.nii"), SCANS[1])
    written = embed()
    assert [path.stem for path in written.values()] == ["sub-01_ses-a_task-rest_timeseries", "sub-02"]
    assert_close([tokens(written[inherits]), tokens(written[cifti])], TOKENS)


def test_a_repetition_time_that_is_contradicted_or_absent_is_refused():
    scans = [write_series(FIRST, SCANS[0], tr=0.8), write_cifti(Path("a.ptseries.nii"), SCANS[0], tr=0.8)]
    with pytest.raises(bh.InputError, match=r"(?s)says that RepetitionTime is 0.8.*header says that the TR is 0.8"):
        embed(scans, tr=2)
    with pytest.raises(bh.InputError, match="no JSON sidecar gives its RepetitionTime"):
        embed(write_series(SECOND, SCANS[0], tr=None))
    with pytest.raises(bh.InputError, match="RepetitionTime is 2940, but must be in seconds"):
        embed(write_series(SECOND, SCANS[0], tr=2940))
    assert_close(tokens(embed(SECOND, tr=TR)[SECOND]), TOKENS[0])
    with pytest.raises(bh.InputError, match="RepetitionTime is 2940"):
        embed(SECOND, tr=0.8)


def test_the_scan_in_another_order_than_the_cohort_is_the_one_refused():
    names = list("ABCDEFGHIJKL")
    write_series(FIRST, SCANS[0], names[::-1])
    for number in (2, 3):
        write_series(Path(f"cohort/sub-0{number}/timeseries.tsv"), SCANS[0], names)
    for scans in ("cohort", FIRST):
        with pytest.raises(bh.InputError, match=r"sub-01/func/timeseries.tsv: .* region 1 is 'L', and 'A' in"):
            embed(scans)
    assert sorted(versions()) == ["sub-02_timeseries.safetensors", "sub-03_timeseries.safetensors"]


@pytest.mark.slow
def test_a_second_run_embeds_only_what_changed_even_after_a_move():
    write_series(FIRST, SCANS[0]), write_series(SECOND, SCANS[0])
    first, second = embed().values()
    with safe_open(second, "np") as file:
        assert (second.name, file.metadata()["subject"]) == ("sub-02_timeseries.safetensors", "sub-02")
    before = versions()
    write_series(SECOND, SCANS[1])
    assert list(embed(shutil.move("cohort", "moved")).values()) == [first, second]
    assert [versions()[name] == before[name] for name in sorted(versions())] == [True, False]
    assert_close(tokens(second), TOKENS[1])
    embed("moved", part="online")
    assert np.abs(tokens(first) - TOKENS[0]).max() > 0.01


def test_another_cohorts_subject_of_the_same_name_replaces_nothing_and_is_not_merged():
    (ours,) = embed(write_series(FIRST, SCANS[0])).values()
    with pytest.raises(bh.InputError, match="claim to be one scan of sub-01"):
        embed(write_series(Path("site/sub-01/func/timeseries.tsv"), SCANS[1]), table="features.tsv")
    assert_close([tokens(ours), tokens("out/site_sub-01_timeseries.safetensors")], TOKENS)


def test_a_second_pipeline_that_shares_its_volumes_replaces_nothing():
    for name, scan in zip(("gsr", "nogsr"), SCANS, strict=True):
        write_series(Path(name, "sub-01/func/timeseries.tsv"), scan)
        write_volume(Path(name, "sub-01/anat/T1w.nii"), VOLUME)
        embed(name, t1_checkpoint=T1_CHECKPOINT)
    assert_close([tokens(f"out/{name}sub-01_timeseries.safetensors") for name in ("", "nogsr_")], TOKENS)


def test_a_preprocessed_series_sidecar_gives_the_repetition_time():
    scan = write_series(Path("cohort/sub-01/func/sub-01_task-rest_timeseries.tsv"), SCANS[0], tr=None)
    scan.with_name("sub-01_task-rest_space-MNI_desc-preproc_bold.json").write_text(json.dumps({"RepetitionTime": TR}))
    scan.with_name("sub-01_task-rest_run-2_desc-preproc_bold.json").write_text('{"RepetitionTime": 1}')
    assert_close(tokens(embed()[scan]), TOKENS[0])


def features():
    rows = [line.split("\t") for line in Path("features.tsv").read_text().splitlines()[1:]]
    return {name: np.float32(values) for name, *values in rows}


@pytest.mark.parametrize("has_moved", [False, True])
def test_embeddings_of_failed_and_removed_scans_are_kept_but_not_used(has_moved):
    write_series(FIRST, SCANS[0]), write_series(SECOND, SCANS[1])
    embed(FIRST), embed(SECOND, table="features.tsv")
    assert list(features()) == ["sub-01", "sub-02"]
    root = shutil.move("cohort", "moved") if has_moved else "cohort"
    second = Path(root, SECOND.relative_to("cohort"))

    second.write_bytes(b"\x1f\x8b damaged gzip")
    with pytest.raises(bh.InputError, match="1 of 2 scans failed"):
        embed(root)
    assert list(Cohort(resolve_output("out")).subjects) == ["01"]
    write_series(second, SCANS[1])
    embed(root, table="features.tsv")
    assert list(features()) == ["sub-01", "sub-02"]

    shutil.rmtree(second.parents[1])
    embed(root, table="features.tsv")
    assert list(features()) == ["sub-01"]
    assert_close(tokens("out/sub-02_timeseries.safetensors"), TOKENS[1])


def test_the_table_joins_both_modalities_and_averages_runs():
    write_series(FIRST, SCANS[0]), write_series(FIRST.with_name("run-2_timeseries.tsv"), SCANS[1])
    write_series(SECOND, SCANS[1])
    write_volume(Path("cohort/sub-01/anat/sub-01_T1w.nii.gz"), 300 + 20 * VOLUME)
    for _ in range(2):
        embed(t1_checkpoint=T1_CHECKPOINT, table="features.csv")
    model, variables = bh.load_t1_encoder(T1_CHECKPOINT, heads=4)
    t1 = jax.jit(model.apply)(variables, ((VOLUME - VOLUME.mean()) / VOLUME.std())[None, None])[0]
    header, first, second = (line.split(",") for line in Path("features.csv").read_text().splitlines())
    assert (header[:2], header[49], first[0], second[49:]) == (
        ["participant_id", "fmri_0"],
        "t1_0",
        "sub-01",
        ["n/a"] * 48,
    )
    assert_close(np.float32(first[1:]), np.r_[TOKENS.mean(axis=(0, 1)), t1.mean(axis=0)])
    with pytest.raises(bh.InputError, match=r"mixes unlike embeddings.*checkpoint was"):
        embed(SECOND, part="online", table="features.csv")


@pytest.mark.parametrize("filler", [np.nan, 0, 0.5])
def test_parcels_with_no_values_are_named_and_masked_on_request(filler):
    scan = SCANS[0].copy()
    scan[[0, 7]] = filler
    write_series(FIRST, scan)
    with pytest.raises(bh.InputError, match=f"no values: '{PARCELS[0]}', '{PARCELS[7]}'.*--mask-missing"):
        embed()
    embedding = bh.read_embedding(embed(mask_missing=True)[FIRST])
    kept = np.flatnonzero(np.repeat(~np.isin(np.arange(12), [0, 7]), 5))
    model, variables = encoder()
    wanted = jax.jit(model.apply, static_argnums=2)(variables, SCANS[:1], 12, keep=kept[None])[0]
    np.testing.assert_array_equal(np.flatnonzero(embedding.valid), kept)
    assert_close(embedding.tokens[kept], wanted)
    assert_close(embedding.pooled, wanted.mean(axis=0))
    with pytest.raises(bh.InputError, match="no values: number 1, number 8"):
        bh.embed_scan(model, variables, scan, tr=TR)


def test_raw_bold_is_refused_and_can_be_scaled():
    from scipy import stats

    raw = np.float64(1000 + 8 * SCANS[0])
    write_series(FIRST, raw)
    embed(scale="none")
    for call in (embed, lambda: bh.embed_scan(*encoder(), raw, tr=TR)):
        with pytest.raises(bh.InputError, match=r"raw BOLD.*--scale"):
            call()
    robust = (raw - np.median(raw, 1, keepdims=True)) / stats.iqr(raw, axis=1, keepdims=True)
    for scale, scan in {"robust": robust, "zscore": stats.zscore(raw, axis=1)}.items():
        wanted = bh.embed_scan(*encoder(), scan, tr=TR, windows=5).tokens
        assert_close(tokens(embed(scale=scale)[FIRST]), wanted)


def test_bold_that_is_centred_but_in_the_scanners_units_is_refused():
    scan = np.random.default_rng(0).normal(size=(12, 60))
    with pytest.raises(bh.InputError, match=r"vary by 8 over time, like raw BOLD.*--scale"):
        bh.scale_scan(8 * scan)
    assert_close(bh.scale_scan(2 * scan), 2 * scan)


def write_raw_cohort(folder, count, seed):
    random = np.random.default_rng(seed)
    scans = np.float32(random.normal(1000, 30, (count, 12, 1)) + 20 * random.normal(size=(count, 12, 60)))
    return {write_series(Path(folder, f"sub-{at}/timeseries.tsv"), scan): scan for at, scan in enumerate(scans)}


def test_the_cohorts_scaling_is_the_authors_and_serves_new_scans():
    from sklearn.preprocessing import RobustScaler

    scans = write_raw_cohort("cohort", 5, seed=0)
    scaler = RobustScaler().fit([scan.mean(axis=1, dtype=np.float64) for scan in scans.values()])

    def assert_scaled(written, scans):
        for path, scan in scans.items():
            wanted = bh.embed_scan(*encoder(), scaler.transform(np.float64(scan.T)).T, tr=TR, windows=5)
            assert_close(tokens(written[path]), wanted.tokens)

    assert_scaled(embed(scale="cohort"), scans)
    with np.load("out/scaling.npz") as saved:
        assert_close([saved["medians"], saved["iqrs"]], [scaler.center_, scaler.scale_])
    np.savez("authors.npz", medians=scaler.center_, iqrs=scaler.scale_)
    new = write_raw_cohort("site", 1, seed=1)
    for out, scale in {"a": "out/scaling.npz", "b": Path("authors.npz"), "out": "cohort"}.items():
        assert_scaled(embed("site", out=out, scale=scale), new)

    np.savez("other.npz", medians=0 * scaler.center_, iqrs=scaler.scale_)
    with pytest.raises(bh.InputError, match="another scaling than the one given"):
        embed(scale="other.npz")
    with pytest.raises(bh.InputError, match="in other units"):
        embed(scale="other.npz", out="c")
    np.savez("other.npz", means=scaler.center_)
    with pytest.raises(bh.InputError, match=r"other\.npz: it is no \.npz with the arrays medians and iqrs"):
        embed(scale="other.npz", out="d")


def test_no_scaling_is_fitted_on_a_part_of_the_cohort_on_few_scans_or_on_centred_ones():
    scans = write_raw_cohort("cohort", 4, seed=0)
    with pytest.raises(bh.InputError, match="at least 3 scans"):
        embed(list(scans)[:2], scale="cohort")
    write_series(FIRST, SCANS[0], tr=0)
    with pytest.raises(bh.InputError, match="1 of 5 scans failed, and none is written"):
        embed(scale="cohort")
    for path, scan in scans.items():
        write_series(path, scan - scan.mean(axis=1, keepdims=True))
    with pytest.raises(bh.InputError, match=r"centred already.*--scale zscore"):
        embed(list(scans), scale="cohort")
    assert not Path("out").exists()


def test_a_subjects_volume_is_chosen_by_a_filter():
    for run in (1, 2):
        write_volume(Path(f"cohort/sub-01/anat/sub-01_run-0{run}_T1w.nii"), VOLUME + run)
    written = embed(t1_checkpoint=T1_CHECKPOINT, t1_filters={"run": "2"})
    assert [path.name for path in written] == ["sub-01_run-02_T1w.nii"]


def test_kinds_of_volume_are_not_averaged():
    for kind in ("brain", "preproc"):
        write_volume(Path(f"cohort/sub-01/anat/sub-01_desc-{kind}_T1w.nii"), VOLUME)
    with pytest.raises(bh.InputError, match=r"volumes differ in their desc.*--t1-filter desc="):
        embed(t1_checkpoint=T1_CHECKPOINT)
    assert len(embed(t1_checkpoint=T1_CHECKPOINT, t1_filters={"desc": "brain"})) == 1


@pytest.mark.parametrize("form", ["{}/timeseries.tsv", "sub-01_{}_timeseries.tsv", "desc-fd0.2{}_timeseries.tsv"])
def test_series_that_no_entity_tells_apart_are_averaged_only_if_they_are_numbered_repeats(form):
    def write(folder, words):
        return [write_series(Path(folder, "sub-01", form.format(word)), SCANS[0]) for word in words]

    files = write("cohort", ["gsr", "nogsr"])
    with pytest.raises(bh.InputError, match="no BIDS entity says whether these are repeats"):
        embed()
    assert len(embed(files)) == 2
    write("repeats", ["run1", "run2"])
    assert len(embed("repeats", out="other")) == 2


def test_a_long_scan_is_cropped_on_request():
    write_series(FIRST, np.hstack(SCANS))
    with pytest.raises(bh.InputError, match=r"too long.*--crop"):
        embed()
    assert_close(tokens(embed(crop=True)[FIRST]), TOKENS[0])


@pytest.mark.parametrize(("key", "variant"), [("task", "task-nback"), ("feature", "task-rest_feature-gsr")])
def test_kinds_of_series_are_averaged_only_on_request(key, variant):
    plain = write_series(Path("cohort/sub-01/func/sub-01_task-rest_timeseries.tsv"), SCANS[0])
    other = write_series(Path(f"cohort/sub-01/func/sub-01_{variant}_timeseries.tsv"), SCANS[1])
    for scans in ("cohort", [plain, other]):
        with pytest.raises(bh.InputError, match=f"differ in their {key}.*--filter {key}="):
            embed(scans, table="features.tsv")
    values = ["rest", "nback"] if key == "task" else ["", "gsr"]
    for chosen, wanted in ((values[0], TOKENS[:1]), (values[1], TOKENS[1:]), (values, TOKENS)):
        embed(filters={key: chosen}, table="features.tsv")
        assert_close(features()["sub-01"], wanted.mean(axis=(0, 1)))
    with pytest.raises(bh.InputError, match=f"no scan has {key}=other"):
        embed(filters={key: "other"})


def test_a_scan_may_come_through_a_pipe():
    source, sink = os.pipe()
    with os.fdopen(source), os.fdopen(sink, "wb") as stream:
        np.savetxt(stream, SCANS[0], "%.9g")
        stream.close()
        (output,) = embed(f"/dev/fd/{source}", tr=TR).values()
    assert_close(tokens(output), TOKENS[0])


def test_outputs_go_where_a_tilde_or_a_url_says(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_series(FIRST, SCANS[0])
    assert embed(out="~/e") == {FIRST: tmp_path / "home/e/sub-01_timeseries.safetensors"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cohort", "home"]
    with pytest.raises(fx.CheckpointError, match="not a table of features"):
        embed(table=FIRST)


def test_embeddings_and_their_table_go_to_a_bucket(s3, caplog):
    write_series(FIRST, SCANS[0])
    for _ in range(2):
        written = embed(out=f"{s3.url}/e", table=f"{s3.url}/features.tsv", storage_options=s3.options)
    assert "skipped 1 unchanged" in caplog.text
    assert sorted(s3.keys()) == ["e/sub-01_timeseries.safetensors", "features.tsv"]
    assert_close(tokens(written[FIRST]), TOKENS[0])


def test_a_t1_volume_is_prepared_as_the_authors_do():
    voxels = np.random.default_rng(0).integers(0, 256, (167, 212, 160), np.uint8)
    padded = np.pad(voxels, [(6, 9), (2, 4), (0, 22)])
    wanted = ((padded - padded.mean()) / (padded.std() + 1e-9))[11:171, 13:205, 11:171]
    las = np.diag([-1, 1, 1, 1])
    for stored, affine in ((voxels, las), (padded, las), (voxels[::-1], np.eye(4))):
        ours = read_volume(write_volume(Path("t1.nii"), stored, affine), released=True).voxels
        assert ours.shape == wanted.shape
        assert np.abs(ours - wanted).max() < 1e-6


@pytest.mark.parametrize(
    ("voxels", "affine", "message"),
    [
        (np.eye(212, 167, dtype=np.uint8)[..., None].repeat(160, 2), None, "so its axes are swapped"),
        (np.where(VOLUME.max() == VOLUME, np.nan, VOLUME), None, "1 of its voxels are NaN"),
        (VOLUME, None, "register it to the 1 mm MNI152 grid"),
        (np.stack([VOLUME] * 2, -1), None, "parcellate a BOLD series"),
        (0 * VOLUME, None, "every voxel is -?0"),
    ],
    ids=range(5),
)
def test_a_bad_volume_gets_its_cause(voxels, affine, message):
    with pytest.raises(bh.InputError, match=f"t1.nii: .*{message}"):
        read_volume(write_volume(Path("t1.nii"), voxels, affine), released=True)


def test_the_t1_encoder_refuses_swapped_axes_and_nan():
    def init(shape, **fields):
        model = bh.T1Encoder(width=8, depth=0, heads=1, **fields)
        return jax.eval_shape(model.init, jax.random.key(0), jax.ShapeDtypeStruct((1, 1, *shape), np.float32))

    with pytest.raises(bh.InputError, match="axes swapped"):
        init((192, 160, 160))
    assert init((192, 160, 160), volume_shape=(192, 160, 160)) == init((160, 192, 160))
    model, variables = bh.load_t1_encoder(T1_CHECKPOINT, heads=4)
    with pytest.raises(bh.InputError, match="NaN or infinite voxel"):
        model.apply(variables, np.where(VOLUME > 2, np.nan, VOLUME)[None, None])


def test_a_damaged_image_or_a_missing_nibabel_is_a_clear_error(monkeypatch):
    content = write_cifti(Path("a.ptseries.nii"), SCANS[0]).read_bytes()
    for length in (100, 900, len(content) - 4):
        Path("cut.nii").write_bytes(content[:length])
        with pytest.raises(bh.InputError, match=r"cut\.nii: "):
            bh.read_scan("cut.nii", 12)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(bh.InputError, match=r"fluximport\[nifti\]"):
        bh.read_scan("a.ptseries.nii", 12)
