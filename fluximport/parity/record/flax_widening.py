"""Running a Flax model that computes in 16 bits in float32 instead, as `record_torch` does with a PyTorch model.

Rounding in bfloat16 leaves errors of a few percent, which would hide another activation or a wrong scale.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax

from fluximport.dataflow.evaluation import Evaluation
from fluximport.dataflow.widening import Widening, is_narrow
from fluximport.parity.record.callbacks import wait_for
from fluximport.parity.record.recorder import GELU_CONSTANTS, arrays_in

_QUICK_GELU = 1.702


def run_in_float32(call: Callable[[Any], Any], state: Any) -> list[str]:
    """Run `call(state)` with float32 for every 16-bit value. Return a few words for each thing that stays rounded."""
    leaves, structure = jax.tree.flatten(state)
    positions = [at for at, leaf in enumerate(leaves) if is_narrow(getattr(leaf, "dtype", None))]

    def with_weights(*weights: Any) -> list[Any]:
        traced = dict(zip(positions, weights, strict=True))
        output = call(jax.tree.unflatten(structure, [traced.get(at, leaf) for at, leaf in enumerate(leaves)]))
        return [array for _, array in arrays_in(output) if isinstance(array, jax.Array)]

    weights = [leaves[at] for at in positions]
    widening = Widening(jax.make_jaxpr(with_weights)(*weights), _usual_constants(leaves))
    wait_for(Evaluation(widening.program, weights).run())
    return [*(["its weights"] if weights else []), *widening.still_rounded]


def _usual_constants(leaves: Iterable[Any]) -> list[float]:
    """The numbers that JAX may have rounded while it traced: GELU's, and the root of a width or a head's size."""
    widths = {size for leaf in leaves for size in getattr(leaf, "shape", ())}
    small = {(width, size) for width in widths for size in range(1, math.isqrt(width) + 1) if width % size == 0}
    divisors = {size for _, size in small} | {width // size for width, size in small}
    return [*GELU_CONSTANTS, _QUICK_GELU, *map(math.sqrt, divisors)]
