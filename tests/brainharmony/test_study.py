"""The three commands, on a made-up cohort."""

import csv
import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import brainharmony as bh
from brainharmony.cli import main
from brainharmony.data.participants import read_labels
from brainharmony.study.metrics import score, score_quantities
from brainharmony.study.predict import prediction_table
from brainharmony.study.splits import dealt_split, held_out_subjects
from brainharmony.study.targets import study_target
from fluximport.storage.output import resolve_output
from tests.brainharmony.cohorts import EMBED, T1_CHECKPOINT, write_cohort
from tests.brainharmony.samples import REFERENCE, RELEASED, TABLES, assert_close
from tests.storage.contents import contents_of

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests" / "released" / "study"
pytestmark = pytest.mark.usefixtures("quick_compiles")


def read_tsv(path):
    with Path(path).open() as file:
        return {row["participant_id"]: row for row in csv.DictReader(file, delimiter="\t")}


@pytest.mark.slow
def test_the_manuals_study_recovers_a_planted_effect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_cohort(Path("cohort"), 24)
    files = {
        "harmonix-f/model.pth": REFERENCE / RELEASED,
        "harmonix-s/model.pth": T1_CHECKPOINT,
        "harmonizer/model.pth": REFERENCE / "harmonizer.pth",
        "gradient_mapping_400.csv": TABLES["gradients"],
        "schaefer400_roi_eigenmodes.csv": TABLES["eigenmodes"],
    }
    small = {
        "embed": "--heads 4 --windows 5",
        "finetune": "--heads 4 --folds 3 --steps 60 --batch-size 6 --learning-rate 0.003",
        "predict": "",
    }
    manual = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "brainharmony.md").read_text(), re.DOTALL)[1]
    commands = re.findall(r"^brainharmony (\w+) (.*)", manual.replace("\\\n", ""), re.MULTILINE)
    assert [name for name, _ in commands] == list(small)
    for name, words in commands:
        assert main([name, *(str(files.get(word, word)) for word in shlex.split(f"{words} {small[name]}"))]) == 0
    printed = capsys.readouterr()
    assert printed.out.count("8 held-out subjects: accuracy 1.000, F1 1.000, AUC 1.000") == 2
    assert "warning" not in printed.err
    assert "which did best on the validation subjects" in printed.out

    record, predictions = json.loads(Path("run/study.json").read_text()), read_tsv("predictions.tsv")
    assert (
        sorted(record["trained"] + record["validation"] + record["held_out"])
        == list(predictions)
        == list(read_tsv("features.tsv"))
    )
    assert [name for name, row in predictions.items() if row["held_out"] == "yes"] == record["held_out"]
    assert read_tsv("run/predictions.tsv") == {name: predictions[name] for name in record["held_out"]}
    assert all(
        predictions[name]["predicted"] == ["patient", "control"][int(name[4:]) % 2] for name in record["held_out"]
    )

    # Another export of the same scans, whose regions at last run the other way.
    for order, expected in ((1, 0), (-1, 1)):
        for path in Path("cohort").rglob("*timeseries.tsv"):
            path.write_text(
                "".join("\t".join(line.split("\t")[::order]) + "\r\n" for line in path.read_text().splitlines())
            )
        for path in Path("cohort").rglob("*.ptseries.nii") if order < 0 else ():
            path.unlink()
        words = f"{commands[0][1]} {small['embed']} --out again{order} --scale embeddings/scaling.npz"
        assert main(["embed", *(str(files.get(word, word)) for word in shlex.split(words))]) == 0
        assert main(["predict", "run/classifier.safetensors", f"again{order}", "--out", "again.tsv"]) == expected
    assert [name for name, row in read_tsv("again.tsv").items() if row["held_out"] == "yes"] == record["held_out"]
    assert "again-1: its regions are in another order" in capsys.readouterr().err

    # The same through the public functions: fMRI tokens, then T1 tokens.
    model, variables = bh.load_classifier("run/classifier.safetensors")
    assert (model.heads, model.class_names) == (4, ("control", "patient"))
    parts = [
        bh.read_embedding(f"embeddings/sub-01_{name}.safetensors") for name in ("task-rest_run-1_timeseries", "T1w")
    ]
    logits = jax.jit(model.apply)(
        variables, np.concatenate([part.tokens for part in parts])[None], parts[0].valid[None]
    )
    assert_close(float(predictions["sub-01"]["p_patient"]), jax.nn.softmax(logits[0])[1])


