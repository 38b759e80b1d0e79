"""The cases of `benchmark_import.py` in which a careless reader would fetch the same bytes many times."""

import tempfile
import threading
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from benchmark_remote import Handler, Server
from safetensors.numpy import load_file, save_file

import fluximport as fx


@contextmanager
def served(tensors: dict[str, np.ndarray]) -> Iterator[tuple[Path, Callable[..., float]]]:
    """A file, and a function that imports it over HTTP and gives the bytes fetched as a multiple of its data."""
    sent = []

    class Counting(Handler):
        def answer(self, status: int, length: int, headers: dict[str, str]) -> None:
            sent.append(length if self.command == "GET" else 0)
            super().answer(status, length, headers)

    def fetched(rules: list[fx.Rule], **options: Any) -> float:
        with fx.plan_import(f"http://127.0.0.1:{server.server_port}/{path.name}", rules, **options) as plan:
            sent.clear()
            plan.load()
        return sum(sent) / sum(tensor.nbytes for tensor in tensors.values())

    with tempfile.TemporaryDirectory() as folder, Server(("127.0.0.1", 0), Counting) as server:
        Counting.root = Path(folder)
        save_file(tensors, path := Path(folder, "model.safetensors"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield path, fetched
        server.shutdown()


def permutation() -> str:
    random = np.random.default_rng(0)
    order = random.permutation(2048)
    rules = [fx.param("w", steps=[fx.take(order, axis=1)])]
    with served({"w": random.random((2048, 2048), np.float32)}) as (path, fetched):
        ways = (lambda: fx.import_torch_ckpt(path, rules), lambda: load_file(path)["w"].take(order, axis=1))
        ours, numpy = (min(timeit.repeat(way, number=1)) for way in ways)
        times = f"fluximport {ours:.3f} s; NumPy {numpy:.3f} s; {ours / numpy:.1f}x the time of NumPy"
        return f"{times}; over HTTP, {fetched(rules):.2f}x the file's bytes"


def stacked_by_columns() -> str:
    """The leaf is 384 MiB, which is more than half of `max_host_bytes`."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    rules = [fx.linear("blocks.*"), fx.stack("blocks.{i}", "blocks")]
    weight = np.ones((2048, 2048), np.float32)
    with served({f"blocks.{i}.weight": weight for i in range(24)}) as (_, fetched):
        share = fetched(rules, sharding=jax.sharding.NamedSharding(mesh, jax.P(None, "x")))
    return f"over HTTP to {mesh.size} devices, {share:.2f}x the file's bytes"
