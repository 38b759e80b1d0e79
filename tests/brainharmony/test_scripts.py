import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch_file

from tests.brainharmony.samples import SCRIPTS, assert_close


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)/\d+  loss (\S+)", output)}


@pytest.mark.parametrize("script", ["train_jepa.py", "finetune_classifier.py"])
def test_training_lowers_the_loss_on_4_devices_and_resumes_after_a_kill(tmp_path, script):
    command = [sys.executable, SCRIPTS / script, "--cpu-devices=4", "--save-every=10", "--out"]
    # The three runs share one compilation.
    environment = os.environ | {
        "XLA_FLAGS": "",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
    }

    def start(folder):
        return subprocess.Popen([*command, tmp_path / folder], stdout=subprocess.PIPE, text=True, env=environment)

    whole = start("whole").communicate()[0]
    assert "training on 4 cpu" in whole
    history = list(losses(whole).values())
    assert np.mean(history[-10:]) < 0.9 * np.mean(history[:10])

    with start("interrupted") as process:
        next(line for line in process.stdout if line.startswith("step 10/"))
        process.kill()
    resumed = losses(start("interrupted").communicate()[0])
    assert min(resumed) > 10
    assert resumed.items() <= losses(whole).items()
    np.testing.assert_equal(*(load_file(tmp_path / run / "model.safetensors") for run in ("whole", "interrupted")))


@pytest.mark.slow
def test_the_vit_port_gives_transformers_logits(tmp_path):
    port = runpy.run_path(SCRIPTS / "port_vit.py")
    try:
        weights = hf_hub_download(port["MODEL"], "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    torch.save(load_torch_file(weights), tmp_path / "vit.pt")
    images = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype(np.float32)
    wanted = port["transformers_logits"](images)
    for source in (f"hf://{port['MODEL']}", tmp_path / "vit.pt"):
        assert_close(port["flax_logits"](source, images), wanted, 1e-4)
