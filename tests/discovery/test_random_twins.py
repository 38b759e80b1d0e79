"""Discovery recovers a JAX twin that was made by a random chain of steps and renamings."""

from contextlib import nullcontext, suppress

import pytest

import fluximport as fx
from tests.discovery.random_twins import Sizes, Twin


@pytest.mark.parametrize("seed", range(8))
def test_a_random_twin_is_found_and_its_rules_serve_a_larger_one_or_refuse_it(seed):
    twin, toy = Twin(seed), Sizes(depth=2, d=12, k=2, g=3, h=10, f=14)
    found = twin.pair(toy).discover()
    assert found.ok, f"{twin}\n{found}"
    # The cut of a layer that is fused by head may hold the toy's number of heads, and then refuses another.
    with suppress(fx.RuleError) if twin.torch_qkv == "by head" else nullcontext():
        twin.pair(Sizes(depth=3, d=16, k=4, g=2, h=6, f=20)).check(found.rules)


@pytest.mark.parametrize(
    ("seed", "toy", "real"),
    [
        (24, Sizes(1, 8, k=2, g=3, h=6, f=8), Sizes(1, 8, k=3, g=2, h=6, f=8)),
        (57, Sizes(1, 8, k=1, g=2, h=6, f=12), Sizes(1, 8, k=2, g=2, h=6, f=12)),
    ],
    ids=["other groups of as many heads", "one key head on the last axis"],
)
def test_heads_that_the_toy_could_not_order_are_refused(seed, toy, real):
    found = Twin(seed).pair(toy).discover()
    assert found.ok, found
    with pytest.raises(fx.RuleError, match="Discover them on a toy"):
        Twin(seed).pair(real).check(found.rules)
