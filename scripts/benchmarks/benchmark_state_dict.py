"""Compare `export_state_dict` and a traced import with the same mappings written by hand, all under `jax.jit`.

    python -m scripts.benchmarks.benchmark_state_dict --devices 8

The model is a scanned stack of transformer blocks with a fused qkv in PyTorch, of 1.2 GB by default.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import fluximport as fx

WIDTH = 1024
KERNELS = {"q": (WIDTH, WIDTH), "k": (WIDTH, WIDTH), "v": (WIDTH, WIDTH), "out": (WIDTH, WIDTH)}
KERNELS |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
RULES = [
    fx.split("blocks.{i}.qkv", ["blocks.{i}.q", "blocks.{i}.k", "blocks.{i}.v"]),
    fx.linear("blocks.*.*"),
    fx.stack("blocks.{i}", "blocks"),
]


def export_by_hand(params: Any) -> dict[str, jax.Array]:
    kernels = {name: layer["kernel"] for name, layer in params["params"]["blocks"].items()}
    state = {}
    for block in range(len(kernels["q"])):
        state[f"blocks.{block}.qkv.weight"] = jnp.concatenate([kernels[name][block].T for name in "qkv"])
        for name in ("out", "up", "down"):
            state[f"blocks.{block}.{name}.weight"] = kernels[name][block].T
    return state


def import_by_hand(state: dict[str, jax.Array]) -> Any:
    layers: dict[str, list[jax.Array]] = {name: [] for name in KERNELS}
    for block in range(len(state) // 4):
        for name, part in zip("qkv", jnp.split(state[f"blocks.{block}.qkv.weight"], 3), strict=True):
            layers[name].append(part.T)
        for name in ("out", "up", "down"):
            layers[name].append(state[f"blocks.{block}.{name}.weight"].T)
    return {"params": {"blocks": {name: {"kernel": jnp.stack(parts)} for name, parts in layers.items()}}}


def compare(label: str, ours: Callable[[Any], Any], by_hand: Callable[[Any], Any], tree: Any, repeats: int) -> None:
    """The two take turns, so that a busy machine slows both alike."""
    functions = [jax.jit(ours), jax.jit(by_hand)]
    results = [function(tree) for function in functions]
    assert jax.tree.all(jax.tree.map(np.array_equal, *results))
    del results
    seconds: list[list[float]] = [[], []]
    for _ in range(repeats):
        for function, times in zip(functions, seconds, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(function(tree))
            times.append(time.perf_counter() - start)
    mine, theirs = map(statistics.median, seconds)
    print(f"{label}: {mine:.3f} s, by hand {theirs:.3f} s, ratio {mine / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="how many CPU devices to make")
    parser.add_argument("--blocks", type=int, default=24, help="each has 50 MB")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", arguments.devices)

    mesh = jax.make_mesh((jax.device_count(),), ("model",), axis_types=(AxisType.Auto,))
    sharding, random = NamedSharding(mesh, PartitionSpec(None, None, "model")), np.random.default_rng(0)
    blocks = {
        name: {"kernel": jax.device_put(random.random((arguments.blocks, *shape), np.float32), sharding)}
        for name, shape in KERNELS.items()
    }
    params = {"params": {"blocks": blocks}}
    template = jax.eval_shape(export_by_hand, params)

    def export(params: Any) -> Any:
        return fx.export_state_dict(params, RULES, template=template)

    compare("export", export, export_by_hand, params, arguments.repeats)
    state = jax.jit(export_by_hand)(params)
    del params, blocks
    compare("import", lambda state: fx.import_torch_ckpt(state, RULES), import_by_hand, state, arguments.repeats)


if __name__ == "__main__":
    main()
