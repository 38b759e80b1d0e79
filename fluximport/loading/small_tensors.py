"""Placing thousands of small tensors. A compiled call takes one for a fifth of what `jax.device_put` costs."""

import math
from collections.abc import Iterable
from typing import Any

import jax

from fluximport.progress import Advance
from fluximport.tensors import Copier, LazyTensor, group_alike

# It takes this many tensors to pay for a compilation.
_WORTH_COMPILING = 1000
# The call copies a buffer that `jax.device_put` would adopt.
_SMALL_BYTES = 32 << 10
_ROUND_BYTES = 32 << 20


def place_small(tensors: dict[int, LazyTensor], max_host_bytes: int, advance: Advance) -> dict[int, jax.Array]:
    """Read onto the default device those of the tensors that gain by it, and leave out the others."""
    groups = group_alike(tensors.items(), _SMALL_BYTES) if len(tensors) >= _WORTH_COMPILING else []
    # Every call takes as many of each group, so that one compilation serves all. Wide calls are slow to compile, and
    # narrow ones leave out the rarer layouts.
    calls = max(1, 2 * math.isqrt(sum(len(group.keys) for group in groups)))
    shares = [(group, share) for group in groups if (share := len(group.keys) // calls)]
    call_bytes = sum(share * group.windows[0].nbytes for group, share in shares)
    if calls * sum(share for _, share in shares) < _WORTH_COMPILING or call_bytes > max_host_bytes:
        return {}
    arrays: dict[int, jax.Array] = {}
    step = max(1, min(max_host_bytes, _ROUND_BYTES) // call_bytes)
    with Copier() as copier:
        for start in range(0, calls, step):
            count = min(step, calls - start)
            parts = [group.part(start * share, (start + count) * share) for group, share in shares]
            reads = copier.group()
            stacks = [part.start_reading(copier, reads) for part in parts]
            reads.wait()
            placed = _put(stacks, count)
            arrays.update(zip((key for part in parts for key in part.keys), placed, strict=True))
            advance(count * call_bytes)
    return arrays


def _put(stacks: Iterable[Any], calls: int) -> list[jax.Array]:
    """Each row of each stack as an array. Call `i` takes every row whose place among them all is `i`, modulo `calls`."""
    rows = [row for stack in stacks for row in stack]
    # These transfers are meant, though JAX counts a call's as implicit. Without jit, the call would make none.
    with jax.disable_jit(False), jax.transfer_guard_host_to_device("allow"), jax.set_mesh(None):
        for call in range(calls):
            rows[call::calls] = _identity(rows[call::calls])
    # The host's buffers are in use until the calls are done.
    jax.block_until_ready(rows[:calls])
    return rows


@jax.jit(donate_argnums=0)
def _identity(arrays: list[Any]) -> list[jax.Array]:
    return arrays