@pytest.fixture
def study(tmp_path):
    """A released study of four subjects: `paused` stopped after one of three steps, and `finished` did not."""
    with chdir(shutil.copytree(SAMPLE, tmp_path / "study")):
        yield


def finetune(*extra, harmonizer="harmonizer.safetensors"):
    words = f"finetune {harmonizer} embeddings --participants participants.tsv --label group --out paused"
    return main([*words.split(), *"--folds 2 --steps 3 --batch-size 1 --learning-rate 0.05".split(), *extra])  # noqa: SIM905


def predict(embeddings="embeddings", out="out.tsv"):
    return main(["predict", "finished/classifier.safetensors", embeddings, "--out", out])


def assert_predicts_as_released(path):
    ours = read_tsv(path)
    for name, row in read_tsv("finished/predictions.tsv").items():
        assert_close(float(ours[name]["p_patient"]), float(row["p_patient"]), 1e-4)


@pytest.mark.slow
def test_a_released_regression_study_resumes_and_predicts(tmp_path, monkeypatch):
    """It has a cohort's scaling, and embeddings of sub-10 that are listed as excluded."""
    monkeypatch.chdir(shutil.copytree(SAMPLE.parent / "0.3" / "study", tmp_path / "study"))
    assert finetune("--label=age", harmonizer=SAMPLE / "harmonizer.safetensors") == 0
    assert predict() == 0
    for path in ("paused/predictions.tsv", "out.tsv"):
        for name, row in read_tsv("finished/predictions.tsv").items():
            assert_close(float(read_tsv(path)[name]["predicted"]), float(row["predicted"]), 1e-4)
    assert "sub-10" not in read_tsv("out.tsv")
    with np.load("embeddings/scaling.npz") as scaling:
        centre, spread = scaling.values()
    scan = (centre + spread)[:, None] + np.arange(2)
    assert_close(bh.scale_scan(scan, "embeddings/scaling.npz")[:, 0], np.ones(12), 1e-3)


def test_a_released_study_resumes_among_other_files_and_its_classifier_predicts(study, capsys, monkeypatch):
    for name in ("notes.txt", ".hidden", "study.json.old", "state/notes.txt", "state/best/_METADATA", "state/1.bak/a"):
        Path("paused", name).parent.mkdir(exist_ok=True)
        Path("paused", name).write_text(name)
    Path("hard link").hardlink_to("paused/study.json")
    Path("link").symlink_to("paused")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    before = contents_of(Path())
    assert finetune("--out=~/link/", "--save-every=1") == 0
    after = contents_of(Path())
    changed = {re.sub("(state/[0-9])/.*", r"\1", name) for name, _ in before.items() ^ after.items()}
    own = ("classifier.safetensors", "predictions.tsv", "study.json", "state/1", "state/2", "state/3")
    assert changed == {f"paused/{name}" for name in own}
    assert re.findall(r"step (\d)/3", capsys.readouterr().out) == ["2", "3"]
    assert_predicts_as_released("paused/predictions.tsv")
    assert predict() == 0
    assert_predicts_as_released("out.tsv")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--fold=2"], "holds another run: fold was 1 of 2 and is now 2 of 2"),
        (["--steps=4"], "steps was 3 and is now 4"),
        (["--fold=3"], "no fold 3 of 2"),
        (["--label=age"], "two classes with two subjects each"),
        (["--split=group"], "has 'control', but must have train, validation, test"),
        (["--label=sex"], "no column 'sex'; its columns are participant_id, age, group"),
        (["--heads=2"], "it has 1 heads, not 2"),
        (["--out=memory://run"], "Orbax keeps a run only"),
    ],
)
def test_another_fold_or_a_bad_option_is_refused(study, capsys, extra, message):
    before = Path("paused/study.json").read_bytes()
    assert finetune(*extra) == 1
    assert message in capsys.readouterr().err
    assert Path("paused/study.json").read_bytes() == before


def test_unlike_embeddings_are_refused_by_training_and_prediction(study, capsys):
    write_cohort(Path("cohort"), 2)
    bh.embed(REFERENCE / RELEASED, "cohort", out="other", scale="zscore", t1_checkpoint=T1_CHECKPOINT, **EMBED)
    assert predict("other") == 1
    assert "scale was robust and is now zscore" in capsys.readouterr().err
    shutil.copytree("other", "embeddings", dirs_exist_ok=True)
    assert finetune("--out=new") == 1
    assert "mixes unlike embeddings" in capsys.readouterr().err


