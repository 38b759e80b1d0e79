"""Time opening checkpoints of 10,000 and 100,000 tensors, and `fluximport inspect` on a 1 GB file.

    python scripts/benchmarks/benchmark_open.py

PyTorch and the safetensors library write the files, and are timed on them for comparison. Opening is
timed in processor seconds, and `inspect` by the wall clock, in a new process.
"""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import fluximport as fx

State = dict[str, torch.Tensor]


def list_with_safetensors(path: Path) -> object:
    with safetensors.safe_open(path, "pt") as file:
        return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118 - it is no dict


CONTAINERS: dict[str, tuple[Callable[[State, Path], object], Callable[[Path], object]]] = {
    "zip": (torch.save, partial(torch.load, mmap=True, weights_only=True)),
    "legacy": (partial(torch.save, _use_new_zipfile_serialization=False), partial(torch.load, weights_only=True)),
    "safetensors": (safetensors.torch.save_file, list_with_safetensors),
}


def best_seconds(action: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    times = []
    for _ in range(repeats):
        gc.collect()
        start = clock()
        action()
        times.append(clock() - start)
    return min(times)


def write(container: str, path: Path, count: int, shape: tuple[int, ...]) -> None:
    CONTAINERS[container][0]({f"layers.{n}.weight": torch.ones(shape) for n in range(count)}, path)


def open_and_close(path: Path) -> None:
    fx.open_checkpoint(path).close()


def main() -> None:
    print(f"{'seconds':12} {'open 10,000':>12} {'open 100,000':>13} {'ratio':>6} {'peer 10,000':>12} inspect 1 GB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint")
        for container, (_, peer) in CONTAINERS.items():
            write(container, path, 10_000, (2, 2))
            few = best_seconds(partial(open_and_close, path), 3, time.process_time)
            theirs = best_seconds(partial(peer, path), 2, time.process_time)
            write(container, path, 100_000, (2, 2))
            many = best_seconds(partial(open_and_close, path), 2, time.process_time)
            write(container, path, 256, (1024, 1024))
            command = [sys.executable, "-m", "fluximport", "inspect", str(path)]
            inspect = best_seconds(
                partial(subprocess.run, command, check=True, capture_output=True), 5, time.perf_counter
            )
            print(f"{container:12} {few:12.3f} {many:13.3f} {many / few:6.1f} {theirs:12.3f} {inspect:12.3f}")


if __name__ == "__main__":
    main()
