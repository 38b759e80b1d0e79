import dataclasses

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh, NamedSharding

import brainharmony as bh
import fluximport as fx
from brainharmony.training import Run, finetune_classifier, random_masks, start_classifier, train_jepa
from tests.brainharmony.pytorch_models import Networks
from tests.brainharmony.samples import REFERENCE, RELEASED, assert_close, expected, jepa, saved, state_dict
from tests.test_released_files import CLASSIFIER as TINY
from tests.test_released_files import SUBJECTS as TINY_SUBJECTS
from tests.test_released_files import classifier_weights

pytestmark = pytest.mark.usefixtures("quick_compiles")

SUBJECTS = {name: expected("harmonizer.pth")[name] for name in ("tokens", "valid")} | {"labels": np.array([2, 0])}


def mesh(devices):
    return Mesh(jax.devices()[:devices], "data")


def classifier(classes=3, drop_path=0.0):
    return start_classifier(
        *bh.load_harmonizer(REFERENCE / "harmonizer.pth", heads=4), classes=classes, drop_path=drop_path
    )


@pytest.mark.slow
def test_the_target_encoder_trails_the_online_one():
    (model, variables), stored = jepa(), expected(RELEASED)
    batch = {"signal": stored["signal"], "context": stored["context"], "target": stored["target_a"]}
    losses = []
    run = Run(steps=1, mesh=mesh(2), report=lambda step, loss: losses.append(loss))
    after = train_jepa(model, variables, lambda step: batch, run, learning_rate=0.01, momentum=0.75)["params"]
    assert_close(losses, [stored["loss_full"].mean()])
    online, target = flatten_dict(after["encoder"]), flatten_dict(after["target_encoder"])
    for path, before in flatten_dict(variables["params"]["target_encoder"]).items():
        assert_close(target[path], 0.75 * np.asarray(before) + 0.25 * np.asarray(online[path]), 1e-6)
    moved = np.asarray(after["encoder"]["norm"]["bias"]) - np.asarray(variables["params"]["encoder"]["norm"]["bias"])
    assert_close(moved, -0.01 * np.sign(stored["grad.encoder.norm.bias"]), 1e-4)


def authors_optimizer(tensors, rate):
    """AdamW with a group for each tensor of a two-block classifier, as the authors' layer-wise decay makes them."""
    groups = []
    for name, tensor in tensors.items():
        layer = 0 if name == "cls_token" else int(name.split(".")[1]) + 1 if name.startswith("blocks.") else 3
        decay = 0 if tensor.ndim == 1 or name == "cls_token" else 0.05
        if name != "pos_embed":
            groups.append({"params": [tensor], "lr": rate * 0.65 ** (3 - layer), "weight_decay": decay})
    return torch.optim.AdamW(groups)


