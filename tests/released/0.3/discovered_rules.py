"""Rules found by fluximport from the values in a trace."""

import numpy as np

import fluximport as fx

RULES = [
    fx.derive(["log_gain"], "log_gain_exp", lambda a: np.exp(a), inverse=lambda leaf, a: np.log(leaf)),
    fx.split("fused", ["first", "second"]),
    fx.norm("norm", to="", leaf=("scale", "shift")),
    fx.linear("first", to="", leaf="gate"),
    fx.linear("second", to="", leaf="up"),
    fx.param("log_gain_exp", to="gain"),
]

# fluximport replaces this file only while the text above has this checksum: 3fd433e44f1153309e0cefa895f9a338
