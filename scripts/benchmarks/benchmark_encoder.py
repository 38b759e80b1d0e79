"""Measure the base fMRI encoder on the CPU: 400 regions by 18 windows, float32, random weights.

  speed     beside the same network on PyTorch's scaled_dot_product_attention
  padding   a scan that fills 9 of the 18 windows, beside a full one
  training  the peak memory of one AdamW step at batch 1

Each contender has a fresh process of its own, and they take turns, so that a busy spell slows both.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

REGIONS, WINDOWS, PATCH, WIDTH, HEADS, TR = 400, 18, 48, 768, 12, 0.735
SIGNAL = np.random.default_rng(0).standard_normal((1, REGIONS, WINDOWS * PATCH), np.float32)
GEOMETRY = Path(__file__).resolve().parents[3] / "shared" / "brainharmony" / "geometry"


class Setup(NamedTuple):
    folder: Path
    gradients: Path
    eigenmodes: Path
    depth: int
    remat: bool | None


def write_checkpoint(setup: Setup) -> None:
    import brainharmony as bh

    geometry = bh.read_geometry(setup.gradients, setup.eigenmodes)
    np.savez(setup.folder / "geometry.npz", grad_proj=geometry.gradients, geo_harm_proj=geometry.eigenmodes)
    block = {"norm1": (WIDTH,), "attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH)}
    block |= {"norm2": (WIDTH,), "mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
    layers = {
        "patch_embed.proj": (WIDTH, 1, 1, PATCH),
        "pos_embed.grad_proj": (WIDTH // 2, geometry.gradients.shape[1]),
        "pos_embed.geo_harm_proj": (WIDTH // 2, geometry.eigenmodes.shape[1]),
        **{f"blocks.{index}.{name}": shape for index in range(setup.depth) for name, shape in block.items()},
        "norm": (WIDTH,),
    }
    random, tensors = np.random.default_rng(1), {}
    for name, shape in layers.items():
        tensors[f"encoder_ema.{name}.weight"] = 0.02 * random.standard_normal(shape, np.float32) + ("norm" in name)
        tensors[f"encoder_ema.{name}.bias"] = 0.02 * random.standard_normal(shape[0], np.float32)
    save_file(tensors, setup.folder / "model.safetensors")


def pytorch(
    setup: Setup, windows: int = WINDOWS, device: str = "cpu", dtype: str = "float32"
) -> Callable[[], np.ndarray]:
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, getattr(torch, dtype), copy=True)

    weights = {name: placed(tensor) for name, tensor in load_file(setup.folder / "model.safetensors").items()}
    tables = {name: placed(torch.from_numpy(table)) for name, table in np.load(setup.folder / "geometry.npz").items()}
    angles = torch.arange(windows)[:, None] * 10000 ** (-torch.arange(WIDTH // 4) / (WIDTH // 4))
    times = placed(torch.cat([angles.sin(), angles.cos()], 1).repeat(REGIONS, 1))

    def layer(name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = weights[f"encoder_ema.{name}.weight"], weights[f"encoder_ema.{name}.bias"]
        if "norm" in name:
            return functional.layer_norm(x, (WIDTH,), weight, bias, eps=1e-6)
        return functional.linear(x, weight.flatten(1), bias)

    @torch.inference_mode()
    def run() -> np.ndarray:
        mixed = sum(layer(f"pos_embed.{name}", table) for name, table in tables.items()) / 2
        regions = 2 * (mixed - mixed.min()) / (mixed.max() - mixed.min()) - 1
        x = layer("patch_embed.proj", placed(torch.from_numpy(SIGNAL[..., : windows * PATCH])).reshape(1, -1, PATCH))
        x = x + torch.cat([times, regions.repeat_interleave(windows, 0)], 1)
        for block in (f"blocks.{index}" for index in range(setup.depth)):
            fused = layer(f"{block}.attn.qkv", layer(f"{block}.norm1", x)).unflatten(-1, (3, HEADS, -1))
            attended = functional.scaled_dot_product_attention(*fused.permute(2, 0, 3, 1, 4))
            x = x + layer(f"{block}.attn.proj", attended.transpose(1, 2).flatten(2))
            hidden = functional.gelu(layer(f"{block}.mlp.fc1", layer(f"{block}.norm2", x)))
            x = x + layer(f"{block}.mlp.fc2", hidden)
        return layer("norm", x)[0].float().cpu().numpy()

    return run


def load(setup: Setup) -> tuple:
    import brainharmony as bh

    geometry = bh.read_geometry(setup.gradients, setup.eigenmodes)
    return bh.load_encoder(setup.folder / "model.safetensors", geometry, remat=setup.remat)


def flax(setup: Setup, windows: int = WINDOWS) -> Callable[[], np.ndarray]:
    import brainharmony as bh

    model, variables = load(setup)
    return lambda: bh.embed_scan(model, variables, SIGNAL[0, :, : windows * PATCH], tr=TR).tokens


def flax_half_scan(setup: Setup) -> Callable[[], np.ndarray]:
    return flax(setup, WINDOWS // 2)


def flax_training_step(setup: Setup) -> Callable[[], np.ndarray]:
    import jax
    import optax

    model, variables = load(setup)
    optimizer = optax.adamw(1e-4)
    state = [variables, optimizer.init(variables)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(variables: dict, moments: tuple, signal: jax.Array) -> tuple:
        loss, gradients = jax.value_and_grad(lambda v: ((model.apply(v, signal) - 1) ** 2).mean())(variables)
        updates, moments = optimizer.update(gradients, moments, variables)
        return optax.apply_updates(variables, updates), moments, loss

    def run() -> np.ndarray:
        *state[:], loss = jax.block_until_ready(step(*state, SIGNAL))
        return np.asarray(loss)

    return run


@functools.cache
def prepared(contender: Callable, setup: Setup) -> Callable[[], np.ndarray]:
    return contender(setup)


def run_once(contender: Callable, setup: Setup) -> tuple[float, int, np.ndarray]:
    run = prepared(contender, setup)
    start = time.perf_counter()
    output = run()
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak, output


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(contenders: list[Callable], setup: Setup, repeats: int) -> tuple[list[float], list[np.ndarray]]:
    """Print each contender's times and peak memory. Return their median times and their outputs."""
    with ExitStack() as stack:
        processes = {contender: stack.enter_context(fresh_process()) for contender in contenders}
        rounds = [
            [process.submit(run_once, contender, setup).result() for contender, process in processes.items()]
            for _ in range(1 + repeats)
        ]
    medians = []
    for contender, results in zip(contenders, zip(*rounds, strict=True), strict=True):
        first, *later = (seconds for seconds, _, _ in results)
        medians.append(statistics.median(later or [first]))
        then = "".join(f"{', then' if not index else ','} {seconds:.1f} s" for index, seconds in enumerate(later))
        print(f"{contender.__name__:<19} peak {results[-1][1] / 1e9:.2f} GB; first call {first:.1f} s{then}")
    return medians, [output for _, _, output in rounds[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", nargs="?", choices=["speed", "padding", "training"], default="speed")
    parser.add_argument("--repeats", type=int, default=3, help="timed calls after the first (default: 3)")
    parser.add_argument("--depth", type=int, default=12, help="blocks (default: 12)")
    parser.add_argument("--remat", action=argparse.BooleanOptionalAction, help="override the default")
    parser.add_argument("--geometry", type=Path, default=GEOMETRY, help="the folder of the authors' two tables")
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"

    with tempfile.TemporaryDirectory() as folder:
        tables = [options.geometry / "gradient_mapping_400.csv", options.geometry / "schaefer400_roi_eigenmodes.csv"]
        if not all(table.exists() for table in tables):
            print(f"The authors' tables are not in {options.geometry}, so random ones stand in.")
            tables = [Path(folder, "gradients.npy"), Path(folder, "eigenmodes.npy")]
            for table, columns in zip(tables, (30, 200), strict=True):
                np.save(table, np.random.default_rng(columns).normal(size=(REGIONS, columns)))
        setup = Setup(Path(folder), *tables, options.depth, options.remat)
        with fresh_process() as process:
            process.submit(write_checkpoint, setup).result()

        if options.measure == "speed":
            (ours, theirs), outputs = race([flax, pytorch], setup, options.repeats)
            distance = np.abs(outputs[0] - outputs[1]).max()
            print(f"Flax runs at {theirs / ours:.2f} times PyTorch's speed; the outputs differ by {distance:.1e}")
        elif options.measure == "padding":
            (full, half), _ = race([flax, flax_half_scan], setup, options.repeats)
            print(f"9 windows embed {full / half:.2f} times faster than 18")
        else:
            race([flax_training_step], setup, repeats=0)


if __name__ == "__main__":
    main()
