"""Placing thousands of small tensors. A compiled call takes one for an eighth of what `jax.device_put` costs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fluximport.data_moves import only_moving_data
from fluximport.progress import Advance
from fluximport.tensors import Alike, Copier, LazyTensor, group_alike

# It takes this many tensors to pay for a compilation, and this many for each argument that it has.
_WORTH_COMPILING = 1000
_WORTH_AN_ARGUMENT = 8
_SPEED_UP = 8
# The call copies each buffer. Past this size it is cheaper to let `jax.device_put` adopt it.
_SMALL_BYTES = 32 << 10
_ROUND_BYTES = 32 << 20

Shares = Sequence[tuple[Alike, int]]
"""Groups, and how many of each a call takes. All calls are alike, so that one compilation serves them."""


def place_small(tensors: Mapping[int, LazyTensor], max_host_bytes: int, advance: Advance) -> dict[int, jax.Array]:
    """Read onto the default device those of the tensors that gain by it, and leave out the others."""
    if len(tensors) < _WORTH_COMPILING:
        return {}
    calls, shares = _plan_calls(group_alike(tensors.items(), _SMALL_BYTES))
    count = sum(min(len(group.keys), calls * share) for group, share in shares)
    call_bytes = sum(share * group.example.nbytes for group, share in shares)
    round_bytes = min(max_host_bytes // 2, _ROUND_BYTES)
    if count < _WORTH_COMPILING or call_bytes > round_bytes:
        return {}
    arrays: dict[int, jax.Array] = {}
    with Copier() as copier:
        # Each round is read while the one before is placed. The first is a single call, which has the compiling to do.
        current = _Round(copier, shares, range(1))
        for span in itertools.pairwise([*range(1, calls, round_bytes // call_bytes), calls]):
            upcoming = _Round(copier, shares, range(*span))
            arrays |= current.place(advance)
            current = upcoming
        return arrays | current.place(advance)


def _plan_calls(groups: Sequence[Alike]) -> tuple[int, Shares]:
    """A number of calls that balances the cost of compiling wide ones against that of making many."""
    sizes = [len(group.keys) for group in groups]
    calls = max(_WORTH_AN_ARGUMENT, min(2 * math.isqrt(sum(sizes)), max(sizes, default=0)))
    # What is left of a group gets one more argument, which the last calls fill with zeros, unless it is too little.
    enough = max(_WORTH_AN_ARGUMENT, calls // _SPEED_UP)
    shares = [size // calls + (size % calls >= enough) for size in sizes]
    return calls, [(group, share) for group, share in zip(groups, shares, strict=True) if share]


class _Round:
    """The tensors of some consecutive calls. They begin to be read at once."""

    def __init__(self, copier: Copier, shares: Shares, calls: range) -> None:
        self._calls = len(calls)
        self._reads = copier.group()
        self._parts = [(group.part(calls.start * share, calls.stop * share), share) for group, share in shares]
        self._stacks = [part.start_reading(copier, self._reads) for part, _ in self._parts]

    def place(self, advance: Advance) -> dict[int, jax.Array]:
        self._reads.wait()
        keys: list[int | None] = []
        values: list[Any] = []
        for (part, share), stack in zip(self._parts, self._stacks, strict=True):
            spare = self._calls * share - len(stack)
            keys += [*part.keys, *[None] * spare]
            values += [*stack, *[np.zeros(stack.shape[1:], stack.dtype)] * spare]
        with only_moving_data():
            for call in range(self._calls):
                values[call :: self._calls] = _identity(values[call :: self._calls])
        # The host's buffers are in use until each call is done.
        jax.block_until_ready(values[: self._calls])
        advance(sum(stack.nbytes for stack in self._stacks))
        return {key: array for key, array in zip(keys, values, strict=True) if key is not None}


@jax.jit(donate_argnums=0)
def _identity(arrays: list[Any]) -> list[jax.Array]:
    return arrays
