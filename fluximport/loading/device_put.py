"""Handing many host buffers to JAX. A compiled call takes one for a fifth of what `jax.device_put` costs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
from numpy.typing import NDArray

# It takes this many buffers to pay for a compilation.
_WORTH_COMPILING = 1000
# The call may copy a buffer that `jax.device_put` would adopt.
_SMALL_BYTES = 128 << 10


def put_all(buffers: Sequence[NDArray[Any]], destinations: Sequence[Any]) -> list[jax.Array]:
    """`jax.device_put` of each buffer. The arrays may take over the buffers' memory."""
    arrays: dict[int, jax.Array] = {}
    # These transfers are meant, though JAX counts a call's as implicit. Without jit, the call would make none.
    with jax.disable_jit(False), jax.transfer_guard_host_to_device("allow"):
        for call in _calls(buffers, destinations):
            arrays.update(zip(call, _identity([buffers[at] for at in call]), strict=True))
    rest = [at for at in range(len(buffers)) if at not in arrays]
    arrays.update(zip(rest, jax.device_put([buffers[i] for i in rest], [destinations[i] for i in rest]), strict=True))
    return [arrays[at] for at in range(len(buffers))]


def _calls(buffers: Sequence[NDArray[Any]], destinations: Sequence[Any]) -> list[tuple[int, ...]]:
    """The buffers for each call. Every call takes the same shapes and dtypes, so that one compilation serves all."""
    alike = defaultdict(list)
    for at, (buffer, destination) in enumerate(zip(buffers, destinations, strict=True)):
        if destination is None and 0 < buffer.nbytes <= _SMALL_BYTES:
            alike[buffer.shape, buffer.dtype].append(at)
    # Wide calls are slow to compile, and narrow ones leave out the rarer shapes.
    count = max(1, math.isqrt(sum(map(len, alike.values()))))
    arguments = [group[end - count : end] for group in alike.values() for end in range(count, len(group) + 1, count)]
    return list(zip(*arguments, strict=True)) if count * len(arguments) >= _WORTH_COMPILING else []


@jax.jit(donate_argnums=0)
def _identity(arrays: list[Any]) -> list[jax.Array]:
    return arrays
