"""For any writer, any spelling of the path and any prior contents, all other files are unchanged afterwards."""

import functools
import os
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import matplotlib.figure  # noqa: F401 - it keeps a cache in the home folder, which the test then moves
import numpy as np
import pytest
import torch
from flax import linen, nnx

import brainharmony as bh
import fluximport as fx
from brainharmony.cli import main as brainharmony_main
from fluximport.cli.main import main
from tests.brainharmony.samples import REFERENCE, RELEASED, TABLES
from tests.storage.contents import contents_of
from tests.support import normal

PARAMS, RULES = {"fc": {"kernel": normal(2, 3), "bias": normal(3)}}, [fx.linear("fc")]
STATE = {"fc.weight": normal(3, 2), "fc.bias": normal(3)}
INPUTS = Path("../inputs")
STUDY = Path(__file__).parents[1] / "released" / "study"
REFUSALS = (fx.CheckpointError, bh.InputError)


class Writer(NamedTuple):
    name: str
    kind: str
    """An earlier output of an equal kind may be replaced."""
    write: Callable
    cases: int = 12


def command(*arguments, run=main):
    if run([str(argument) for argument in arguments]):
        raise fx.CheckpointError("the command refused")


def convert(path):
    command("convert", INPUTS / "m.pt", path, "--rules", INPUTS / "rules.py")


def export(path, **options):
    fx.export_torch_ckpt(PARAMS, path, RULES, template=STATE, **options)


def export_command(path):
    command("export", INPUTS / "p.safetensors", path, "--template", INPUTS / "m.pt", "--rules", INPUTS / "rules.py")


def adapter(path):
    model = nnx.Dict(fc=nnx.LoRALinear(3, 2, lora_rank=1, use_bias=False, rngs=nnx.Rngs(0)))
    fx.export_adapter(model, path, template={"fc.weight": model.fc.kernel[...].T})


def plot(path):
    fx.compare_traces({"a": normal(2)}, {"a": normal(2)}).plot(path)


def diff_plot(path):
    command("diff", INPUTS / "m.pt", INPUTS / "m.pt", "--plot", path)


@functools.cache
def classifier():
    return bh.load_classifier(REFERENCE / "classifier_pooled.pth", heads=4)


def embed(path):
    bh.embed(REFERENCE / RELEASED, INPUTS / "scan.csv", tr=0.735, out=path, heads=4, **TABLES)


def predict(path):
    arguments = (STUDY / "finished/classifier.safetensors", STUDY / "embeddings")
    command("predict", *arguments, "--out", path, run=brainharmony_main)


@functools.cache
def discovery():
    layer, x = torch.nn.Linear(3, 2).eval(), torch.from_numpy(normal(4, 3))
    return fx.discover_rules(
        layer.state_dict(), fx.record_torch(layer, x), like=fx.blueprint(linen.Dense(2), x.numpy())
    )


