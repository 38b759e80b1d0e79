"""Time reading 1 GB in 8 shards from a server on 127.0.0.1 that adds 30 ms to each request.

    python scripts/benchmarks/benchmark_remote.py [--repeats 5]

fluximport opens the folder and reads every tensor. It is compared with plain ranged reads of the same files into
memory, 16 at a time and 8 MiB each, which are told the files' names and sizes: through the same fsspec client, and
through bare sockets. The server runs in another process, and answers as an HTTP server and as S3.
"""

import argparse
import http.client
import http.server
import json
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import fsspec
import numpy as np
import safetensors.numpy

import fluximport as fx

DELAY_SECONDS = 0.03
SHARDS, TENSORS, SHAPE = 8, 8, (1024, 3816)
READERS, BLOCK_BYTES = 16, 8 << 20
Fetch = Callable[[str, int, memoryview], None]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    root: Path

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        time.sleep(DELAY_SECONDS)
        url = urlsplit(self.path)
        path = self.root / url.path.lstrip("/")
        if prefix := parse_qs(url.query).get("prefix"):
            body = f"<ListBucketResult><KeyCount>{int((path / prefix[0]).is_dir())}</KeyCount></ListBucketResult>"
            self.answer(200, len(body), {})
            self.wfile.write(body.encode())
        elif not path.is_file():
            self.answer(404, 0, {})
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            size = path.stat().st_size
            start, stop = int(wanted[1]), min(int(wanted[2]) + 1, size)
            self.answer(206, stop - start, {"Content-Range": f"bytes {start}-{stop - 1}/{size}"})
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)
        else:
            self.answer(200, path.stat().st_size, {})

    def answer(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length), "ETag": '"1"'}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments: Any) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *arguments: Any) -> None:
        """Clients drop connections that they no longer need."""


def serve(root: Path, ports: Any) -> None:
    Handler.root = root
    server = Server(("127.0.0.1", 0), Handler)
    ports.put(server.server_port)
    server.serve_forever()


def write(folder: Path) -> dict[str, int]:
    """Each tensor holds its own number. The result has each shard's size."""
    folder.mkdir(parents=True)
    homes = {f"w.{n}": f"model-{n // TENSORS + 1:05}-of-{SHARDS:05}.safetensors" for n in range(SHARDS * TENSORS)}
    for shard in set(homes.values()):
        tensors = {name: np.full(SHAPE, int(name[2:]), np.float32) for name in homes if homes[name] == shard}
        safetensors.numpy.save_file(tensors, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return {shard: (folder / shard).stat().st_size for shard in homes.values()}


def read_ranges(fetch: Fetch, sizes: dict[str, int]) -> object:
    files = {name: np.empty(size, np.uint8) for name, size in sizes.items()}
    blocks = [(name, start) for name, size in sizes.items() for start in range(0, size, BLOCK_BYTES)]
    with ThreadPoolExecutor(READERS) as pool:
        for job in [pool.submit(fetch, name, at, files[name].data[at : at + BLOCK_BYTES]) for name, at in blocks]:
            job.result()
    return files


def through_fsspec(url: str, options: dict[str, Any]) -> Fetch:
    system, path = fsspec.core.url_to_fs(url, **options)

    def fetch(name: str, start: int, out: memoryview) -> None:
        out[:] = system.cat_file(f"{path.rstrip('/')}/{name}", start=start, end=start + len(out))

    return fetch


def through_sockets(port: int) -> Fetch:
    local = threading.local()

    def fetch(name: str, start: int, out: memoryview) -> None:
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection("127.0.0.1", port)
        local.connection.request(
            "GET", f"/bucket/model/{name}", headers={"Range": f"bytes={start}-{start + len(out) - 1}"}
        )
        assert local.connection.getresponse().readinto(out) == len(out)

    return fetch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as root:
        sizes = write(Path(root, "bucket", "model"))
        ports: Any = multiprocessing.Queue()
        multiprocessing.Process(target=serve, args=(Path(root), ports), daemon=True).start()
        endpoint = f"http://127.0.0.1:{(port := ports.get())}"
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        s3 = {"anon": True, "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}
        s3["config_kwargs"] = {"max_pool_connections": 2 * READERS}
        print(f"{'GB/s':6}{'fluximport':>12}{'same client':>13}{'share':>7}{'sockets':>9}{'share':>7}")
        for url, options in ((f"{endpoint}/bucket/model/", {}), ("s3://bucket/model", s3)):
            ways = [
                partial(fx.read_state_dict, url, storage_options=options),
                partial(read_ranges, through_fsspec(url, options), sizes),
                partial(read_ranges, through_sockets(port), sizes),
            ]
            assert all((array == int(name[2:])).all() for name, array in ways[0]().items())
            seconds = [[timed(way) for way in ways] for _ in range(repeats)]
            ours, client, sockets = sum(sizes.values()) / 1e9 / np.min(seconds, axis=0)
            protocol = url.partition(":")[0]
            print(f"{protocol:6}{ours:12.2f}{client:13.2f}{ours / client:7.0%}{sockets:9.2f}{ours / sockets:7.0%}")


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
