"""A call loads only what it needs, and a library that cannot be loaded is explained."""

import json
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from fluximport.dependencies import JAX_REQUIREMENT, DependencyError, explaining_imports

ROOT = Path(__file__).parents[1]


def run(folder, *arguments):
    """Run Python in `folder`, whose packages come before the installed ones."""
    search_path = os.pathsep.join([str(folder), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def test_rules_and_plain_pytrees_load_no_flax_or_optax(tmp_path):
    save_file({"fc.weight": np.ones((2, 3), np.float32)}, tmp_path / "model.safetensors")
    program = """
import json, sys, jax, numpy as np, fluximport as fx
fx.import_torch_ckpt("model.safetensors", [fx.linear("fc")])
print(json.dumps(list(sys.modules)))
tree = {"fc": {"weight": np.zeros((2, 3), np.float32)}}
for like in (tree, lambda: tree, fx.blueprint(tree, np.zeros(3), call=lambda p, x: p["fc"]["weight"] @ x)):
    params = fx.import_torch_ckpt("model.safetensors", [fx.param("**")], like=like, sharding=jax.make_mesh((1,), "x"))
fx.save_params(params, "saved.safetensors")
assert fx.load_params("saved.safetensors")["fc"]["weight"].sum() == 6
print(json.dumps(list(sys.modules)))
"""
    done = run(tmp_path, "-c", program)
    assert done.returncode == 0, done.stderr
    by_rules, in_all = map(json.loads, done.stdout.splitlines())
    assert not {"flax", "optax", "orbax", "torch"} & set(in_all)
    assert not {"rich", "fluximport.targets", "fluximport.saving"} & set(by_rules)


@pytest.mark.parametrize(
    "command",
    [
        ["-c", "import fluximport as fx; fx.record_flax"],
        ["-m", "fluximport", "convert", "model.safetensors", "out.safetensors", "--like", "model.py:like"],
    ],
    ids=["library", "command line"],
)
def test_a_flax_that_does_not_fit_jax_is_named_with_the_remedy(tmp_path, command):
    save_file({"weight": np.ones(2, np.float32)}, tmp_path / "model.safetensors")
    (tmp_path / "model.py").write_text("from flax import nnx")
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax/__init__.py").write_text("from jax import a_name_that_is_gone")
    done = run(tmp_path, *command)
    message = done.stderr.splitlines()[-1]
    assert done.returncode == 1
    assert f"flax {metadata.version('flax')} cannot be imported with jax {metadata.version('jax')}" in message
    assert "a_name_that_is_gone" in message
    assert message.endswith(f'pip install --upgrade "{JAX_REQUIREMENT}" flax')


def test_an_absent_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(DependencyError, match=r"pip install .* optax$"), explaining_imports():
        import optax  # noqa: F401


def test_other_errors_pass_unchanged():
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'no_such_module'$"), explaining_imports():
        import no_such_module  # noqa: F401


def test_the_remedy_installs_the_jax_that_the_package_asks_for():
    assert JAX_REQUIREMENT in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