@pytest.mark.parametrize("columns", ["age\tgroup", "label", "p_factor", "label\theld_out"])
def test_predictions_do_not_replace_the_participants(study, capsys, columns):
    Path("participants.tsv").write_text(text := f"participant_id\t{columns}\n")
    assert predict(out="participants.tsv") == 1
    assert "is not a table of predictions" in capsys.readouterr().err
    assert Path("participants.tsv").read_text() == text


def assert_finetune_changes_nothing(capsys, message, *extra, **options):
    before = contents_of(Path())
    assert finetune(*extra, **options) == 1
    assert message in capsys.readouterr().err
    assert contents_of(Path()) == before


@pytest.mark.parametrize("name", ["study.json", "predictions.tsv", "classifier.safetensors", "state", "state/1/a.txt"])
def test_a_study_replaces_no_other_file_of_its_names(study, capsys, name):
    Path("new", name).parent.mkdir(parents=True)
    Path("new", name).write_text("participant_id\tlabel\nsub-01\tpatient\n")
    assert_finetune_changes_nothing(capsys, f"new/{name.split('/')[0]}: ", "--out=new")


def test_a_record_that_cannot_be_replaced_is_refused_before_training(study, capsys):
    record = Path("paused/study.json")
    record.write_text(json.dumps(json.loads(record.read_text()), sort_keys=True))
    assert_finetune_changes_nothing(capsys, "is not the record of a study")


def test_another_fold_leaves_the_results_of_a_study_whose_weights_are_gone(study, capsys):
    Path("finished/classifier.safetensors").unlink()
    assert_finetune_changes_nothing(capsys, "holds another run", "--out=finished", "--fold=2", "--stop-after=1")


def test_a_harmonizer_of_another_size_starts_no_study(study, capsys):
    model, variables = bh.load_harmonizer("harmonizer.safetensors")
    shorter = {**variables["params"], "pos_embed": variables["params"]["pos_embed"][:, :-1]}
    bh.save_checkpoint(model.clone(tokens=model.tokens - 1), {"params": shorter}, "shorter.safetensors")
    assert_finetune_changes_nothing(capsys, "the model takes", "--out=new", harmonizer="shorter.safetensors")


@pytest.mark.parametrize("name", ["out.tsv", "out.csv"])
def test_a_table_replaces_itself_and_holds_no_formula(tmp_path, name):
    for _ in range(2):
        prediction_table(resolve_output(tmp_path / name)).write(['p_a, "b"'], [["sub-01", "=A1", "b", "no", -0.5]])
    assert re.split("[,\t]", (tmp_path / name).read_text().splitlines()[1]) == ["sub-01", "'=A1", "b", "no", "-0.5"]


def test_the_folds_share_out_every_subject_and_every_class():
    labels = {f"{number:02}": "abbb"[number % 4] for number in range(20)}
    folds = [held_out_subjects(labels, 5, fold, seed=0) for fold in range(1, 6)]
    assert sorted(subject for fold in folds for subject in fold) == list(labels)
    assert all(sorted(map(labels.get, fold)) == list("abbb") for fold in folds)
    assert held_out_subjects(labels, 5, 1, seed=1) != folds[0]


@pytest.mark.parametrize("classes", [2, 4])
def test_the_scores_are_scikit_learns(classes):
    random = np.random.default_rng(classes)
    truth, chances = random.integers(classes, size=50), random.multinomial(8, [1 / classes] * classes, 50) / 8
    assert score(truth, chances) == pytest.approx(
        {
            "subjects": 50,
            "accuracy": metrics.accuracy_score(truth, chances.argmax(1)),
            "f1": metrics.f1_score(truth, chances.argmax(1), average="binary" if classes == 2 else "weighted"),
            "auc": metrics.roc_auc_score(truth, chances[:, 1] if classes == 2 else chances, multi_class="ovr"),
        }
    )
    assert score(truth * 0, chances)["auc"] is None


def test_the_scores_of_a_quantity_are_scipys():
    truth, guess = np.random.default_rng(0).normal(size=(2, 20))
    wanted = {"mae": metrics.mean_absolute_error(truth, guess), "correlation": stats.pearsonr(truth, guess)[0]}
    assert score_quantities(truth, guess) == pytest.approx({"subjects": 20, **wanted})
    assert score_quantities(truth, 0 * guess)["correlation"] is None


