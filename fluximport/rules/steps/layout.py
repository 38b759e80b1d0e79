"""The step `rearrange`, which turns einops notation into reshapes and transposes so that the result stays a view.

On a tensor [512, 768], `(n h) d -> d n h` with `h=64` is `reshape(8, 64, 768)` and then `transpose(2, 0, 1)`.

A size that is left out is solved from the leaf's shape. Each axis on either side is one equation, so for a leaf
[768, 8, 64] they are `n * h = 512`, `d = 768`, `n = 8` and `h = 64`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fluximport.errors import RuleError
from fluximport.rules.calls import Call
from fluximport.rules.steps.step import Step, Wanted, reshape, transpose
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor

_AXIS = re.compile(r"\([^()]*\)|[^\s()]+")


class _EinopsSteps:
    """Stands in for an array and for its library, and notes the steps that einops asks for."""

    def __init__(self, shape: Sequence[int], steps: tuple[Step, ...] = ()) -> None:
        self.shape = tuple(shape)
        self.ndim = len(shape)
        self.steps = steps

    def __array_namespace__(self) -> Any:
        return _EinopsSteps

    def reshape(self, shape: Sequence[int]) -> "_EinopsSteps":
        return _EinopsSteps(shape, (*self.steps, reshape(shape)))

    def permute_dims(self, axes: Sequence[int]) -> "_EinopsSteps":
        return _EinopsSteps([self.shape[axis] for axis in axes], (*self.steps, transpose(axes)))


@lru_cache(maxsize=1024)
def _steps(pattern: str, sizes: tuple[tuple[str, int], ...], shape: tuple[int, ...]) -> tuple[Step, ...]:
    """The reshapes and transposes of a pattern. It raises `Mismatch` with einops' own words."""
    from einops import EinopsError, array_api  # Only an import with a layout pays for loading this.

    recorder: Any = _EinopsSteps(shape)
    try:
        steps: tuple[Step, ...] = array_api.rearrange(recorder, pattern, **dict(sizes)).steps
    except EinopsError as error:
        raise Mismatch(str(error).splitlines()[-1].strip()) from error
    return steps


@lru_cache(maxsize=1024)
def _axis_groups(side: str) -> Sequence[str]:
    """The axes of one side of a pattern, each a name or a group in brackets."""
    return tuple(_AXIS.findall(side))


