"""The guards of a study that docs/brainharmony.md promises, on the released sample and on made-up files."""

import shutil
from pathlib import Path

import jax
import nibabel
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import brainharmony as bh
from brainharmony.cli import main
from brainharmony.data.participants import read_labels
from brainharmony.data.volumes import read_volume
from brainharmony.study.cohort import Cohort
from fluximport.storage.output import resolve_output
from tests.brainharmony.cohorts import EMBED, SCANS, T1_CHECKPOINT, VOLUME, write_series, write_volume
from tests.brainharmony.samples import REFERENCE, RELEASED, assert_close
from tests.brainharmony.test_study import finetune, read_tsv, study  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_compiles", "study")
LABELS = ["--participants", "participants.tsv", "--label", "group"]


def embed(**options):
    return bh.embed(REFERENCE / RELEASED, "cohort", out="out", **EMBED, **options)


def edit_metadata(path, **changes):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    save_file(load_file(path), path, metadata | changes)


def test_a_bad_scan_leaves_no_table():
    write_series(Path("cohort/sub-01/timeseries.tsv"), SCANS[0])
    write_series(Path("cohort/sub-02/timeseries.tsv"), SCANS[1], tr=None)
    with pytest.raises(bh.InputError, match="sub-02"):
        embed(table="features.tsv")
    assert [path.name for path in Path("out").iterdir()] == ["sub-01_timeseries.safetensors"]
    assert not Path("features.tsv").exists()


def test_one_brain_gives_one_embedding_however_its_axes_are_stored():
    stored = {
        "RAS": (VOLUME, np.eye(4)),
        "LAS": (VOLUME[::-1], np.diag([-1, 1, 1, 1])),
        "SPR": (VOLUME.T[:, ::-1], np.diag([1, -1, 1, 1])[:, [2, 1, 0, 3]]),
    }
    volumes = [write_volume(Path(f"sub-{name}_T1w.nii"), *image) for name, image in stored.items()]
    written = bh.embed(T1_CHECKPOINT, volumes, out="out", heads=4, table="features.tsv")
    model, variables = bh.load_t1_encoder(T1_CHECKPOINT, heads=4)
    wanted = jax.jit(model.apply)(variables, ((VOLUME - VOLUME.mean()) / VOLUME.std())[None, None])[0]
    for path in written.values():
        assert_close(bh.read_embedding(path).tokens, wanted)
    with pytest.raises(bh.InputError, match=r"mixes unlike embeddings.*LAS.*RAS"):
        bh.embed(T1_CHECKPOINT, volumes[1], out="out", heads=4, table="features.tsv", orientation="LAS")


def test_a_volume_that_states_no_orientation_needs_one():
    nibabel.Nifti1Image(VOLUME, None).to_filename("t1.nii")
    with pytest.raises(bh.InputError, match="--orientation"):
        read_volume("t1.nii", released=False)
    assert read_volume("t1.nii", released=False, orientation="RAS").voxels.argmax() == VOLUME.argmax()


def test_another_voxel_size_is_refused():
    voxels = np.eye(167, 212, dtype=np.uint8)[..., None].repeat(160, 2)
    with pytest.raises(bh.InputError, match=r"voxels measure \[2"):
        read_volume(write_volume(Path("t1.nii"), voxels, np.diag([2, 2, 2, 1])), released=True)


def test_a_scan_meets_the_volume_of_its_session_and_a_subject_without_one_is_named(caplog):
    for at, session in enumerate("ab"):
        write_series(Path(f"cohort/sub-01/ses-{session}/func/timeseries.tsv"), SCANS[at])
        write_volume(Path(f"cohort/sub-01/ses-{session}/anat/T1w.nii"), VOLUME + at)
    write_series(Path("cohort/sub-02/func/timeseries.tsv"), -SCANS[0])
    embed(t1_checkpoint=T1_CHECKPOINT)
    pairs = [tuple(f"sub-01_ses-{s}_{name}.safetensors" for name in ("timeseries", "T1w")) for s in "ab"]
    assert Cohort(resolve_output("out")).samples() == {"01": pairs}
    assert "sub-02: these subjects have no t1 embedding, and are left out" in caplog.text


