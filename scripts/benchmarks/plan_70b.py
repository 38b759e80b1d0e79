"""Compute what each of 16 hosts would read and hold to import a 70B Llama-shaped model. Nothing is loaded.

The checkpoint is a real safetensors header in front of 141 GB of hole, so it needs a file system with sparse files.
The plan is a real one, on 64 simulated devices. The byte counts come from the code that would do the reading.
"""

import json
import math
import tempfile
from pathlib import Path

import jax
import numpy as np

import fluximport as fx

HOSTS, DEVICES_PER_HOST = 16, 4
WIDTH, HIDDEN, KV_WIDTH, VOCABULARY, DEPTH = 8192, 28672, 1024, 128256, 80
BLOCK = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
RULES = [
    fx.embedding("embed_tokens"),
    fx.norm("**.*norm"),
    fx.linear("**"),
    fx.stack("layers.{i}", "layers"),
]
# For each way of sharding: whether a kernel with this path is cut along its outputs, which are the file's rows.
CUTS_OUTPUTS = {
    "every kernel by outputs": lambda path: True,
    "tensor parallel": lambda path: "o_proj" not in path and "down_proj" not in path,
    "every kernel by inputs": lambda path: False,
}


def write_hollow_checkpoint(path: Path) -> int:
    shapes = {f"layers.{i}.{name}": shape for i in range(DEPTH) for name, shape in BLOCK.items()}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end


def main() -> None:
    jax.config.update("jax_num_cpu_devices", HOSTS * DEVICES_PER_HOST)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
    with tempfile.TemporaryDirectory() as scratch:
        total = write_hollow_checkpoint(path := Path(scratch) / "model.safetensors")
        print(f"The checkpoint has {total / 1e9:.1f} GB. For the host that needs most:")
        for name, cuts_outputs in CUTS_OUTPUTS.items():

            def sharding(path, leaf, cuts_outputs=cuts_outputs):
                spec = [None] * leaf.ndim
                if not path.endswith("scale"):
                    spec[-1 if path.endswith("kernel") and cuts_outputs(path) else -2] = "model"
                return jax.sharding.NamedSharding(mesh, jax.P(*spec))

            with fx.plan_import(path, RULES, sharding=sharding) as plan:
                read, held = np.max([plan.host_cost(devices) for devices in mesh.devices.reshape(HOSTS, -1)], 0)
            print(f"{name}: reads {read / 1e9:.1f} GB ({read / total:.1%}), holds at most {held / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
