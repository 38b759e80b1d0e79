"""Check fluximport and Brain-Harmony on JAX's default backend, then time them. It needs no network.

Run it in one process, in a clone. It writes 1.6 GB to the temporary folder. PyTorch is optional. It runs on the
GPU if it has CUDA. The exit status is 1 if anything fails.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import benchmark_encoder
import benchmark_import
import fsspec
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from safetensors.numpy import load_file, save, save_file

import brainharmony as bh
import fluximport as fx
from brainharmony.nn.attention import attend, default_implementation
from fluximport.tensors.native.kernel import best_kernel

REFERENCE = Path(__file__).resolve().parents[2] / "tests" / "brainharmony" / "reference"
RULES = [fx.linear("layers.*"), fx.stack("layers.{i}", "layers")]
RANDOM = np.random.default_rng(0)
WEIGHTS = {f"layers.{i}.weight": RANDOM.standard_normal((512, 512), np.float32) for i in range(4)}
KERNEL = np.stack([weight.T for weight in WEIGHTS.values()])
# The largest distance from the truth, as a share of the truth's own length.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}


class Skipped(Exception):
    """This machine cannot run a step."""


def local_mesh() -> Mesh:
    devices = jax.local_devices()
    return Mesh(np.array(devices[: 1 << (len(devices).bit_length() - 1)]), ("x",))


def by_inputs() -> NamedSharding:
    return NamedSharding(local_mesh(), jax.P(None, "x"))


def check_kernel(params: Any, dtype: Any = np.float32, sharding: NamedSharding | None = None) -> None:
    kernel = params["params"]["layers"]["kernel"]
    assert {device.platform for device in kernel.devices()} == {jax.default_backend()}, kernel.devices()
    assert sharding is None or kernel.sharding.is_equivalent_to(sharding, kernel.ndim), kernel.sharding
    assert np.asarray(kernel).tobytes() == KERNEL.astype(dtype).tobytes(), "the values differ"


def importing(folder: Path) -> str:
    save_file(WEIGHTS, path := folder / "weights.safetensors")
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        check_kernel(fx.import_torch_ckpt(path, RULES, dtype=dtype), dtype)
    return "exact"


def sharding(_: Path) -> str:
    # fsspec's memory counts as remote, so a small budget puts each shard together on its device.
    fsspec.filesystem("memory").pipe(url := "memory://weights.safetensors", save(WEIGHTS))
    with jax.set_mesh(mesh := local_mesh()):
        for spec in (jax.P(), jax.P(None, "x"), jax.P(None, None, "x")):
            for budget in (2 << 20, 512 << 20):
                wanted = NamedSharding(mesh, spec)
                check_kernel(fx.import_torch_ckpt(url, RULES, sharding=wanted, max_host_bytes=budget), sharding=wanted)
    return f"exact, on {mesh.size} devices"


def saving(folder: Path) -> str:
    for path in (folder / "params.safetensors", folder / "params-orbax"):
        with jax.set_mesh(local_mesh()):
            fx.save_params(fx.import_torch_ckpt(WEIGHTS, RULES, sharding=by_inputs()), path)
            check_kernel(fx.load_params(path, sharding=by_inputs()), sharding=by_inputs())
        check_kernel(fx.load_params(path))
    return "exact, as safetensors and with Orbax"


def exporting(folder: Path) -> str:
    with jax.set_mesh(local_mesh()):
        doubled = jax.tree.map(lambda leaf: 2 * leaf, fx.import_torch_ckpt(WEIGHTS, RULES, sharding=by_inputs()))
        fx.export_torch_ckpt(doubled, path := folder / "exported.safetensors", RULES, template=WEIGHTS)
    np.testing.assert_equal(load_file(path), {name: 2 * weight for name, weight in WEIGHTS.items()})
    return "exact"


def distance(actual: list[Any], wanted: list[Any], dtype: str) -> float:
    ours, truth = (np.concatenate([np.asarray(a, np.float64).ravel() for a in arrays]) for arrays in (actual, wanted))
    share = float(np.linalg.norm(ours - truth) / np.linalg.norm(truth))
    assert share <= TOLERANCES[dtype], f"off by {share:.1e} of the truth, and the limit is {TOLERANCES[dtype]}"
    return share


def require(implementation: str) -> None:
    if implementation == "cudnn" and default_implementation(jnp.bfloat16, 64) != "cudnn":
        raise Skipped("it needs an NVIDIA GPU from Ampere on")


def references(implementation: str, dtype: str, folder: Path) -> str:
    """The outputs and gradients that the authors' code gave for a small checkpoint."""
    require(implementation)
    stored = load_file(REFERENCE / "harmonix_f.expected.safetensors")
    geometry = bh.read_geometry(REFERENCE / "gradients.csv", REFERENCE / "eigenmodes.csv")
    # The predictor's heads are too narrow for cuDNN, so only the default, which takes it for the encoders, will do.
    options = {"heads": 4, "dtype": jnp.dtype(dtype), "attention": None if implementation == "cudnn" else "chunked"}
    encoder, encoder_variables = bh.load_encoder(REFERENCE / "harmonix_f.pth", geometry, **options)
    model, variables = bh.load_jepa(REFERENCE / "harmonix_f.pth", geometry, **options)
    signal, valid = stored["signal"], stored["valid"].astype(bool)

    def loss(variables: Any) -> jax.Array:
        return model.apply(variables, signal, stored["context"], stored["target_a"]).mean()

    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        tokens = np.asarray(jax.jit(encoder.apply)(encoder_variables, signal, valid=valid))
        gradients = jax.jit(jax.grad(loss))(variables)
    bh.save_checkpoint(model, gradients, path := folder / f"gradients-{implementation}-{dtype}.safetensors")
    ours, names = load_file(path), [name for name in stored if name.startswith("grad.")]
    found = [ours[name.removeprefix("grad.").replace("decoder.", "predictor.")] for name in names]
    forward = distance([tokens[valid]], [stored["target_encoder_valid"][valid]], dtype)
    return f"outputs off by {forward:.0e}, gradients by {distance(found, [stored[n] for n in names], dtype):.0e}"


