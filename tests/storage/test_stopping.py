"""One Ctrl-C ends a process whose server has stalled."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.storage.s3 import confine_aws
from tests.storage.test_remote_files import sharded

LOAD = """
import signal, sys
import fluximport as fx
signal.signal(signal.SIGINT, signal.default_int_handler)
with fx.open_checkpoint(sys.argv[1]) as checkpoint:
    print("opened", flush=True)
    input()
    fx.read_state_dict(checkpoint)
"""
# Far above the time that stopping takes, and far below that of the retries.
PATIENCE_SECONDS = 25


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
@pytest.mark.parametrize("phase", ["opening", "reading"])
@pytest.mark.parametrize("store", ["http", "s3", "hub"])
def test_one_interrupt_ends_a_stalled_load(server, tmp_path, monkeypatch, store, phase):
    confine_aws(monkeypatch, server.url)
    for name, value in {"ENDPOINT": server.url, "HOME": tmp_path, "HUB_CACHE": tmp_path, "HUB_OFFLINE": 0}.items():
        monkeypatch.setenv(f"HF_{name}", str(value))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # The Hub's files must be too large to be downloaded on opening.
    files = sharded({name: torch.zeros(1500, 1500) for name in "ab"})
    server.files |= {f"/org/repo/resolve/main/{name}": data for name, data in files.items()}
    root = {"http": f"{server.url}/org/repo/resolve/main", "s3": "s3://org/repo/resolve/main", "hub": "hf://org/repo"}
    if phase == "opening":
        # From here on the shards are opened, on other threads.
        index_requests = {"http": 1, "s3": 2, "hub": 3}[store]
        server.fault = lambda number: "stall" if number > index_requests else None
    command = [sys.executable, "-c", LOAD, f"{root[store]}/model.safetensors.index.json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            if phase == "reading":
                assert process.stdout.readline() == "opened\n"
                server.fault = lambda number: "stall"
                print(file=process.stdin, flush=True)
            assert server.stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_SECONDS) == -signal.SIGINT
            assert "KeyboardInterrupt" in process.stderr.read()
        finally:
            process.kill()
