"""One of two `jax.distributed` processes, started by test_two_processes.py."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fluximport as fx
from scripts.examples import port_smollm2
from tests.saving.processes import join
from tests.support import counting_reads


def by_kernel_axis(mesh, axis):
    def sharding(path, leaf):
        spec = [None] * leaf.ndim
        if path.endswith("kernel"):
            spec[axis] = "model"
        return NamedSharding(mesh, P(*spec))

    return sharding


def load_counting(plan):
    with counting_reads() as counts:
        return plan.load(), sum(counts)


def main(rank, port, source, folder, tokens):
    join(rank, port)
    mesh, report = Mesh(np.array(jax.devices()), ("model",)), {}
    for name, axis in (("inputs", -2), ("outputs", -1)):
        plan = fx.plan_import(source, port_smollm2.RULES, like=port_smollm2.like, sharding=by_kernel_axis(mesh, axis))
        model, read = load_counting(plan)
        # The file is bfloat16, and the rows are float32.
        kernels = sum(row.nbytes // 2 for row in plan.rows if row.target.endswith("kernel"))
        others = sum(row.nbytes // 2 for row in plan.rows) - kernels
        report[name] = {"share": (read - others) / kernels, "read": read, "computed": plan.host_cost()[0]}
    logits = jax.jit(lambda model: model(np.array(tokens)), out_shardings=NamedSharding(mesh, P()))(model)
    np.save(folder / f"logits{rank}.npy", np.asarray(logits))

    part = nnx.state(model.layers.self_attn.k_proj)
    for _ in range(2):
        fx.save_params({"part": part, "step": 3}, folder / "orbax")
    restored = fx.load_params(folder / "orbax", sharding=by_kernel_axis(mesh, -2))
    report["restored"] = bool(jax.jit(lambda a, b: (a == b).all())(restored["part"]["kernel"], part["kernel"][...]))
    (folder / f"report{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], Path(sys.argv[4]), json.loads(sys.argv[5]))
