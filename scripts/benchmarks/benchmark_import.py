"""Time imports of 1.2 GB checkpoints beside the hand recipe, Orbax's loader and a plain read of the file.

Each run is a fresh process, timed from the first touch of the file until every array is ready. Python's imports
and JAX's start-up are left out for every contender. Memory is the growth of the peak resident size. Linux only.
"""

import argparse
import importlib
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MIB = 1 << 20
Shapes = dict[str, tuple[int, ...]]


def layers(count: int, *shapes: tuple[int, ...]) -> Shapes:
    return {
        f"blocks.{i}.fc{j}.{name}": shape if name == "weight" else shape[:1]
        for i in range(count)
        for j, shape in enumerate(shapes)
        for name in ("weight", "bias")
    }


BLOCK = ((3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096))
FILES: dict[str, tuple[Shapes, str]] = {
    "linear.pt": (layers(24, *BLOCK), "float32"),
    "linear.safetensors": (layers(48, *BLOCK), "bfloat16"),
    "linear-in-4-files": (layers(48, *BLOCK), "bfloat16"),
    "wide.safetensors": (layers(5, (14336, 4096), (4096, 14336)), "bfloat16"),
    "conv.pt": (layers(128, (512, 512, 3, 3)), "float32"),
    "embedding.safetensors": ({"embed.weight": (147_456, 2048)}, "float32"),
    "tiny.safetensors": (layers(5000, (32, 32)), "float32"),
}


@dataclass(frozen=True)
class Case:
    file: str
    rule: str = "linear"
    cast: bool = False
    stack: bool = False
    cold: bool = False
    verify: bool | None = None
    devices: int = 1
    by_rows: bool = False
    contenders: tuple[str, ...] = ("fluximport", "recipe", "plain read")


WITH_ORBAX = ("fluximport", "recipe", "orbax", "plain read")
CASES = {
    "f32 .pt": Case("linear.pt"),
    "f32 .pt, no CRC check": Case("linear.pt", verify=False),
    "bf16 safetensors": Case("linear.safetensors"),
    "cast to bf16": Case("linear.pt", cast=True),
    "large matrices": Case("wide.safetensors"),
    "convolutions": Case("conv.pt", "conv"),
    "stacked layers": Case("linear.safetensors", stack=True),
    "one embedding": Case("embedding.safetensors", "embedding", contenders=WITH_ORBAX),
    "10,000 tiny tensors": Case("tiny.safetensors"),
    "cold cache": Case("linear.safetensors", cold=True),
    "4 shard files": Case("linear-in-4-files"),
    "4 devices": Case("linear.safetensors", devices=4),
    "4 devices, by inputs": Case("linear.safetensors", devices=4, by_rows=True),
    "embedding on 4 devices": Case(
        "embedding.safetensors", "embedding", devices=4, by_rows=True, contenders=WITH_ORBAX
    ),
}
# These name functions of partial_reads.py.
PARTIAL_READS = {"permuted columns": "permutation", "remote stack by columns": "stacked_by_columns"}