def long_attention(implementation: str, dtype: str, _: Path) -> str:
    """An odd number of tokens, more than one tile of them, and a mask with holes, beside JAX's plain attention."""
    require(implementation)
    *parts, cotangent = RANDOM.standard_normal((4, 2, 1101, 2, 64), np.float32).astype(jnp.dtype(dtype))
    valid = RANDOM.random((2, 1101)) < 0.8

    def plain(*parts: jax.Array) -> jax.Array:
        attended = jax.nn.dot_product_attention(*parts, mask=valid[:, None, None], implementation="xla")
        return attended * valid[..., None, None]

    def results(function: Callable[..., jax.Array], cotangent: Any, *parts: Any) -> list[jax.Array]:
        output, backward = jax.vjp(function, *parts)
        return [output, *backward(cotangent)]

    run = jax.jit(results, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        wanted = run(plain, *(array.astype(np.float32) for array in (cotangent, *parts)))
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        ours = run(partial(attend, valid=valid, implementation=implementation), cotangent, *parts)
    return f"outputs and gradients off by {distance(ours, wanted, dtype):.0e}"


def porting(step: str, dtype: str, folder: Path) -> str:
    if not importlib.util.find_spec("torch"):
        raise Skipped("it needs PyTorch")
    import accelerator_ports

    return getattr(accelerator_ports, step)(dtype, folder)


def best_seconds(run: Callable[[], Any], allowed_seconds: float = 20) -> float:
    """The best of up to three calls after a first one. A slow contender gets fewer."""
    jax.block_until_ready(run())
    times: list[float] = []
    while len(times) < 3 and sum(times) < allowed_seconds:
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return min(times)


def import_speed(blocks: int, folder: Path) -> str:
    shapes = benchmark_import.layers(blocks, *benchmark_import.BLOCK)
    pool = RANDOM.standard_normal(4 << 20, np.float32).astype(jnp.bfloat16)
    tensors = {name: pool[: np.prod(shape)].reshape(shape).copy() for name, shape in shapes.items()}
    save_file(tensors, path := folder / "linear.safetensors")
    case = benchmark_import.Case(path.name)
    ways = {
        "fluximport": benchmark_import.fluximport_run(case, path),
        "the recipe": benchmark_import.recipe_run(case, path),
        "device_put from memory": lambda: jax.device_put(tensors),
    }
    size = path.stat().st_size / 1e9
    return f"{size:.2f} GB; " + ", ".join(f"{name} {size / best_seconds(run):.1f} GB/s" for name, run in ways.items())


def encoder_speed(depth: int, windows: int, dtype: str, folder: Path) -> str:
    setup = benchmark_encoder.Setup(folder, folder / "gradients.npy", folder / "eigenmodes.npy", depth, None)
    if not setup.gradients.exists():
        for table, columns in ((setup.gradients, 30), (setup.eigenmodes, 200)):
            np.save(table, RANDOM.normal(size=(benchmark_encoder.REGIONS, columns)))
        benchmark_encoder.write_checkpoint(setup)
    geometry = bh.read_geometry(setup.gradients, setup.eigenmodes)
    model, variables = bh.load_encoder(folder / "model.safetensors", geometry, dtype=jnp.dtype(dtype))
    signal, encode = benchmark_encoder.SIGNAL[..., : windows * benchmark_encoder.PATCH], jax.jit(model.apply)
    ours = best_seconds(lambda: np.asarray(encode(variables, signal)))
    report = f"{benchmark_encoder.REGIONS * windows} tokens, {depth} blocks; Flax {1000 * ours:.0f} ms"
    if not importlib.util.find_spec("torch"):
        return f"{report}, and PyTorch is not installed"
    import torch

    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    if device == "cpu" and dtype != "float32":
        return f"{report}, and PyTorch has no accelerator here"
    # On a GPU, JAX's float32 products are TensorFloat-32 by default too.
    torch.backends.cuda.matmul.allow_tf32 = True
    theirs = best_seconds(benchmark_encoder.pytorch(setup, windows, device, dtype))
    return f"{report}, PyTorch on {device} {1000 * theirs:.0f} ms: {theirs / ours:.2f} times PyTorch's speed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer checks and tiny models, to try the script itself")
    is_small = parser.parse_args().small
    blocks, depth, windows = (1, 1, 1) if is_small else (48, 12, benchmark_encoder.WINDOWS)
    # JAX would otherwise take most of a GPU's memory, and leave PyTorch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    steps = {"import": importing, "sharding": sharding, "save": saving, "export": exporting}
    for step, dtype in itertools.product(["verification", "discovery"], ["bfloat16"] if is_small else TOLERANCES):
        steps[f"{step}, {dtype}"] = partial(porting, step, dtype)
    for path in [("chunked", "float32"), *([] if is_small else [("chunked", "bfloat16")]), ("cudnn", "bfloat16")]:
        steps[f"references, {' '.join(path)}"] = partial(references, *path)
        steps[f"attention, {' '.join(path)}"] = partial(long_attention, *path)
    steps["import speed"] = partial(import_speed, blocks)
    # A CPU has no fast bfloat16.
    for dtype in ["float32"] if jax.default_backend() == "cpu" else TOLERANCES:
        steps[f"encoder speed, {dtype}"] = partial(encoder_speed, depth, windows, dtype)

    devices, kernel = jax.local_devices(), best_kernel()
    print(f"JAX {jax.__version__} on {len(devices)} x {devices[0].device_kind}; kernel: {kernel and kernel.name}")
    failures, skips, start = 0, 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, step in steps.items():
            try:
                outcome = f"ok       {step(Path(folder))}"
            except Skipped as reason:
                outcome = f"skipped  {reason}"
                skips += 1
            except Exception:
                outcome = f"FAILED\n{traceback.format_exc()}"
                failures += 1
            print(f"{name:<30}{outcome}", flush=True)
    print(f"{failures} of {len(steps)} steps failed and {skips} were skipped, in {time.perf_counter() - start:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