@dataclass(frozen=True, repr=False)
class Rearrange(Step):
    """The step `rearrange`, and the `layout=` of `linear`."""

    pattern: str
    sizes: tuple[tuple[str, int], ...]
    """The sizes that are given, in the order of their names."""

    @classmethod
    def of(cls, pattern: str, sizes: Mapping[str, int]) -> "Rearrange":
        if not isinstance(pattern, str) or pattern.count("->") != 1:
            raise RuleError(f"a layout is in einops notation, such as '(n h) d -> d n h', not {pattern!r}")
        return cls(pattern, tuple(sorted(sizes.items())))

    @property
    def call(self) -> Call:
        return Call.of("rearrange", self.pattern, **dict(self.sizes))

    @property
    def _before(self) -> Sequence[str]:
        return _axis_groups(self.pattern.partition("->")[0])

    @property
    def _after(self) -> Sequence[str]:
        return _axis_groups(self.pattern.partition("->")[2])

    def do(self, tensor: LazyTensor) -> LazyTensor:
        for step in self._steps_for(tensor):
            tensor = step.do(tensor)
        return tensor

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        trail = []
        for step in self._steps_for(original):
            trail.append((step, original))
            original = step.do(original)
        for step, before in reversed(trail):
            result = step.undo(result, before)
        return result

    @property
    def needs_model(self) -> bool:
        return True

    @property
    def result_rank(self) -> int:
        return len(self._after)

    def fit(self, shape: tuple[int, ...], wanted: Wanted) -> "Rearrange":
        before, sizes = _equations(self._before, shape), dict(self.sizes)
        if _solve(before, sizes).keys() >= {name for names, _ in before for name in names}:
            return self
        solved = _solve(before + _equations(self._after, wanted or ()), sizes)
        # einops finds the last size in each group by itself, and says so plainly if it does not divide.
        implied = {max(names, key=lambda name: name not in sizes) for names, _ in before if names}
        return Rearrange.of(self.pattern, {n: size for n, size in solved.items() if n in sizes or n not in implied})

    def wanted_before(self, wanted: tuple[int | None, ...]) -> Wanted:
        return None

    def of_axis(self, axis: int) -> "Rearrange":
        """The layout of a vector that runs along one axis of the input, as a bias does."""
        names = self._before[axis].strip("()").split()
        after = []
        for group in self._after:
            kept = [name for name in group.strip("()").split() if name in names]
            after += [f"({' '.join(kept)})"] if len(kept) > 1 else kept
        sizes = {name: size for name, size in self.sizes if name in names}
        return Rearrange.of(f"{self._before[axis]} -> {' '.join(after)}", sizes)

    def moved_last(self, result: tuple[int, ...]) -> dict[int, int]:
        """For each axis of the result whose last part came first in the input: the size of that part."""
        if "..." in self.pattern:
            return {}
        before, after = ([group.strip("()").split() for group in side] for side in (self._before, self._after))
        sizes = _solve(_equations(self._after, result), dict(self.sizes))
        return {
            axis: sizes[names[-1]]
            for axis, names in enumerate(after)
            if names[1:] and names[-1] in sizes and [names[-1], *names[:-1]] in before
        }

    def _steps_for(self, tensor: LazyTensor) -> tuple[Step, ...]:
        if "..." not in self.pattern and len(self._before) != tensor.ndim:
            raise self.mismatch(tensor, f"it needs rank {len(self._before)}, and this is rank {tensor.ndim}")
        try:
            return _steps(self.pattern, self.sizes, tensor.shape)
        except Mismatch as error:
            raise self.mismatch(tensor, str(error)) from error


Equation = tuple[list[str], int]
"""The names of some axes, and the product of their sizes."""


def _equations(groups: Sequence[str], shape: Sequence[int | None]) -> list[Equation]:
    if "..." in groups:
        at = groups.index("...")
        groups = [*groups[:at], *["..."] * (len(shape) - len(groups) + 1), *groups[at + 1 :]]
    pairs = zip(groups, shape, strict=True) if len(groups) == len(shape) else ()
    known = ((group.strip("()").split(), size) for group, size in pairs if size and "..." not in group)
    return [([name for name in names if name != "1"], size) for names, size in known]


def _solve(equations: Sequence[Equation], given: Mapping[str, int]) -> dict[str, int]:
    """Every size that the equations settle, one unknown at a time."""
    sizes = dict(given)
    for _ in equations:
        for names, product in equations:
            known = math.prod(sizes[name] for name in names if name in sizes)
            if len(unknown := [name for name in names if name not in sizes]) == 1 and known and not product % known:
                sizes[unknown[0]] = product // known
    return sizes


def named_size(steps: Sequence[Step], result: tuple[int, ...], axis: str) -> int | None:
    """The size of an axis that the last layout among the steps names, given the shape of their result."""
    wanted: Wanted = result
    for step in reversed(steps):
        if isinstance(step, Rearrange) and wanted:
            return _solve(_equations(step._after, wanted), dict(step.sizes)).get(axis)
        wanted = wanted and step.wanted_before(wanted)
    return None


def rearrange(pattern: str, /, **sizes: int) -> Step:
    """Split, permute and merge axes, in einops notation.

    Args:
        pattern: The axes before and after, such as `"(n h) d -> d n h"`.
        **sizes: The sizes of the axes that the tensor's shape does not give. In `layer` and `param`, those that the
            leaf's shape in `like` gives may be left out too.

    Returns:
        A step.

    Examples:
        >>> weights = {"w": np.arange(4.0)}
        >>> step = fx.rearrange("(a b) -> (b a)", a=2)
        >>> fx.import_torch_ckpt(weights, [fx.param("w", [step])])["params"]["w"].tolist()
        [0.0, 2.0, 1.0, 3.0]
    """
    return Rearrange.of(pattern, sizes)
