"""A quick sample of `scripts/mutate_ports.py`."""

import jax.numpy as jnp
import pytest

from tests.discovery import language_models, other_models
from tests.verification.mutants import SMALLEST_CHANGE, RightPort


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dtype", "faults"),
    [
        (other_models.towers, jnp.float32, ["swap two weights", "swap outputs", "drop a weight"]),
        (other_models.vit, jnp.bfloat16, ["transpose a weight", "change an activation"]),
        (language_models.gpt2, jnp.bfloat16, ["scale a weight", "drop a block", "change a constant"]),
    ],
)
def test_the_original_passes_and_each_mutant_is_refused(make, dtype, faults):
    port = RightPort(make, dtype)
    assert port.original, port.original
    for fault in faults:
        # Some faults change nothing, as in a key's bias.
        outcomes = (port.outcome(fault, seed) for seed in range(10))
        outcome = next(outcome for outcome in outcomes if outcome.change > SMALLEST_CHANGE)
        assert outcome.verdict.compared and not outcome.verdict, fault
