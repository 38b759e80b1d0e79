"""Measure the time and the peak memory of `fluximport convert`, for a 1.2 GB and a 12 GB checkpoint. Linux only.

Both have tensors of the same sizes. The figures are for the whole process, start-up included. It needs 25 GB of disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from benchmark_import import BLOCK, layers

import fluximport as fx


def convert(source: Path, out: Path) -> tuple[float, float]:
    (rules := source.with_name("rules.py")).write_text('import fluximport as fx\nRULES = [fx.linear("**")]\n')
    command = [sys.executable, "-m", "fluximport", "convert", str(source), str(out), "--rules", str(rules)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    seconds = time.perf_counter() - start
    shutil.rmtree(out) if out.is_dir() else out.unlink()
    return seconds, usage.ru_maxrss / 1024


def write_source(path: Path, blocks: int) -> None:
    """Every tensor is a window on one pool of random values, so that making the file takes little memory."""
    pool = np.random.default_rng(0).standard_normal(5 << 20, np.float32)
    shapes = layers(blocks, *BLOCK)
    weights = {name: pool[at : at + np.prod(shape)].reshape(shape) for at, (name, shape) in enumerate(shapes.items())}
    fx.export_torch_ckpt({}, path, [fx.skip("**")], template=weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[24, 240], help="sizes, in blocks of 50 MB")
    with tempfile.TemporaryDirectory() as scratch:
        for blocks in parser.parse_args().blocks:
            write_source(source := Path(scratch) / "model.pt", blocks)
            for out in ("params.safetensors", "orbax"):
                seconds, peak = convert(source, Path(scratch) / out)
                print(
                    f"{source.stat().st_size / 1e9:.1f} GB to {out}: {seconds:.1f} s, peak {peak:.0f} MiB", flush=True
                )


if __name__ == "__main__":
    main()