def write_file(path: Path) -> None:
    import safetensors.torch
    import torch

    shapes, dtype = FILES[path.name]
    tensors = {name: torch.rand(shape).to(getattr(torch, dtype)) for name, shape in shapes.items()}
    if path.suffix == ".pt":
        torch.save(tensors, path)
    elif path.suffix:
        safetensors.torch.save_file(tensors, path)
    else:
        path.mkdir()
        homes = {name: f"model-{4 * at // len(tensors)}.safetensors" for at, name in enumerate(tensors)}
        for file in set(homes.values()):
            safetensors.torch.save_file({n: t for n, t in tensors.items() if homes[n] == file}, path / file)
        (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def data_files(path: Path) -> list[Path]:
    return sorted(path.glob("*.safetensors")) if path.is_dir() else [path]


def sharding_for(case: Case) -> Callable[[int], Any]:
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    by_rank = {1: jax.sharding.NamedSharding(mesh, jax.P("x")), 2: jax.sharding.NamedSharding(mesh, jax.P(None, "x"))}
    if case.by_rows:
        by_rank[2] = by_rank[1]
    return lambda rank: by_rank[rank] if case.devices > 1 else None


def fluximport_run(case: Case, path: Path) -> Callable[[], Any]:
    import fluximport as fx

    # The library loads its modules on use, and Python's imports are not timed for any contender.
    for package in ("formats", "checkpoint", "rules", "loading"):
        folders = importlib.import_module(f"fluximport.{package}").__path__
        for module in pkgutil.walk_packages(folders, f"fluximport.{package}."):
            importlib.import_module(module.name)
    chosen = [getattr(fx, case.rule)("**"), *([fx.stack("blocks.{i}", "blocks")] if case.stack else [])]
    by_rank = sharding_for(case)
    sharding = (lambda _, leaf: by_rank(leaf.ndim)) if case.devices > 1 else None
    dtype = "bfloat16" if case.cast else None
    return lambda: fx.import_torch_ckpt(path, chosen, dtype=dtype, sharding=sharding, verify=case.verify)


def recipe_run(case: Case, path: Path) -> Callable[[], Any]:
    import jax
    import ml_dtypes
    from safetensors import safe_open

    if path.suffix == ".pt":
        import torch
    by_rank = sharding_for(case)

    def tensors() -> Any:
        if path.suffix == ".pt":
            for name, tensor in torch.load(path, mmap=True).items():
                if case.cast:
                    yield name, tensor.bfloat16().view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
                else:
                    yield name, tensor.numpy()
            return
        for file in data_files(path):
            with safe_open(file, "np") as reader:
                yield from ((name, reader.get_tensor(name)) for name in reader.keys())  # noqa: SIM118

    def run() -> Any:
        result = {}
        for name, w in tensors():
            if w.ndim > 1 and case.rule != "embedding":
                w = w.transpose(*range(2, w.ndim), 1, 0)
            result[name] = jax.device_put(w, by_rank(w.ndim))
        if not case.stack:
            return result
        leaves = {name.split(".", 2)[2] for name in result}
        count = len(result) // len(leaves)
        return [jax.numpy.stack([result.pop(f"blocks.{i}.{leaf}") for i in range(count)]) for leaf in leaves]

    return run


def orbax_run(case: Case, path: Path) -> Callable[[], Any]:
    import jax
    from orbax.checkpoint import v1 as ocp

    shapes, dtype = FILES[path.name]
    by_rank, default = sharding_for(case), jax.device_put(0).sharding
    abstract = {n: jax.ShapeDtypeStruct(s, dtype, sharding=by_rank(len(s)) or default) for n, s in shapes.items()}

    def run() -> Any:
        context = ocp.Context()
        context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
        with context:
            return ocp.load(path, abstract)

    return run


def plain_run(case: Case, path: Path) -> Callable[[], Any]:
    def read(file: Path, pool: ThreadPoolExecutor) -> Any:
        # The kernel copies fastest into memory that is aligned like the file.
        spare = np.empty((size := file.stat().st_size) + 2 * MIB, np.uint8)
        out = spare[-spare.ctypes.data % (2 * MIB) :][:size]
        with file.open("rb") as stream:
            starts = range(0, out.size, 16 * MIB)
            list(pool.map(lambda at: os.preadv(stream.fileno(), [out[at : at + 16 * MIB]], at), starts))
        return out

    def run() -> Any:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return [read(file, pool) for file in data_files(path)]

    return run


RUNS = {"fluximport": fluximport_run, "recipe": recipe_run, "orbax": orbax_run, "plain read": plain_run}


def memory(name: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(name))
    return int(line.split()[1]) * 1024


def measure(case: Case, contender: str, folder: Path) -> dict[str, float]:
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={case.devices}"
    import jax

    run = RUNS[contender](case, folder / case.file)
    jax.device_put(np.ones(1)).block_until_ready()
    for file in data_files(folder / case.file):
        with file.open("rb") as stream:
            if case.cold:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not case.cold and stream.read(MIB):
                pass
    # On a virtual machine, memory that nothing has touched lately is slow to fault in.
    subprocess.run([sys.executable, "-c", "import numpy; numpy.ones(3 << 30, 'u1')"], check=True)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    result = jax.block_until_ready(run())
    seconds, peak = time.perf_counter() - start, memory("VmHWM") - before
    return {"seconds": seconds, "peak": peak / MIB, "result": sum(a.nbytes for a in jax.tree.leaves(result)) / MIB}


def benchmark(name: str, folder: Path, repeats: int) -> dict[str, dict[str, float]]:
    case = CASES[name]
    if not (folder / case.file).exists():
        write_file(folder / case.file)
    runs: dict[str, list[dict[str, float]]] = {contender: [] for contender in case.contenders}
    for _ in range(repeats):
        for contender, found in runs.items():
            command = [sys.executable, __file__, name, "--folder", str(folder), "--one", contender]
            found.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    return {c: {key: statistics.median(run[key] for run in found) for key in found[0]} for c, found in runs.items()}


def plot(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1 + 0.55 * len(results)), layout="constrained")
    colours = {"fluximport": "#0072b2", "recipe": "#e69f00", "orbax": "#009e73", "plain read": "#bbbbbb"}
    labels = {"seconds": "Seconds", "peak": "Growth of peak memory (MiB)"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        bars = {}
        for row, figures in enumerate(results.values()):
            for at, (contender, measured) in enumerate(figures.items()):
                offset = 0.21 * (at - (len(figures) - 1) / 2)
                bars[contender] = axes.barh(row + offset, measured[key], 0.2, color=colours[contender])
        axes.set(xlabel=label, yticks=range(len(results)), yticklabels=list(results), ylim=(len(results) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), loc="outside upper center", ncols=len(bars), frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*CASES, *PARTIAL_READS]
    parser.add_argument("cases", nargs="*", default=names, help=f"any of: {'; '.join(names)}")
    parser.add_argument("--folder", type=Path, help="keep the 7 GB of checkpoints here between runs")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the median is shown")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    parser.add_argument("--one", choices=list(RUNS), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure(CASES[arguments.cases[0]], arguments.one, arguments.folder)))
        return
    from fluximport.tensors.native.kernel import best_kernel

    kernel = best_kernel()
    print(f"Copies by the {kernel.name} kernel" if kernel else "Copies by NumPy: no kernel is built", flush=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.folder or Path(scratch)).mkdir(exist_ok=True)
        for name in arguments.cases:
            if name in PARTIAL_READS:
                program = f"import partial_reads; print({name!r} + ':', partial_reads.{PARTIAL_READS[name]}())"
                environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
                subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment, check=True)
                continue
            figures = results[name] = benchmark(name, folder, arguments.repeats)
            ours, recipe, plain = (figures[c]["seconds"] for c in ("fluximport", "recipe", "plain read"))
            ratios = f"{recipe / ours:.1f}x as fast as the recipe, {ours / plain:.1f}x the time of a plain read"
            cells = "; ".join(f"{c} {f['seconds']:.3f} s, {f['peak']:.0f} MiB" for c, f in figures.items())
            print(f"{name} ({figures['fluximport']['result']:.0f} MiB): {cells}; {ratios}", flush=True)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