@pytest.mark.parametrize("regression", [False, True])
def test_fine_tuning_steps_are_pytorchs_with_the_authors_groups(tmp_path, regression):
    tensors, steps, rate = state_dict("classifier_pooled.pth"), 5, 0.003
    if regression:
        tensors |= {name: tensors[name][:1].clone() for name in ("head.weight", "head.bias")}
    model, variables = bh.load_classifier(saved(tensors, tmp_path), heads=4)
    model = model.clone(regression=regression)
    batch = SUBJECTS | ({"labels": np.array([0.5, -1.25])} if regression else {})
    run = Run(steps=steps, mesh=mesh(2))
    ours = finetune_classifier(model, variables, lambda step: batch, run, learning_rate=rate, label_smoothing=0.1)
    bh.save_checkpoint(model, ours, tmp_path / "ours.safetensors")

    networks = Networks(tensors)
    optimizer = authors_optimizer({name: each.requires_grad_() for name, each in networks.tensors.items()}, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    tokens, valid, labels = (torch.tensor(batch[name]) for name in ("tokens", "valid", "labels"))
    for _ in range(steps):
        optimizer.zero_grad()
        logits = networks.classifier(tokens, valid.bool())
        if regression:
            torch.nn.functional.mse_loss(logits[:, 0], labels).backward()
        else:
            torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    for name, array in fx.read_state_dict(tmp_path / "ours.safetensors").items():
        theirs = networks.tensors[name]
        # Adam turns rounding noise in a zero gradient, such as the key bias's, into a full step.
        clear = (theirs.grad.abs() > 1e-6).numpy() | (name == "pos_embed")
        assert clear.mean() > 0.5
        assert_close(array[clear], theirs.detach().numpy()[clear])


def test_a_new_head_has_the_authors_deviation():
    head = classifier(classes=50)[1]["params"]["head"]
    assert np.std(head["kernel"]) == pytest.approx(2e-5, rel=0.05)
    assert not np.any(head["bias"])


def test_the_weights_that_validate_best_are_returned_after_a_pause_too(tmp_path):
    scores, seen = iter([0.2, 0.9, 0.5]), []

    def validate(variables):
        seen.append(jax.tree.map(np.array, variables))
        return next(scores)

    run = Run(steps=5, directory=tmp_path, mesh=mesh(1))
    tiny_run(dataclasses.replace(run, stop_after=4), validate=validate, validate_every=2)
    best = tiny_run(run, validate=validate, validate_every=2)
    assert [jax.tree.all(jax.tree.map(np.array_equal, best, each)) for each in seen] == [False, True, False]


def test_a_directory_of_another_run_is_refused(tmp_path):
    model, variables = classifier(classes=1)
    subjects = SUBJECTS | {"labels": np.array([1, 0])}
    finetune_classifier(model, variables, lambda step: subjects, Run(steps=1, directory=tmp_path, mesh=mesh(1)))
    with pytest.raises(bh.InputError, match="steps was 1 and is now 2"):
        finetune_classifier(model, variables, lambda step: subjects, Run(steps=2, directory=tmp_path, mesh=mesh(1)))
    with pytest.raises(bh.InputError, match="heads was 4 and is now 2"):
        finetune_classifier(model.clone(heads=2), variables, lambda step: subjects, Run(steps=1, directory=tmp_path))


@pytest.mark.parametrize(
    ("batch", "devices", "message"),
    [
        (SUBJECTS, 4, "divides by 4 devices"),
        (SUBJECTS | {"labels": np.array([3, 0])}, 1, "from 0 to 2"),
        (SUBJECTS | {"tokens": SUBJECTS["tokens"] * np.nan}, 1, "loss is nan at step 1"),
    ],
)
def test_a_bad_batch_stops_the_run(batch, devices, message):
    with pytest.raises(bh.InputError, match=message):
        finetune_classifier(*classifier(), lambda step: batch, Run(steps=1, mesh=mesh(devices)))


def test_context_and_target_share_no_token():
    masks = random_masks(np.random.default_rng(0), 3, 60)
    assert [len(set(row)) for row in np.hstack([masks["context"], masks["target"]])] == [42] * 3


def tiny_run(run, batches=lambda step: TINY_SUBJECTS, variables=None, **options):
    return finetune_classifier(TINY, variables or classifier_weights(), batches, run, **options)


def test_a_second_fold_in_the_same_folder_is_refused_and_a_true_resume_is_not(tmp_path):
    run = Run(steps=4, directory=tmp_path, mesh=mesh(1), save_every=1)
    paused = tiny_run(dataclasses.replace(run, stop_after=3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]
    with pytest.raises(bh.InputError, match="step 3 had other data"):
        tiny_run(run, lambda step: TINY_SUBJECTS | {"tokens": TINY_SUBJECTS["tokens"] + (step == 2)})
    tiny_run(run, lambda step: TINY_SUBJECTS | {"tokens": TINY_SUBJECTS["tokens"] * (1 + 1e-6)}, paused)
    with pytest.raises(bh.InputError, match="began with other weights"):
        tiny_run(run, variables=jax.tree.map(np.negative, classifier_weights()))
    random = np.random.default_rng(0)

    def drawn_afresh(step):
        return TINY_SUBJECTS | {"tokens": random.normal(size=(2, 2, 4))}

    with pytest.raises(bh.InputError, match=r"other data each time.*check_data=False"):
        tiny_run(run, drawn_afresh)
    tiny_run(dataclasses.replace(run, check_data=False), drawn_afresh)


def test_a_runs_folder_is_resolved_and_a_url_that_orbax_lacks_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(fx.CheckpointError, match="only in a local folder, or at a gs://"):
        tiny_run(Run(steps=1, directory="memory://run", mesh=mesh(1)))
    folders = []

    def manager(folder, options):
        assert options.max_to_keep is None
        folders.append(folder)
        raise InterruptedError

    # Orbax is replaced, so that no bucket is opened.
    monkeypatch.setattr(ocp, "CheckpointManager", manager)
    for directory in ("~/run", f"file://{tmp_path}/home/new/../run/"):
        with pytest.raises(InterruptedError):
            tiny_run(Run(steps=1, directory=directory, mesh=mesh(1)))
    assert folders == [str(tmp_path / "home" / "run")] * 2
    assert not list(tmp_path.iterdir())


def test_labels_are_smoothed_as_pytorch_smooths_them():
    losses = {}
    tiny_run(Run(steps=1, mesh=mesh(1), report=losses.__setitem__), label_smoothing=0.3)
    logits = torch.tensor(np.array(jax.jit(TINY.apply)(classifier_weights(), TINY_SUBJECTS["tokens"])))
    assert_close(losses[1], torch.nn.functional.cross_entropy(logits, torch.arange(2), label_smoothing=0.3), 1e-6)


def test_no_batch_is_compared_across_hosts(monkeypatch):
    """`device_put` gathers a host array from every process, to compare them, when its sharding spans hosts."""
    put, device_put = [], jax.device_put

    def watched(arrays, sharding=None, **options):
        if isinstance(sharding, NamedSharding) and any(sharding.spec):
            put.append(arrays)
        return device_put(arrays, sharding, **options)

    monkeypatch.setattr(jax, "device_put", watched)
    losses = {}
    tiny_run(Run(steps=1, mesh=mesh(2), report=losses.__setitem__))
    assert (put, list(losses)) == ([], [1])
