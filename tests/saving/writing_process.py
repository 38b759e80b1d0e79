"""One of the two processes of test_many_hosts.py."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import fluximport as fx
from fluximport.saving import hosts
from fluximport.targets import arrays
from tests.saving.processes import join

PART_BYTES = 4096
SPECS = {"rows": P("host"), "columns": P(None, ("host", "device")), "both": P("device", "host"), "copied": P()}


def values():
    random = np.random.default_rng(0)
    tree = {name: {"kernel": random.standard_normal((64, 64)).astype(np.float32)} for name in SPECS}
    # Adding zeros, as a broadcast of floats does, would lose this sign.
    tree["rows"]["kernel"][-1, -1] = -0.0
    tree["both"]["kernel"] = tree["both"]["kernel"].astype(jnp.bfloat16)
    return tree


def main(rank, port, folder, bucket):
    def broadcast(owner, size, data=None):
        sizes.append(size)
        return plain_broadcast(owner, size, data)

    join(rank, port)
    sizes, plain_broadcast, refusals = [], hosts._broadcast, []
    hosts._broadcast, arrays._FETCH_BYTES = broadcast, PART_BYTES
    mesh = jax.make_mesh((2, 2), ("host", "device"))
    jax.set_mesh(mesh)
    params = {name: jax.device_put(leaves, jax.NamedSharding(mesh, SPECS[name])) for name, leaves in values().items()}

    for path in (folder / "notes.safetensors", folder):
        try:
            fx.save_params(params, path)
        except fx.CheckpointError as error:
            refusals.append(str(error))
    for path in (folder / "p.safetensors", f"{bucket}/p.safetensors", f"{bucket}/orbax"):
        fx.save_params(params, path)
        np.testing.assert_array_equal(fx.load_params(path)["rows"]["kernel"], values()["rows"]["kernel"])
    arrays.is_on_host = lambda array: False
    fx.save_params(params, folder / "accelerator.safetensors")
    template = {f"{name}.weight": np.zeros_like(leaves["kernel"]) for name, leaves in values().items()}
    fx.export_torch_ckpt(params, folder / "m.pt", [fx.linear("*")], template=template)
    fx.export_torch_ckpt(params, f"{bucket}/shards", [fx.linear("*")], template=template, max_shard_bytes=20_000)
    (folder / f"report{rank}.json").write_text(json.dumps({"refusals": refusals, "largest": max(sizes)}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4])
