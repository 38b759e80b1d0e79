"""The built wheel holds the two packages and nothing else, and its commands run."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"fluximport", "brainharmony"}
    assert {"fluximport/py.typed", "brainharmony/py.typed"} <= names
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("fluximport/**/*.py")} <= names

    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True, capture_output=True
    )

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=environment, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    assert run(sys.executable, "-c", "import fluximport; print(fluximport.__file__)").startswith(str(site))
    checkpoint = ROOT / "tests/brainharmony/reference/harmonix_f.pth"
    rules = ["--rules", "brainharmony:ENCODER_RULES", "--select", "encoder"]
    assert "Wrote" in run(site / "bin/fluximport", "convert", checkpoint, "encoder.safetensors", *rules)
    assert "--eigenmodes" in run(site / "bin/brainharmony", "embed", "--help")
