"""Rules found by fluximport from the values in a trace."""

import fluximport as fx

RULES = [
    fx.conv("0", to="Conv_0"),
    # Check s=4 for a model of another size: `like` cannot supply it.
    fx.linear("3", to="Dense_0", layout="o (c s) -> (s c) o", s=4),
]
