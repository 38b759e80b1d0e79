"""Telling apart the three kinds of operand of a `scan`.

A scan's equation lists its operands in one row: the constants that every turn reads, then the carry that each turn
hands to the next, then the arrays of which each turn gets one entry. Its results are the last carry, then the stacks.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ScanCounts(NamedTuple):
    """How many of a scan's operands are constants, and how many are carried. The rest are scanned."""

    constants: int
    carried: int


def scan_counts(params: Mapping[str, Any]) -> ScanCounts:
    """Read the counts from the parameters of a scan's equation."""
    if "num_consts" in params:
        # JAX 0.10, the last for Python 3.11, states the counts. Later ones keep a tree of the three groups.
        return ScanCounts(params["num_consts"], params["num_carry"])
    constants, carried, _scanned = params["ft_in"].unpack()
    return ScanCounts(len(constants), len(carried))
