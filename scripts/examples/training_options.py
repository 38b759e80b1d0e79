"""The command line that train_jepa.py and finetune_classifier.py share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import brainharmony as bh
import fluximport as fx
from brainharmony.training import Run

REFERENCE = Path(__file__).resolve().parents[2] / "tests" / "brainharmony" / "reference"
REFERENCE_HEADS = 4


def make_parser(description: str | None, *, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--checkpoint", type=Path, help="the weights to start from (default: a small random checkpoint)")
    add("--heads", type=int, help="attention heads (default: width / 64)")
    add("--out", type=Path, help="a folder to save in and resume from (default: nothing is saved)")
    add("--steps", type=int, default=60, help="the length of the whole run (default: %(default)s)")
    add("--stop-after", type=int, metavar="STEPS", help="pause here; the same command without it resumes")
    add("--save-every", type=int, default=20, metavar="STEPS", help="default: %(default)s")
    add("--batch-size", type=int, default=8, help="over all devices (default: %(default)s)")
    add("--learning-rate", type=float, default=learning_rate, help="the peak rate (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="to compute in")
    add("--remat", action=argparse.BooleanOptionalAction, help="recompute blocks (default: for long inputs)")
    add("--cpu-devices", type=int, metavar="N", help="split the CPU into N devices")
    return parser


def train(
    parser: argparse.ArgumentParser,
    fit: Callable[[argparse.Namespace, Run], tuple[bh.Jepa | bh.Classifier, dict]],
) -> None:
    """Parse the command line, call `fit`, and save the finished model."""
    options = parser.parse_args()
    if options.batch_size < 1 or options.seed < 0:
        parser.error("--batch-size must be positive, and --seed must not be negative")
    if options.cpu_devices:
        jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    print(f"training on {jax.local_device_count()} {jax.default_backend()} device(s)")
    try:
        run = Run(
            steps=options.steps,
            directory=options.out and options.out / "state",
            save_every=options.save_every,
            stop_after=options.stop_after,
            seed=options.seed,
            report=lambda step, loss: print(f"step {step}/{options.steps}  loss {loss:.6f}", flush=True),
        )
        model, variables = fit(options, run)
        if options.out and (options.stop_after or options.steps) >= options.steps:
            bh.save_checkpoint(model, variables, options.out / "model.safetensors")
            print(f"wrote {options.out / 'model.safetensors'}")
    except (fx.FluxImportError, OSError) as error:
        sys.exit(f"error: {error}")


def pick_samples(options: argparse.Namespace, step: int, count: int) -> np.ndarray:
    """A step's sample numbers. Each pass over the data has its own order, which only the seed decides."""
    passes, places = np.divmod(step * options.batch_size + np.arange(options.batch_size), count)
    orders = {number: np.random.default_rng([options.seed, number]).permutation(count) for number in set(passes)}
    return np.array([orders[number][place] for number, place in zip(passes, places, strict=True)])
