"""Two real `jax.distributed` processes on loopback, with two devices each."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


def run_two_processes(module, *arguments):
    """Run `python -m module RANK PORT ARGUMENTS` twice, and require both to succeed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, "-m", module, *map(str, (rank, port, *arguments))] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def join(rank, port):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}")
