"""Every way to install gives the two packages, with the native kernel where there is a compiler."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-index"]
TRANSPOSE = """
import site, sys
known = len(sys.path)
site.addsitedir(".")
sys.path[:0] = sys.path[known:]  # before the environment's own copy of the package
import numpy as np, fluximport as fx
from fluximport.tensors.native.kernel import best_kernel
array = np.arange(90_000, dtype=np.float32).reshape(300, 300)
assert (fx.open_checkpoint({"w": array})["w"].transpose([1, 0]).read() == array.T).all()
print(fx.__file__, best_kernel() is not None)
"""
HAS_COMPILER = shutil.which("cc") is not None


def python(*arguments, cwd=None, **variables):
    environment = os.environ | variables
    result = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    python("-m", "build", "--no-isolation", "--sdist", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


def install(site, *source, **variables):
    """Returns the path that the package is imported from, and whether the kernel is in use."""
    python("-m", "pip", "install", *PIP_OPTIONS, "--target", site, *source, **variables)
    path, has_kernel = python("-c", TRANSPOSE, cwd=site, PYTHONPATH="").split()
    return Path(path), has_kernel == "True"


def test_without_a_compiler_numpy_does_the_work(sdist, tmp_path):
    assert install(tmp_path, sdist, CC="no-such-compiler") == (tmp_path / "fluximport/__init__.py", False)
    assert "py3-none-any" in next(tmp_path.glob("*.dist-info/WHEEL")).read_text()


@pytest.mark.slow
def test_an_editable_install_builds_the_kernel_in_place(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]
        archive.extractall(tmp_path, filter="data")
    (source,) = tmp_path.iterdir()
    assert install(tmp_path / "site", "--editable", source) == (source / "fluximport/__init__.py", HAS_COMPILER)


@pytest.mark.slow
def test_the_wheel(sdist, tmp_path):
    python("-m", "pip", "wheel", *PIP_OPTIONS, "-w", tmp_path, sdist)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.endswith("-any.whl") != HAS_COMPILER
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"fluximport", "brainharmony"}
    assert {"fluximport/py.typed", "brainharmony/py.typed"} <= names
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("fluximport/**/*.py")} <= names

    site = tmp_path / "site"
    assert install(site, wheel) == (site / "fluximport/__init__.py", HAS_COMPILER)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=environment, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    checkpoint = ROOT / "tests/brainharmony/reference/harmonix_f.pth"
    rules = ["--rules", "brainharmony:ENCODER_RULES", "--select", "encoder"]
    assert "Wrote" in run(site / "bin/fluximport", "convert", checkpoint, "encoder.safetensors", *rules)
    assert "--eigenmodes" in run(site / "bin/brainharmony", "embed", "--help")