# `brainharmony finetune` is too slow to repeat here, so tests/brainharmony/test_study.py checks it.
WRITERS = {
    "save_params to a file": Writer("out.safetensors", "params", lambda path: fx.save_params(PARAMS, path)),
    "save_params to a folder": Writer("out", "orbax", lambda path: fx.save_params(PARAMS, path)),
    "Plan.save": Writer("out.safetensors", "params", lambda path: fx.plan_import(STATE, RULES).save(path)),
    "write_latent": Writer("out.latent", "latent", lambda path: fx.write_latent(path, normal(3))),
    "Trace.save": Writer("out.safetensors", "trace", lambda path: fx.Trace({"a": normal(2)}).save(path)),
    "Discovery.save": Writer("out.py", "rules", lambda path: discovery().save(path)),
    "Report.plot": Writer("out.png", "plot", plot, 4),
    "export to a zip": Writer("out.pt", "state dict", export),
    "export to safetensors": Writer("out.safetensors", "state dict", export),
    "export to shards": Writer("out", "model folder", functools.partial(export, max_shard_bytes=16)),
    "export_adapter": Writer("out", "adapter", adapter),
    "fluximport convert": Writer("out.safetensors", "params", convert),
    "fluximport export": Writer("out", "model folder", export_command),
    "fluximport diff": Writer("out.png", "plot", diff_plot, 4),
    "bh.save_checkpoint": Writer("out.pth", "state dict", lambda path: bh.save_checkpoint(*classifier(), path), 6),
    "bh.embed": Writer("out", "embeddings", embed, 6),
    "brainharmony predict": Writer("out.tsv", "predictions", predict, 6),
}
SPELLINGS = [
    "{name}",
    "{home}/{name}",
    "~/{name}",
    "{name}/",
    "./new/../{name}",
    "file://{home}/{name}",
    "link-{name}",
    "folder-link/{name}",
    "deep-link/../../{name}",
]
PRIORS = ["nothing", "the same output", "another output", "text", "a training checkpoint", "a folder of other files"]
BYSTANDERS = ["config.json", "notes.txt", ".hidden", "best/_METADATA", "d/mine.bin", "model.safetensors.bak"]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """A folder with the writers' inputs, and one output of each of several kinds."""
    (inputs := tmp_path_factory.mktemp("writers") / "inputs").mkdir()
    torch.save({name: torch.from_numpy(array) for name, array in STATE.items()}, inputs / "m.pt")
    fx.save_params(PARAMS, inputs / "p.safetensors")
    (inputs / "rules.py").write_text("import fluximport as fx\nRULES = [fx.linear('fc')]")
    np.savetxt(inputs / "scan.csv", normal(12, 96), delimiter=",")
    made = {}
    for writer in WRITERS.values():
        if writer.kind in ("params", "orbax", "latent", "trace", "state dict") and writer.kind not in made:
            writer.write(made.setdefault(writer.kind, inputs / writer.kind / writer.name))
    return inputs.parent, made


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"the user's {path.name}")


def prepare(place, prior, writer, others, chance):
    """Fill the place, and return the files there that the writer may replace."""
    if prior == "the same output":
        writer.write(place)
    elif prior == "another output":
        other = others[chance.choice([kind for kind in others if kind != writer.kind])]
        (shutil.copytree if other.is_dir() else shutil.copy)(other, place)
    elif prior == "text":
        put(place)
    elif prior == "a training checkpoint":
        torch.save({"model": {"w": torch.ones(1)}, "epoch": 3}, place)
    elif prior == "a folder of other files":
        put(place / "scan.txt")
    replaceable = set(contents_of(place.parent)) if prior == "the same output" else set()
    for name in chance.sample(BYSTANDERS, 3) if place.is_dir() else ():
        put(place / name)
    if place.is_file():
        place.with_name("hard link").hardlink_to(place)
    return replaceable


@pytest.mark.parametrize("label", WRITERS)
def test_a_write_touches_nothing_but_its_own_earlier_output(outputs, monkeypatch, label):
    (root, others), writer, chance = outputs, WRITERS[label], random.Random(label)
    spellings = chance.sample(SPELLINGS, len(SPELLINGS))
    for case in range(writer.cases):
        (home := root / f"{label} {case}").mkdir()
        monkeypatch.chdir(home)
        monkeypatch.setenv("HOME", str(home))
        place, prior = home / writer.name, PRIORS[case % len(PRIORS)]
        replaceable = prepare(place, prior, writer, others, chance)
        for name in (*BYSTANDERS, f"{writer.name}.old", f".{writer.name}.partial", "a/b/c"):
            put(home / name)
        for link, target in ((f"link-{writer.name}", writer.name), ("folder-link", "."), ("deep-link", "a/b")):
            (home / link).symlink_to(target)
        path = spellings[case % len(spellings)].format(home=home, name=writer.name)
        before, names, story = contents_of(home), set(os.listdir()), f"{path} over {prior}"  # noqa: PTH208

        try:
            writer.write(path)
        except REFUSALS:
            # A command wants --force even for its own kind.
            assert prior != "nothing" and (prior != "the same output" or label.startswith("fluximport ")), story
            assert contents_of(home) == before, story
        else:
            after = contents_of(home)
            assert place.exists(), story
            assert [name for name in before if after.get(name) != before[name] and name not in replaceable] == [], story
            added = after.keys() - before.keys()
            assert all(name.split("/")[0] == writer.name and "/." not in name for name in added), story
        assert set(os.listdir()) - {writer.name} == names - {writer.name}, story  # noqa: PTH208