@pytest.mark.parametrize("cell", ["", "n/a", "NA", "NaN", "null"])
def test_each_spelling_of_no_label(write, cell):
    assert read_labels(write(f"participant_id,group\n01,a\n02,{cell}\n".encode()), "group") == {"01": "a"}


def test_a_subject_without_a_label_is_named(capsys):
    lines = Path("participants.tsv").read_text().splitlines()
    Path("participants.tsv").write_text("\n".join(lines[:-1]))
    assert finetune("--out=new") == 1
    assert "sub-04: these subjects have no group" in capsys.readouterr().err


def other_labels():
    text = Path("participants.tsv").read_text()
    Path("participants.tsv").write_text(text.replace("control", "healthy"))


def other_embeddings():
    edit_metadata("embeddings/sub-01_T1w.safetensors", content_id="other")


def other_harmonizer():
    model, variables = bh.load_harmonizer("harmonizer.safetensors")
    bh.save_checkpoint(model, jax.tree.map(np.negative, variables), "harmonizer.safetensors")


@pytest.mark.parametrize("change", [other_labels, other_embeddings, other_harmonizer])
def test_a_paused_study_refuses_other_inputs(capsys, change):
    change()
    assert finetune() == 1
    assert f"holds another run: {change.__name__.removeprefix('other_')} was" in capsys.readouterr().err


def test_a_subject_with_a_training_subjects_name_is_scored_only_as_a_new_one(capsys):
    for path in shutil.copytree(Path("embeddings"), Path("site")).iterdir():
        edit_metadata(path, content_id=path.name)
    command = ["predict", "finished/classifier.safetensors", "site", "--out", "out.tsv", *LABELS]
    assert main(command) == 0
    assert sorted(row["held_out"] for row in read_tsv("out.tsv").values()) == ["unknown", "unknown", "yes", "yes"]
    printed = capsys.readouterr()
    assert "2 held-out subjects" in printed.out
    assert "sub-01, sub-04: subjects of these names were trained on" in printed.err
    assert main([*command, "--new-subjects"]) == 0
    assert "4 held-out subjects" in capsys.readouterr().out


def test_earlier_embeddings_of_two_tasks_or_of_no_known_checkpoint_need_consent(capsys):
    edit_metadata("embeddings/sub-01_task-rest_run-1_timeseries.safetensors", scan="sub-01_task-nback_timeseries.tsv")
    command = ["predict", "finished/classifier.safetensors", "embeddings", "--out", "out.tsv"]
    assert main(command) == 1
    assert "differ in their task: nback, rest" in capsys.readouterr().err
    assert main([*command, "--assume-alike"]) == 0
    Path("first").mkdir()
    for name in "ab":
        shutil.copy(REFERENCE.parent / "embedding_v1.safetensors", f"first/{name}.safetensors")
    with pytest.raises(bh.InputError, match="record no checkpoint"):
        Cohort(resolve_output("first"))
    assert list(Cohort(resolve_output("first"), assume_alike=True).samples()) == ["a", "b"]


def test_one_output_from_elsewhere_needs_its_task(capsys):
    tensors = load_file("finished/classifier.safetensors")
    save_file(tensors | {"head.weight": 0 * tensors["head.weight"][:1], "head.bias": np.float32([42])}, "age")
    command = ["predict", "age", "embeddings", "--out", "out.tsv", "--heads", "1"]
    assert main(command) == 1
    assert "pass --task regression or" in capsys.readouterr().err
    for _ in range(2):
        assert main([*command, "--task", "regression"]) == 0
    assert [(row["predicted"], row["held_out"]) for row in read_tsv("out.tsv").values()] == [("42.0", "unknown")] * 4


def test_a_classifier_from_elsewhere_has_numbered_classes():
    path = "finished/classifier.safetensors"
    save_file(load_file(path), path)
    assert main(["predict", path, "embeddings", "--out", "out.tsv", "--heads", "1"]) == 0
    for name, row in read_tsv("finished/predictions.tsv").items():
        assert_close(float(read_tsv("out.tsv")[name]["p_1"]), float(row["p_patient"]), 1e-4)
