"""Writing from one process what several processes hold.

The first process writes. Whenever it needs a part that it lacks, it names the part to the others, and the one that
holds it sends it. So the writer may read in any order, and no process holds more than a part of another's arrays.
"""

import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from fluximport.errors import CheckpointError, FluxImportError, RuleError
from fluximport.targets.arrays import Corner, Region, as_lazy, corner_of, fetch_region, fetched_in_parts
from fluximport.tensors import LazyTensor

Result = TypeVar("Result")

_SMALLEST_MESSAGE = 1 << 10
_ERRORS = {kind.__name__: kind for kind in (CheckpointError, RuleError)}


def on_first_process(
    leaves: Mapping[str, Any], work: Callable[[dict[str, LazyTensor]], object], *, always: bool = False
) -> None:
    """Call `work` with the leaves as lazy tensors.

    If a process lacks part of a leaf, or with `always`, every process must make this call. Only the first then runs
    `work`, and all return or raise together.
    """
    holders = {name: _holders(leaf) for name, leaf in leaves.items() if isinstance(leaf, jax.Array)}
    is_split = any(len(set(map(frozenset, shards.values()))) > 1 for shards in holders.values())
    if jax.process_count() == 1 or not (is_split or always):
        work({name: as_lazy(leaf, name) for name, leaf in leaves.items()})
    elif jax.process_index():
        _serve(leaves)
    else:
        requests = _Requests()

        def elsewhere(name: str, corner: Corner) -> LazyTensor:
            leaf, owner = leaves[name], min(holders[name][corner])
            fetch = partial(requests.fetch, owner, name, corner, leaf.dtype)
            return fetched_in_parts(fetch, leaf)

        def run() -> None:
            try:
                work({name: as_lazy(leaf, name, partial(elsewhere, name)) for name, leaf in leaves.items()})
            finally:
                requests.close()

        from_process(0, run)


def from_process(owner: int, compute: Callable[[], Result]) -> Result:
    """Run `compute` in one process, and give every process its result, which is JSON data, or its error."""
    if jax.process_count() == 1:
        return compute()
    if jax.process_index() != owner:
        result: Result = _unwrapped(_share(owner))
        return result
    try:
        result = compute()
    except BaseException as error:
        _share(owner, {"error": type(error).__name__, "message": str(error)})
        raise
    _share(owner, {"result": result})
    return result


def _unwrapped(reply: Mapping[str, Any]) -> Any:
    if "error" not in reply:
        return reply["result"]
    if kind := _ERRORS.get(reply["error"]):
        raise kind(reply["message"])
    raise FluxImportError(f"another process failed with {reply['error']}: {reply['message']}")


def _holders(array: jax.Array) -> dict[Corner, set[int]]:
    """The processes that hold each shard."""
    holders: dict[Corner, set[int]] = {}
    indices: Mapping[Any, Any] = array.sharding.devices_indices_map(array.shape)
    for device, index in indices.items():
        holders.setdefault(corner_of(index), set()).add(device.process_index)
    return holders


class _Requests:
    """The first process's side. Its threads take turns, since all processes must see the same order of messages."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._is_closed = False

    def fetch(self, owner: int, name: str, corner: Corner, dtype: np.dtype[Any], region: Region) -> NDArray[Any]:
        with self._turn:
            if self._is_closed:
                raise FluxImportError(f"{name} is held by other processes, which have stopped sending it")
            _share(0, {"owner": owner, "name": name, "corner": corner, "region": region})
            data = _broadcast(owner, _unwrapped(_share(owner)))
        return data.view(dtype).reshape([stop - start for start, stop in region])

    def close(self) -> None:
        with self._turn:
            self._is_closed = True


def _serve(leaves: Mapping[str, Any]) -> None:
    """Send the parts that the first process asks for, until it says how the work ended."""
    while "owner" in (message := _share(0)):
        _send_part(leaves, **message)
    _unwrapped(message)


def _send_part(leaves: Mapping[str, Any], owner: int, name: str, corner: list[int], region: Region) -> None:
    parts = []

    def fetch() -> int:
        shards = {corner_of(shard.index): shard.data for shard in leaves[name].addressable_shards}
        parts.append(np.ascontiguousarray(fetch_region(shards[tuple(corner)], region)).reshape(-1).view(np.uint8))
        return parts[0].size

    try:
        size = from_process(owner, fetch)
    except Exception:
        # The first process hears of the failure too, and ends the work with it.
        return
    _broadcast(owner, size, *parts)


def _share(owner: int, message: object = None) -> Any:
    """The owner's message, in every process."""
    data = np.frombuffer(json.dumps(message).encode(), np.uint8)
    size = _broadcast(owner, 8, np.array([data.size], np.int64).view(np.uint8)).view(np.int64)[0]
    return json.loads(_broadcast(owner, int(size), data).tobytes())


def _broadcast(owner: int, size: int, data: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    """The owner's bytes, in every process. JAX broadcasts by adding zeros, which is exact only for integers."""
    # Each size is compiled, so there are few.
    padded = np.zeros(max(_SMALLEST_MESSAGE, 1 << (size - 1).bit_length()), np.uint8)
    is_source = jax.process_index() == owner
    if is_source and data is not None:
        padded[:size] = data
    # A compiled program holds the lines that called it, and on CPUs, JAX 0.12 waits for ever in a collective whose
    # processes came by different lines, as a sender and a receiver do. A new thread has the same stack in all of them.
    # It is also free of any mesh that the caller has set.
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(multihost_utils.broadcast_one_to_all, padded.view(np.uint32), is_source).result()
    return np.asarray(received, np.uint32).view(np.uint8)[:size]
