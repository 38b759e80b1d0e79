"""Measure discovery on JAX models that others wrote, and print a Markdown row for each.

Each file beside this one lists its `Port`s and passes them to `main`. A port goes through four steps:

1. The rules are discovered on a toy, with no rule by hand. This step is timed.
2. They import a larger model onto 8 simulated devices.
3. `verify_rules` runs that model on its shards, against PyTorch.
4. The imported weights are exported, and compared with the file that they came from.
"""

import argparse
import contextlib
import enum
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import fluximport as fx

DEVICES = 8
# A rule with arithmetic, such as `1 + w`, rounds once on the way in and once on the way out.
EXPORT_LIMIT = 4 * float(np.finfo(np.float32).eps)
HEADINGS = ("Port", "Toy", "Seconds", "Larger model on 8 devices", "Export", "Difference from PyTorch")


class Size(enum.Enum):
    TOY = enum.auto()
    LARGER = enum.auto()


def split_longest_axis(path: str, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
    """Shard a leaf along the longest axis that the devices divide, for a model with no annotations of its own."""
    names: list[str | None] = [None] * leaf.ndim
    axes = [axis for axis, length in enumerate(leaf.shape) if length % DEVICES == 0]
    if axes:
        names[max(axes, key=lambda axis: leaf.shape[axis])] = "model"
    return NamedSharding(Mesh(jax.devices(), ("model",)), PartitionSpec(*names))


@dataclass(frozen=True)
class Pair:
    """A PyTorch model and its JAX port, at one size.

    Attributes:
        torch_model: A new model that has `save_pretrained`. The driver gives it random norms and biases.
        torch_inputs: The keyword arguments that it is called with.
        like: A blueprint of the JAX model, with the same input.
        outputs: The `outputs=` of discovery and verification, where the outputs do not pair by themselves.
        sharding: The `sharding=` of the larger model.
        context: Makes the context that the JAX model must be built and run in, such as its mesh.
    """

    torch_model: Any
    torch_inputs: Mapping[str, Any]
    like: Any
    outputs: Callable[[Any, Any], tuple[Any, Any]] | None = None
    sharding: Any = split_longest_axis
    context: Callable[[], contextlib.AbstractContextManager[Any]] = field(default=contextlib.nullcontext)


@dataclass(frozen=True)
class Port:
    """One row of the table.

    Attributes:
        name: The row's name.
        build: Makes the two models at a size.
        difference: How the port truly differs from the PyTorch model, if it does. Discovery must then refuse it.
    """

    name: str
    build: Callable[[Size], Pair]
    difference: str = ""


@dataclass
class Row:
    """The cells of a port's row. A step that was not reached leaves its cell empty."""

    name: str
    toy: str = ""
    seconds: str = ""
    larger: str = ""
    export: str = ""
    difference: str = ""


def randomize_constants(model: Any) -> None:
    """Add noise to each tensor that starts as one number, since equal norms or biases could trade places unseen."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += torch.empty_like(tensor).uniform_(-0.3, 0.3)


def prepare(port: Port, size: Size, folder: Path) -> tuple[Pair, Any]:
    """Build a port's two models, save PyTorch's in `folder` as its library does, and record it."""
    torch.manual_seed(0)
    pair = port.build(size)
    randomize_constants(pair.torch_model.eval())
    pair.torch_model.save_pretrained(folder)
    return pair, fx.record_torch(pair.torch_model, **pair.torch_inputs)


def export_error(params: Any, rules: Sequence[Any], pair: Pair, folder: Path) -> float:
    """Export the weights, and return the largest error of any tensor against the file in `folder`."""
    (original_file,) = folder.glob("*.safetensors")
    exported_file = folder.with_name("exported.safetensors")
    fx.export_torch_ckpt(params, exported_file, rules, template=folder, like=pair.like, progress=False)
    original, exported = safetensors.numpy.load_file(original_file), safetensors.numpy.load_file(exported_file)
    if original.keys() != exported.keys():
        return np.inf
    errors = []
    for name, tensor in original.items():
        if exported[name].shape != tensor.shape:
            return np.inf
        difference = np.abs(exported[name].astype(np.float64) - tensor)
        errors.append(np.max(difference / np.maximum(np.abs(tensor), 1), initial=0))
    return float(np.max(errors))


def measure(port: Port, row: Row, folder: Path, options: argparse.Namespace) -> bool:
    """Take a port through the steps and fill in its row. Return whether it came out as it should."""
    clock = time.process_time if options.cpu_seconds else time.perf_counter
    toy, trace = prepare(port, Size.TOY, folder / "toy")
    # What an earlier port compiled must not speed this one up.
    jax.clear_caches()
    with toy.context():
        start = clock()
        found = fx.discover_rules(folder / "toy", trace, like=toy.like, outputs=toy.outputs, progress=False)
        row.seconds = f"{clock() - start:.1f}"
    row.toy = f"found, {len(found.rules)} rules" if found.ok else "refused"
    came_out_right = found.ok != bool(port.difference)
    if options.verbose or not came_out_right:
        print(found, file=sys.stderr)
    if not found.ok or options.toy_only:
        return came_out_right

    source = folder / "larger"
    larger, trace = prepare(port, Size.LARGER, source)
    with larger.context():
        params = fx.import_torch_ckpt(source, found.rules, like=larger.like, sharding=larger.sharding, progress=False)
        verdict = fx.verify_rules(
            source, found.rules, trace, like=larger.like, sharding=larger.sharding, outputs=larger.outputs
        )
        row.larger = f"{'verified' if verdict.ok else 'not verified'}, error {verdict.error:.0e}"
        if options.verbose or not verdict.ok:
            print(verdict, file=sys.stderr)
        error = export_error(params, found.rules, larger, source)
    if error == 0:
        row.export = "identical"
    else:
        row.export = f"{'rounded' if error <= EXPORT_LIMIT else 'wrong'}, error {error:.0e}"
    return came_out_right and verdict.ok and error <= EXPORT_LIMIT


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main(ports: Sequence[Port]) -> None:
    """Print the table of these ports. The exit status is 1 if one did not come out as it should."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[port.name for port in ports], help="the ports to measure")
    parser.add_argument("--cpu-seconds", action="store_true", help="count CPU time, for a machine that is busy")
    parser.add_argument("--toy-only", action="store_true", help="stop after discovery")
    parser.add_argument("--verbose", action="store_true", help="also print the reports of the ports that pass")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)

    print_row(HEADINGS)
    print_row(["---"] * len(HEADINGS))
    failed = []
    for port in ports:
        if options.only and port.name not in options.only:
            continue
        row = Row(port.name, difference=port.difference)
        with tempfile.TemporaryDirectory() as folder:
            try:
                came_out_right = measure(port, row, Path(folder), options)
            except Exception:  # One port's error must not hide the rows after it.
                traceback.print_exc()
                came_out_right = False
        if not came_out_right:
            row.name += " (failed)"
            failed.append(port.name)
        print_row(astuple(row))
    if failed:
        raise SystemExit(f"These ports failed: {', '.join(failed)}.")