@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_in_one_set_and_every_subject_is_held_out_once(seed):
    random = np.random.default_rng(seed)
    labels = {f"{number:02}": "ab"[number % 2] for number in range(60)}
    families = {subject: str(random.integers(25)) for subject in labels}
    splits = [dealt_split(labels, families, 5, fold, seed) for fold in range(1, 6)]
    assert sorted(subject for split in splits for subject in split.held_out) == list(labels)
    for split in splits:
        assert sorted(subject for members in split for subject in members) == list(labels)
        assert sum(len({families[subject] for subject in members}) for members in split) == len(set(families.values()))
        assert 10 <= len(split.held_out) <= 14
        assert {labels[subject] for subject in split.validation} == {"a", "b"}


@pytest.mark.parametrize(
    ("values", "task", "wanted"),
    [
        ("21 34 47", None, [21, 34, 47]),
        ("21,5 -0,25 3", None, [21.5, -0.25, 3]),
        ("4 5 7", None, [4, 5, 7]),
        ("0 1 2", "regression", [0, 1, 2]),
        ("0 1 2", None, ("0", "1", "2")),
        ("10 20", None, ("10", "20")),
        ("10 20 30", "classification", ("10", "20", "30")),
    ],
)
def test_numbers_are_a_quantity_unless_they_look_like_codes(values, task, wanted):
    labels = {str(at): value for at, value in enumerate(2 * values.split())}
    target = study_target(labels, task, "participants.tsv", "age")
    assert (target.classes or list(target.truth.values())[:3]) == wanted


@pytest.mark.parametrize("values", ["95 110 121 -9999", "21 34 47 999.0", "21 34 47 -9", "0 1 99", "0 1 -9", "1 2 9"])
def test_a_code_for_no_value_is_no_label(values):
    with pytest.raises(bh.InputError, match="rite n/a"):
        study_target(dict(enumerate(2 * values.split())), None, "participants.tsv", "score")


@pytest.mark.parametrize("values", ["60 75 99", "85 99 120", "-9 -4 12"])
def test_nines_among_values_like_them_are_labels(values):
    target = study_target(dict(enumerate(values.split())), None, "participants.tsv", "score")
    assert list(target.truth.values()) == list(map(float, values.split()))


def test_an_age_that_is_no_number_and_digits_that_could_be_either_are_refused():
    with pytest.raises(bh.InputError, match="--task classification for codes"):
        study_target({str(at): str(at % 5) for at in range(10)}, None, "participants.tsv", "rating")
    with pytest.raises(bh.InputError, match=r"label of 03 is '89\+'"):
        study_target({"01": "21", "02": "34", "03": "89+"}, None, "participants.tsv", "age")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--group=group"], "lack some class"),
        (["--group=family"], "sub-04 have no family"),
        (["--split=set", "--group=group"], "puts the group 'control' into two sets"),
        (["--split=set", "--fold=2"], "leave out --fold"),
    ],
)
def test_a_split_that_cannot_hold_is_refused(study, capsys, extra, message):
    rows = ["participant_id,group,family,set", "01,control,a,train", "02,patient,a,train", "03,control,b,test"]
    Path("participants.tsv").write_text("\n".join([*rows, "04,patient,n/a,test"]))
    assert_finetune_changes_nothing(capsys, message, "--out=new", *extra)


def test_a_study_that_an_earlier_release_finished_is_not_trained_again(study, capsys):
    assert_finetune_changes_nothing(capsys, "an earlier release finished it", "--out=finished")


PARTICIPANTS = "participant_id\tgroup\nsub-01\tcontrôle\nsub-02\tn/a\n03\tpatient\n"


@pytest.mark.parametrize(
    "content",
    [
        PARTICIPANTS.encode("utf-8-sig"),
        PARTICIPANTS.replace("\n", "\r\n").encode("utf-16"),
        ("Cohort A\n\n" + PARTICIPANTS.replace("\t", "; ").replace("group", "Group") + ";\n").encode(),
    ],
)
def test_participants_as_spreadsheets_save_them(write, content):
    assert read_labels(write(content), "group") == {"01": "contrôle", "03": "patient"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PARTICIPANTS.encode("cp1252"), "line 2 .* UTF-8"),
        (PARTICIPANTS.encode() + b"sub-03\tother\n", "line 5 gives sub-03 the label 'other'"),
        (PARTICIPANTS.encode() + b"sub-04\tPatient\n", "would be two classes"),
        (PARTICIPANTS.encode() + b"sub-04\n", "line 5 has 1 cells"),
        (b"id\tgroup\n", "no tab-separated header with participant_id"),
    ],
)
def test_unclear_participants_are_refused(write, content, message):
    with pytest.raises(bh.InputError, match=message):
        read_labels(write(content), "group")
