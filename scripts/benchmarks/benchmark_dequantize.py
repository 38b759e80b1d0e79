"""Time dequantizing 1 GB files of FP8 blocks and of 4-bit GPTQ, beside the libraries that own those formats.

Each run is a fresh process, timed from the first touch of the file until every dense weight is in memory. Memory is
the growth of the peak resident size beyond the result. Linux only. The other libraries are installed apart:

    pip install --no-deps --only-binary :all: --python-version 3.11 --target /tmp/owners \\
        compressed-tensors loguru auto-gptq
    PYTHONPATH=/tmp/owners python scripts/benchmarks/benchmark_dequantize.py
"""

import argparse
import importlib.util
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmark_import import MIB, memory

SIDE, TILE = 4096, 128
CONFIGS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8", "weight_block_size": [TILE, TILE]}},
    "gptq": {"dtype": "float16", "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": TILE}},
}
Run = Callable[[], list[Any]]


def write_model(folder: Path, scheme: str, megabytes: int) -> None:
    import safetensors.torch
    import torch

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)

    if scheme == "fp8":
        codes = (50 * torch.randn(SIDE, SIDE)).to(torch.float8_e4m3fn)
        layer = {"weight": codes, "weight_scale_inv": torch.rand(SIDE // TILE, SIDE // TILE) / 100}
    else:
        layer = {"qweight": words(SIDE // 8, SIDE), "qzeros": words(SIDE // TILE, SIDE // 8)}
        layer["scales"] = (0.001 + torch.rand(SIDE // TILE, SIDE) / 100).half()
        layer["g_idx"] = torch.arange(SIDE, dtype=torch.int32) // TILE
    count = max(1, round(megabytes * 1e6 / sum(tensor.nbytes for tensor in layer.values())))
    folder.mkdir()
    tensors = {f"fc{i}.{role}": tensor.clone() for i in range(count) for role, tensor in layer.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIGS[scheme]))


def read_run(folder: Path) -> Run:
    from fluximport import read_state_dict

    return lambda: list(read_state_dict(folder, dequantize=True).values())


def import_run(folder: Path) -> Run:
    import jax

    from fluximport import import_torch_ckpt, linear

    jax.device_put(0).block_until_ready()
    return lambda: jax.block_until_ready(jax.tree.leaves(import_torch_ckpt(folder, [linear("*")], dequantize=True)))


def torch_run(folder: Path, decode: Callable[[dict[str, Any]], Any]) -> Run:
    import torch
    from safetensors import safe_open

    def layers() -> Iterator[dict[str, Any]]:
        with safe_open(folder / "model.safetensors", "pt") as file:
            names = [name.split(".") for name in file.keys()]  # noqa: SIM118
            for module in dict.fromkeys(module for module, _ in names):
                yield {role: file.get_tensor(f"{module}.{role}") for owner, role in names if owner == module}

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    return lambda: list(map(decode, layers()))


def transformers_run(folder: Path) -> Run:
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    decode = Fp8Dequantize(None)._dequantize_one
    return torch_run(folder, lambda layer: decode(layer["weight"], layer["weight_scale_inv"], torch.bfloat16))


def compressed_tensors_run(folder: Path) -> Run:
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    blocks = QuantizationArgs(type="float", strategy="block", block_structure=[TILE, TILE])
    return torch_run(
        folder, lambda layer: dequantize(layer["weight"], layer["weight_scale_inv"], args=blocks).bfloat16()
    )


def auto_gptq_run(folder: Path) -> Run:
    import torch

    # The package itself does not import beside a recent transformers. This file has its faster CPU path.
    spec = importlib.util.find_spec("auto_gptq")
    assert spec is not None and spec.origin is not None
    kind = runpy.run_path(str(Path(spec.origin).parent / "nn_modules/qlinear/qlinear_cuda_old.py"))["QuantLinear"]
    module, x = kind(4, TILE, SIDE, SIDE, bias=False), torch.zeros(1, SIDE, dtype=torch.float16)

    def decode(layer: dict[str, Any]) -> Any:
        """The library dequantizes only inside a call, so take the weight in place of the product."""
        module.load_state_dict(layer, assign=True)
        with mock.patch("torch.matmul", return_value=x) as product:
            module(x)
        return product.call_args.args[1]

    return torch_run(folder, decode)


OURS = {"read_state_dict": read_run, "import_torch_ckpt": import_run}
RUNS = {
    "fp8": OURS | {"transformers": transformers_run, "compressed-tensors": compressed_tensors_run},
    "gptq": OURS | {"auto-gptq": auto_gptq_run},
}


def measure(run: Run, result_megabytes: int) -> dict[str, float]:
    # On a virtual machine, memory that nothing has touched lately is slow to fault in.
    subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({result_megabytes} << 20, 'u1')"], check=True)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    arrays = run()
    seconds, result = time.perf_counter() - start, sum(array.nbytes for array in arrays)
    return {"seconds": seconds, "result": result / MIB, "extra": (memory("VmHWM") - before - result) / MIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=list(RUNS), help=f"any of: {', '.join(RUNS)}")
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of each file")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the median is shown")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        run = RUNS[arguments.schemes[0]][arguments.one[0]](Path(arguments.one[1]))
        print(json.dumps(measure(run, 5 * arguments.megabytes)))
        return
    for scheme in arguments.schemes:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(folder := Path(scratch) / scheme, scheme, arguments.megabytes)
            for contender in RUNS[scheme]:
                options = ["--megabytes", str(arguments.megabytes), "--one", contender, str(folder)]
                command = [sys.executable, __file__, scheme, *options]
                runs = [json.loads(subprocess.check_output(command)) for _ in range(arguments.repeats)]
                seconds, result, extra = (statistics.median(run[key] for run in runs) for key in runs[0])
                print(f"{scheme:5} {contender:20} {seconds:6.2f} s  {result:6.0f} MiB result  {extra:6.0f} MiB more")


if __name__ == "__main__":
    main()
