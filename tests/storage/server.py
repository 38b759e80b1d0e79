"""An HTTP server on loopback that serves ranges, and misbehaves on request."""

import http.server
import re
import threading
import zlib
from contextlib import contextmanager, suppress
from urllib.parse import unquote, urlsplit


class Handler(http.server.BaseHTTPRequestHandler):
    """`server.fault(number)` says how to answer each request, in turn: None is faithfully.

    A fault is a status, a status with headers, or the name of a way to misbehave. `server.describe(path, data)` gives
    the headers that say which version a file is.
    """

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        with server.lock:
            server.requests += 1
            fault = server.fault(server.requests)
        if fault == "stall":
            server.stalled.set()
            return server.stopping.wait()
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if server.has_folders and any(name.startswith(f"{path}/") for name in server.files):
            return self.answer(301, {"Location": f"{path}/"})
        if isinstance(fault, int):
            return self.answer(fault, {})
        if path not in server.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"} | server.describe(path, None))
        data = server.files[path]
        headers = server.describe(path, data)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or fault in ("no ranges", "no length"):
            return self.answer(200, headers, data, fault)
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= stop:
            return self.answer(416, {})
        if fault == "short":
            stop = start + max(1, (stop - start) * 2 // 3)
        if fault == "shifted" and start:
            start, stop = start - 1, stop - 1
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.answer(206, headers, data[start:stop], fault)

    def answer(self, status, headers, body=b"", fault=None):
        self.send_response(status)
        for name, value in (headers | ({} if fault == "no length" else {"Content-Length": len(body)})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            body = {"drop": body[: len(body) // 2], "drop long": body[:100_000]}.get(fault, body)
            with self.server.lock:
                self.server.sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64
    has_folders = True

    def describe(self, path, data):
        return {} if data is None else {"ETag": f'"{zlib.crc32(data)}"', "X-Repo-Commit": "c" * 40}


@contextmanager
def serving():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.fault, server.lock = {}, lambda number: None, threading.Lock()
        server.requests = server.sent = 0
        server.stalled, server.stopping = threading.Event(), threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()
