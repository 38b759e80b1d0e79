"""Reading the base of a rotary embedding from its table of angles.

The angle of position `p` and pair `i`, of `n` pairs, is `p * base ** (-i / n)`. So the step from one position to the
next is a geometric series that starts at 1, and its ratio gives the base.
"""

import numpy as np

from fluximport.parity.recording import Array

# Frequencies that were rounded to 16 bits still count as a geometric series.
_SLACK = 0.01


def base_of_angles(angles: Array) -> float | None:
    """The base, if `angles` is a rotary table with positions on some axis and the pairs on the last."""
    table = np.squeeze(angles)
    if table.ndim < 2 or not table.size:
        return None
    for axis in range(table.ndim - 1):
        by_position = np.moveaxis(table, axis, 0)
        first_two = by_position[:2].reshape(2, -1, table.shape[-1])[:, 0].astype(np.float64)
        if base := base_of_frequencies(first_two[1] - first_two[0]):
            return base
    return None


def base_of_frequencies(frequencies: Array) -> float | None:
    """The base, to three digits. Each frequency may occur twice, as it does where both halves of a head turn."""
    series = np.unique(frequencies)[::-1]
    if len(series) < 2 or not series[-1] > 0 or not abs(series[0] - 1) < _SLACK:
        return None
    exponents = np.arange(len(series)) / len(series)
    logarithms = -np.log(series)
    log_base = (exponents @ logarithms) / (exponents @ exponents)
    if np.abs(logarithms - exponents * log_base).max() > _SLACK:
        return None
    return float(f"{np.exp(log_base):.3g}")


def explain(in_pytorch: float, in_port: float) -> str:
    return (
        f"The rotary base (rope theta) is {in_pytorch:.10g} in PyTorch and {in_port:.10g} in JAX. "
        f"Use {in_pytorch:.10g}."
    )
