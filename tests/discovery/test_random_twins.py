"""Discovery recovers a JAX twin that was made by a random chain of steps and renamings."""

import contextlib

import pytest

import fluximport as fx
from tests.discovery.random_twins import Sizes, Twin

TOY = Sizes(depth=2, d=12, k=2, g=3, h=10, f=14)
LARGE = Sizes(depth=3, d=16, k=3, g=2, h=8, f=20)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_twin_is_found_and_its_rules_are_never_wrong_at_another_size(seed):
    twin = Twin(seed)
    found = twin.pair(TOY).discover()
    assert found.ok, f"{twin}\n{found}"
    twin.pair(TOY._replace(depth=3, d=16, f=20)).check(found.rules)
    # Where a leaf merges the axes of the heads, no shape may give their counts. Then the rules refuse other heads.
    with contextlib.suppress(fx.RuleError):
        twin.pair(LARGE).check(found.rules)
