"""The rule `derive`, for a leaf that holds a function of the checkpoint's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Pattern, Template
from fluximport.rules.calls import Call
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.rule import Rule
from fluximport.rules.steps.apply import call_on_made_up_values
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import LazyTensor, computed, is_floating
from fluximport.text import format_shape

Function = Callable[..., Any]
# How closely an exported tensor must give the leaf again, relative to the leaf's values.
_INVERSE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Derivation(Operation):
    """A function of whole tensors. Its inverse changes only the first of them."""

    # Not every callable has a hash.
    function: Function = field(hash=False)
    inverse: Function | None = field(default=None, hash=False)

    @cached_property
    def _result_shapes(self) -> dict[tuple[tuple[int, ...], ...], tuple[int, ...]]:
        return {}

    def __repr__(self) -> str:
        return "derive"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        operands = [_in_float32_or_wider(tensor) for tensor in inputs]
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._result_shapes:
            try:
                self._result_shapes[shapes] = call_on_made_up_values(self.function, operands).shape
            except Exception as error:
                listed = ", ".join(map(format_shape, shapes))
                raise Mismatch(f"on made-up values of the shapes {listed}, its function raised {error!r}") from error
        held = np.result_type(np.float32, *(operand.dtype for operand in operands))
        dtype = inputs[0].dtype if is_floating(inputs[0].dtype) and inputs[0].dtype.itemsize > 1 else held
        name = "the result of fx.derive"
        return computed(self.function, operands, self._result_shapes[shapes], dtype, held=held, name=name)

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        if self.inverse is None:
            raise Mismatch("fx.derive has no inverse here. Give it one: fx.derive(..., inverse=...).")
        operands = [result, *map(_in_float32_or_wider, inputs)]
        # Wide, so that it is the export's checked cast that narrows the values.
        first = computed(self._solve, operands, inputs[0].shape, np.float64, name="the inverse of fx.derive")
        return [first, *inputs[1:]]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch("PyTorch trained the tensors before fx.derive, so their moments do not apply. Use fx.fresh.")

    def _solve(self, leaf: NDArray[Any], first: NDArray[Any], *others: NDArray[Any]) -> NDArray[Any]:
        """The values of the first tensor with which the function gives `leaf`."""
        assert self.inverse is not None
        with np.errstate(all="ignore"):
            # The import rounded, so the inverse would alter a tensor whose leaf has not changed since.
            if np.array_equal(np.asarray(self.function(first, *others)).astype(leaf.dtype), leaf):
                return first
            wanted = leaf.astype(np.float64)
            solved = np.asarray(self.inverse(wanted, first, *others), np.float64)
            if solved.shape == first.shape:
                # Where another tensor is zero, the first may have any value.
                solved = np.where(np.isfinite(solved), solved, first)
                floor = _INVERSE_TOLERANCE * np.abs(wanted).mean()
                if np.allclose(self.function(solved, *others), wanted, rtol=_INVERSE_TOLERANCE, atol=floor):
                    return solved
        raise RuleError(
            f"the inverse of fx.derive does not give back a leaf of shape {format_shape(leaf.shape)}. Either the "
            "inverse is wrong, or the leaf has values that the function cannot give, such as a positive -exp(w)."
        )


def _in_float32_or_wider(tensor: LazyTensor) -> LazyTensor:
    is_narrow = is_floating(tensor.dtype) and tensor.dtype.itemsize < 4
    return tensor.astype(np.float32) if is_narrow else tensor


@dataclass(frozen=True, repr=False)
class _DeriveRule(Edit):
    """The pattern matches the first of the tensors."""

    others: tuple[Template, ...]
    into: Template
    operation: Derivation
    shape: tuple[int, ...] | None

    @property
    def call(self) -> Call:
        names = [self.pattern.text, *(other.text for other in self.others)]
        function, inverse = self.operation.function, self.operation.inverse
        return Call.of("derive", names, self.into.text, function, inverse=inverse, shape=self.shape)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        matches = self.pattern.select([*state.candidates(self.pattern), *state.derived_from])
        problems: list[Problem] = []
        for first, captures in matches:
            names = [first, *(template.fill(captures) for template in self.others)]
            try:
                state.add(self.into.fill(captures), self._derived([_take(state, name) for name in names]))
            except Mismatch as mismatch:
                problems.append(self.problem(first, mismatch))
        return EditResult(bool(matches), problems)

    def _derived(self, inputs: Sequence[Value]) -> Value:
        if self.shape not in (None, inputs[0].shape):
            raise Mismatch(
                f"it has the shape {format_shape(inputs[0].shape)}, and the rule was written for another. Check that "
                "the numbers in its function hold for this model, and then change or remove shape=."
            )
        return Value.of(self.operation, inputs)


def _take(state: StateDict, name: str) -> Value:
    """Remove a tensor from the state dict, and keep it for other `derive` rules."""
    if name in state.entries:
        state.derived_from[name] = state.entries.pop(name)
    if name not in state.derived_from:
        raise Mismatch(f"{name} is absent")
    return state.derived_from[name]


def derive(
    names: Sequence[str],
    into: str,
    function: Function,
    *,
    inverse: Function | None = None,
    shape: Sequence[int] | None = None,
) -> Rule:
    """Replace tensors by a function of them, such as a convolution's weight with its batch norm folded in.

    Several `derive` rules may read one tensor, and no other rule sees it afterwards. Planning calls `function` on
    made-up values to learn the shape of its result. Optimizer moments cannot follow this rule, nor can it run under
    `jax.jit`.

    Args:
        names: The tensors. The first is a pattern, and the other names may use its captures.
        into: The name of the result, which may use the captures too.
        function: It gets each tensor whole, as a NumPy array in float32 or wider.
        inverse: An export needs it. It gets the leaf and then the template's tensors, and returns the first tensor
            anew. The others keep the template's values. An inverse that does not give the leaf back is an error.
        shape: The shape that the first tensor must have, where `function` holds a number that may depend on it.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> state = {"w": np.float32([1, 2]), "gain": np.float32([10, 100])}
        >>> rule = fx.derive(["w", "gain"], "scaled", lambda w, g: w * g, inverse=lambda leaf, w, g: leaf / g)
        >>> fx.import_torch_ckpt(state, [rule, fx.param("scaled")])["params"]["scaled"].tolist()
        [10.0, 200.0]
    """
    call = Call.of("derive", names, into, function, inverse=inverse, shape=shape)
    if not isinstance(names, list | tuple) or not names:
        raise RuleError(f"{call}: the first argument is a list of tensors' names")
    if not callable(function) or not (inverse is None or callable(inverse)):
        raise RuleError(f"{call}: the third argument and inverse= are functions of NumPy arrays")
    pattern = Pattern(names[0])
    others = tuple(Template(name, pattern) for name in names[1:])
    operation = Derivation(function, inverse)
    return _DeriveRule(pattern, others, Template(into, pattern), operation, None if shape is None else tuple(shape))
