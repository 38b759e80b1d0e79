"""Time exports and saves of 1.2 GB of parameters, beside a plain write of as many bytes.

Every contender ends with its data synced to disk, and they take turns, so that a slow spell of the disk hits all alike.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from benchmark_import import BLOCK, layers

import fluximport as fx

RULES = [fx.linear("**")]


def write_plainly(params: Any, path: Path) -> None:
    with path.open("wb") as stream:
        for leaf in jax.tree.leaves(params):
            stream.write(np.asarray(leaf).data)
        stream.flush()
        os.fsync(stream.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=24, help="each has 50 MB")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each; the median is shown")
    arguments = parser.parse_args()

    shapes, random = layers(arguments.blocks, *BLOCK), np.random.default_rng(0)
    params = fx.import_torch_ckpt({name: random.random(shape, np.float32) for name, shape in shapes.items()}, RULES)
    template = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}

    def export(path: Path) -> None:
        fx.export_torch_ckpt(params, path, RULES, template=template)

    writers: dict[str, Callable[[Path], None]] = {
        "plain write": lambda folder: write_plainly(params, folder / "bytes"),
        "export to safetensors": lambda folder: export(folder / "model.safetensors"),
        "export to .pt": lambda folder: export(folder / "model.pt"),
        "save to safetensors": lambda folder: fx.save_params(params, folder / "params.safetensors"),
        "save to Orbax": lambda folder: fx.save_params(params, folder / "params"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in writers}
    for _ in range(arguments.repeats):
        for name, write in writers.items():
            with tempfile.TemporaryDirectory() as folder:
                os.sync()
                start = time.perf_counter()
                write(Path(folder))
                os.sync()
                seconds[name].append(time.perf_counter() - start)

    plain = statistics.median(seconds["plain write"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name}: {median:.2f} s ({min(times):.2f} to {max(times):.2f}), {median / plain:.1f}x a plain write")


if __name__ == "__main__":
    main()
