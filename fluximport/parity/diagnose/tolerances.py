"""Which tolerance each compared output is held to."""

import math

from fluximport.parity.align.pairs import OutputPair
from fluximport.parity.closeness import Error, Match, default_rtol, rounding_of
from fluximport.parity.row import Row
from fluximport.text import format_shape

# One layer seldom makes the rounding before it this many times larger, and a fault usually does.
_JUMP = 5
_MOST_GROWTH = 10
# The tolerances of 16-bit types are too wide to widen further.
_WIDEST_TO_GROW = 1e-4


class Tolerances:
    """The user's tolerances or else the defaults, which depend on the outputs that were compared before."""

    def __init__(self, rtol: float | None, atol: float | None) -> None:
        self.has_defaults = rtol is None and atol is None
        self.widened: list[OutputPair] = []
        """The pairs whose error has passed the default tolerance a little at a time, as rounding does."""
        self._rtol, self._atol = rtol, atol or 0.0
        self._rtols: dict[OutputPair, float] = {}
        self._coarsest = self._peak = 0.0
        self._has_jumped = False

    def row(self, pair: OutputPair) -> Row:
        """To be called in the order of execution."""
        error = pair.output.error if pair.output else Error(math.inf, 1)
        rtol = default_rtol(pair.a.dtype, pair.b.dtype)
        if rtol and pair.a_module.kind:
            # A float32 layer after a bfloat16 one inherits its rounding.
            rtol = self._coarsest = max(rtol, self._coarsest)
            if self.has_defaults and rtol <= _WIDEST_TO_GROW:
                rtol = self._grown(rtol, pair, error)
        rtol = self._rtols[pair] = rtol if self._rtol is None else self._rtol
        problem = error.problem(rtol, self._atol)
        if pair.output is None:
            problem = f"shape {format_shape(pair.a.shape)} against {format_shape(pair.b.shape)}"
        names = pair.a_call.name(pair.a_key), pair.b_call.name(pair.b_key)
        return Row(pair.link.a, *names, error.absolute, error.relative, error.tolerance(rtol, self._atol), problem)

    def passes(self, pair: OutputPair, match: Match | None) -> bool:
        return match is not None and match.error.is_within(self._rtols[pair], self._atol)

    def _grown(self, rtol: float, pair: OutputPair, error: Error) -> float:
        """A trained model amplifies rounding, so the tolerance follows an error that has never jumped."""
        reach = _JUMP * max(self._peak, rounding_of(pair.a.dtype, pair.b.dtype))
        self._has_jumped |= error.rank > reach
        if self._has_jumped:
            return rtol
        self._peak = max(self._peak, error.rank)
        if error.rank > rtol:
            self.widened.append(pair)
        return min(max(rtol, reach), _MOST_GROWTH * rtol)
