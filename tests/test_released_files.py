"""Files that a release wrote still open whole. Those in `released/` are never written again."""

import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import linen
from flax.core import FrozenDict
from jax.sharding import Mesh

import brainharmony as bh
import fluximport as fx
from brainharmony.training import Run, finetune_classifier
from tests.parity.twins import torch_module
from tests.support import assert_same_trees, normal, randomized

RELEASED = Path(__file__).with_name("released")
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
PARAMS = {
    "blocks": {0: {"kernel": WEIGHT.astype(jnp.bfloat16)}},
    "frozen": FrozenDict({"scale": WEIGHT[0]}),
    "sequences": [np.array([True, False]), (None, 0.5, 7)],
}


@pytest.mark.parametrize("name", ["params-1.safetensors", "params-1.orbax"])
def test_parameters(name):
    params = fx.load_params(RELEASED / name)
    assert params.pop("key") == jax.random.key(3)
    assert_same_trees(params, PARAMS)


def test_a_latent():
    np.testing.assert_array_equal(fx.read_latent(RELEASED / "latent-0.bin"), WEIGHT, strict=True)


@pytest.mark.parametrize("name", ["export.pt", "export.safetensors", "export-shards"])
def test_an_export(name):
    assert_same_trees(fx.read_state_dict(RELEASED / name), {"fc.weight": WEIGHT, "fc.bias": WEIGHT[:, 1]})
    if name.endswith(".pt"):
        np.testing.assert_array_equal(torch.load(RELEASED / name, weights_only=True)["fc.weight"], WEIGHT)


CLASSIFIER = bh.Classifier(width=4, depth=1, heads=1, mlp_width=4, tokens=2, latents=1, classes=2)
SUBJECTS = {"tokens": np.cos(np.arange(16, dtype=np.float32)).reshape(2, 2, 4), "labels": np.array([0, 1])}


def classifier_weights():
    shapes = jax.eval_shape(CLASSIFIER.init, jax.random.key(0), SUBJECTS["tokens"])
    return jax.tree.map(lambda leaf: (np.arange(leaf.size, dtype=np.float32) % 5 / 4 - 0.5).reshape(leaf.shape), shapes)


def finetune(**options):
    losses = {}
    run = Run(steps=3, mesh=Mesh(jax.devices()[:1], "data"), report=losses.__setitem__, **options)
    finetune_classifier(CLASSIFIER, classifier_weights(), lambda step: SUBJECTS, run, learning_rate=0.05)
    return losses


@pytest.mark.parametrize("name", ["classifier.safetensors", "0.3/classifier.pth"])
def test_a_brain_harmony_checkpoint(name):
    model, variables = bh.load_classifier(RELEASED / name, heads=1)
    assert (model.depth, model.classes) == (1, 2)
    assert_same_trees(variables, classifier_weights())


@pytest.mark.slow
def test_a_training_run_that_paused_after_one_step(tmp_path):
    resumed = finetune(directory=shutil.copytree(RELEASED / "training-state", tmp_path / "run"))
    # The losses of the uninterrupted run in the release that wrote it.
    assert resumed == pytest.approx({2: 0.694710, 3: 0.693562}, abs=1e-5)


@pytest.mark.parametrize("folder", ["export-folder", "0.3/export-folder"])
def test_an_exported_folder(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(RELEASED / folder, dtype="auto")
    read = fx.read_state_dict(RELEASED / folder)
    assert model.dtype == torch.float32
    np.testing.assert_array_equal(read["transformer.wte.weight"], np.arange(8).reshape(4, 2))
    assert_same_trees(read, {name: model.state_dict()[name].numpy() for name in read})


def test_an_exported_adapter():
    base = {"fc.weight": WEIGHT}
    merged = fx.read_state_dict(base, adapter=RELEASED / "export-adapter")
    np.testing.assert_array_equal(merged["fc.weight"], WEIGHT + np.outer([1, -1], [1, 2, 3]))


def test_discovered_rules(tmp_path):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(linen.relu(linen.Conv(3, (2, 2), padding="VALID")(x)).reshape(len(x), -1))

    layers = torch.nn.Conv2d(2, 3, 2), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(12, 2)
    original, x = randomized(torch.nn.Sequential(*layers)), normal(2, 3, 3, 2)
    like, given = fx.blueprint(Model(), x), torch.tensor(x).permute(0, 3, 1, 2)
    rules = runpy.run_path(RELEASED / "discovered_rules.py")["RULES"]
    variables = fx.import_torch_ckpt(original.state_dict(), rules, like=like)
    np.testing.assert_allclose(Model().apply(variables, x), original(given).detach(), atol=1e-5)
    # The file has no checksum, so nothing shows that nobody edited it.
    found = fx.discover_rules(original.state_dict(), fx.record_torch(original, given), like=like)
    with pytest.raises(fx.CheckpointError, match="by hand"):
        found.save(shutil.copy(RELEASED / "discovered_rules.py", tmp_path))


def test_an_export_under_a_key():
    path = RELEASED / "0.3" / "export-under-a-key.pt"
    assert_same_trees(fx.read_state_dict(path), {"fc.weight": WEIGHT, "fc.bias": WEIGHT[:, 1]})
    np.testing.assert_array_equal(torch.load(path, weights_only=True)["model"]["fc.weight"], WEIGHT)


def gated_model():
    """PyTorch cuts a fused layer, and computes a function of a weight. A trace of version 2 records both."""

    def forward(m, x):
        gate, up = m.fused(m.norm(x)).chunk(2, -1)
        return torch.nn.functional.gelu(gate) * up * m.log_gain.exp()

    parts = {"norm": torch.nn.LayerNorm(4), "fused": torch.nn.Linear(4, 6, bias=False)}
    return torch_module(forward, log_gain=torch.nn.Parameter(torch.zeros(3)), **parts)


def gated_blueprint():
    def forward(w, x):
        normed = jax.nn.standardize(x, epsilon=1e-5) * w["scale"] + w["shift"]
        return jax.nn.gelu(normed @ w["gate"], approximate=False) * (normed @ w["up"]) * w["gain"]

    shapes = {"scale": (4,), "shift": (4,), "gate": (4, 3), "up": (4, 3), "gain": (3,)}
    leaves = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    return fx.blueprint(leaves, np.zeros((8, 4), np.float32), call=forward)


def test_a_trace_of_version_2_and_the_rules_that_were_found_with_it(tmp_path):
    folder, like = RELEASED / "0.3", gated_blueprint()
    weights, trace = folder / "gated.safetensors", fx.Trace.load(folder / "trace.safetensors")
    model = gated_model()
    model.load_state_dict(safetensors.torch.load_file(weights))
    np.testing.assert_allclose(trace["<model>"], model(torch.tensor(normal(8, 4))).detach(), atol=1e-5)
    assert fx.verify_rules(weights, runpy.run_path(folder / "discovered_rules.py")["RULES"], trace, like=like).ok
    found = fx.discover_rules(weights, trace, like=like)
    assert found.ok, found
    # The file's checksum shows that nobody edited it, so it may be replaced.
    found.save(shutil.copy(folder / "discovered_rules.py", tmp_path))
