"""A stalled read holds up neither an error, nor Ctrl-C, nor the end of the process."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from fluximport import CheckpointError
from fluximport.tensors import Storage, Strided, map_on_threads


def test_an_error_does_not_wait_for_a_stalled_read():
    released, finished = threading.Event(), threading.Event()

    class Stalling(Storage):
        name, size, gap_bytes, block_bytes, readers = "test", 2048, 1 << 20, 1024, 2

        def read_into(self, offset, buffers):
            if offset:
                raise CheckpointError("the second request failed")
            released.wait(60)
            finished.set()

    with pytest.raises(CheckpointError, match="second request"):
        Strided.row_major(Stalling(), 0, (2048,), np.uint8).read()
    assert not finished.is_set()
    released.set()


def test_ctrl_c_ends_the_process_during_a_stalled_read():
    program = """
import os, signal, threading
from fluximport.tensors import Storage, Strided

class Stalling(Storage):
    name, size = "test", 1 << 20
    def read_into(self, offset, buffers):
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
Strided.row_major(Stalling(), 0, (1 << 20,), "u1").read()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.stderr.rstrip().endswith("KeyboardInterrupt")


def test_a_map_keeps_its_order_and_raises_errors():
    assert map_on_threads(str, range(50), 4) == list(map(str, range(50)))
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda number: 1 / number, range(3), 2)
