"""Rewriting a JAX program so that it computes in float32, at full precision, on any device.

    c:bf16[4,8] = dot_general[preferred_element_type=bfloat16] a b
    d:bf16[4,8] = mul c 0.353515625

becomes

    c:f32[4,8] = dot_general[preferred_element_type=float32 precision=HIGHEST] a b
    d:f32[4,8] = mul c 0.35355339

The equations, their nesting and their source lines stay. JAX rounded the scale while it traced the model, so its
digits come from `constants`: a 16-bit number that is the rounding of exactly one of them becomes that one. The model
is the same in 16 bits either way.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Literal, Var

_NARROW_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(np.float16))
_FLOAT32 = np.dtype(np.float32)
_HIGHEST = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)

# These run code that was made for their operands' dtypes, so they still get those.
_OPAQUE = ("bitcast_convert_type", "pallas_call", "ffi_call", "custom_partitioning", "pure_callback", "io_callback")
_OPAQUE_FAMILIES = ("dot_product_attention",)

# A number with so few significant bits, such as 0.5, 6 or 0.375, is taken to be meant as it is.
_EXACT_BITS = 4
# Outside this range a number is an epsilon or the fill of a mask, and its last digits change no result.
_SMALLEST_THAT_MATTERS, _LARGEST_THAT_MATTERS = 2e-4, 9e3


def is_narrow(dtype: Any) -> bool:
    """Whether a dtype is bfloat16 or float16."""
    return isinstance(dtype, np.dtype) and dtype in _NARROW_DTYPES


def widen(program: ClosedJaxpr, constants: Iterable[float] = ()) -> ClosedJaxpr:
    """The program with float32 for every 16-bit value, its inputs included, and with products at full precision."""
    return Widening(program, constants).program


class Widening:
    """A program, widened.

    Attributes:
        program: What `widen` gives.
        still_rounded: A few words for each thing in it that still has the rounding of 16 bits.
        computes_narrow: Whether one of those is an operation, and not only a constant.

    With `nudges`, each constant that stays rounded is moved by as much as rounding can have moved it. The effect of
    that on the results shows how much of an error such constants can explain.
    """

    def __init__(self, program: ClosedJaxpr, constants: Iterable[float] = (), *, nudges: bool = False) -> None:
        self._nudges = nudges
        self.computes_narrow = False
        sizes = np.array([abs(constant) for constant in constants if constant], np.float64)
        # One side may divide where the other multiplies.
        with np.errstate(over="ignore"):
            self._candidates = np.concatenate([sizes, 1 / sizes])
        self._variables: dict[Any, Any] = {}
        self._programs: dict[int, Any] = {}
        self.still_rounded: dict[str, None] = {}
        self.program: ClosedJaxpr = self._program(program)

    def _program(self, program: Any) -> Any:
        # A layer that is called many times is often one program.
        if id(program) not in self._programs:
            is_closed = isinstance(program, ClosedJaxpr)
            jaxpr = program.jaxpr if is_closed else program
            widened = jaxpr.replace(
                constvars=[self._atom(variable) for variable in jaxpr.constvars],
                invars=[self._atom(variable) for variable in jaxpr.invars],
                eqns=[new for equation in jaxpr.eqns for new in self._equations(equation)],
                outvars=[self._atom(variable) for variable in jaxpr.outvars],
            )
            if is_closed:
                widened = ClosedJaxpr(widened, [self._constant(value) for value in program.consts])
            self._programs[id(program)] = widened
        return self._programs[id(program)]

    def _equations(self, equation: JaxprEqn) -> list[JaxprEqn]:
        name = equation.primitive.name
        if name in _OPAQUE or name.startswith(_OPAQUE_FAMILIES):
            return self._between_casts(equation)
        params = {key: self._parameter(value) for key, value in equation.params.items()}
        if "precision" in params:
            params["precision"] = _HIGHEST
        if name == "reduce_precision" and (params["exponent_bits"], params["mantissa_bits"]) in ((8, 7), (5, 10)):
            params.update(exponent_bits=8, mantissa_bits=23)
        operands = [self._atom(atom) for atom in equation.invars]
        results = [self._atom(variable) for variable in equation.outvars]
        return [equation.replace(invars=operands, outvars=results, params=params)]

    def _between_casts(self, equation: JaxprEqn) -> list[JaxprEqn]:
        """An equation as it is, with casts from float32 before it and to float32 after it."""
        before, operands = [], []
        for atom in equation.invars:
            if isinstance(atom, Var) and _is_narrow_atom(atom):
                self.still_rounded[f"the operands of {equation.primitive.name}"] = None
                self.computes_narrow = True
                before.append(_cast(self._atom(atom), atom, equation))
                atom = before[-1].outvars[0]
            operands.append(atom)
        narrow_results = [variable for variable in equation.outvars if _is_narrow_atom(variable)]
        after = [_cast(variable, self._atom(variable), equation) for variable in narrow_results]
        return [*before, equation.replace(invars=operands), *after]

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self._program(value)
        if type(value) in (tuple, list):
            return type(value)(self._parameter(item) for item in value)
        if isinstance(value, np.dtype | type) and any(value == dtype for dtype in _NARROW_DTYPES):
            return _FLOAT32
        if isinstance(value, jax.core.ShapedArray) and is_narrow(value.dtype):
            return value.update(dtype=_FLOAT32)
        return value

    def _atom(self, atom: Any) -> Any:
        if not _is_narrow_atom(atom):
            return atom
        if hasattr(atom.aval, "inner_aval"):  # A mutable reference to an array.
            aval = atom.aval.update(inner_aval=atom.aval.inner_aval.update(dtype=_FLOAT32))
        else:
            aval = atom.aval.update(dtype=_FLOAT32)
        if hasattr(atom, "val"):
            return Literal(self._constant(np.asarray(atom.val, atom.aval.dtype)), aval)
        if atom not in self._variables:
            self._variables[atom] = DropVar(aval) if isinstance(atom, DropVar) else Var(aval)
        return self._variables[atom]

    def _constant(self, value: Any) -> Any:
        if not is_narrow(getattr(value, "dtype", None)):
            return value
        rounded = np.asarray(value)
        wide = rounded.astype(_FLOAT32)
        if rounded.size != 1:
            # An array on devices keeps its sharding, which may be part of its type.
            table = value.astype(_FLOAT32) if isinstance(value, jax.Array) else wide
            if not _may_be_rounded(wide):
                return table
            self.still_rounded[f"a constant of shape {list(rounded.shape)}"] = None
            return self._nudged(table, rounded)
        if not _may_be_rounded(wide):
            return wide
        number = wide.item()
        with np.errstate(over="ignore"):
            originals = self._candidates[self._candidates.astype(rounded.dtype).astype(_FLOAT32) == abs(number)]
        if originals.size and np.allclose(originals, originals[0], rtol=1e-6, atol=0):
            return np.full(rounded.shape, math.copysign(originals[0], number), _FLOAT32)
        if not _SMALLEST_THAT_MATTERS < abs(number) < _LARGEST_THAT_MATTERS:
            return wide
        self.still_rounded[f"the constant {number:.4g}"] = None
        return np.asarray(self._nudged(wide, rounded))

    def _nudged(self, wide: Any, rounded: Any) -> Any:
        if not self._nudges:
            return wide
        # Equal numbers were rounded alike, so they move alike: up or down by their last bit.
        directions = np.where(rounded.view(np.uint16) & 1, 1, -1)
        return wide * (1 + directions * float(jnp.finfo(rounded.dtype).eps) / 2).astype(_FLOAT32)


def _is_narrow_atom(atom: Any) -> bool:
    return is_narrow(getattr(atom.aval, "dtype", None))


def _may_be_rounded(values: Any) -> bool:
    finite = values[np.isfinite(values)]
    if finite.size > 1:  # A mask holds only zeros and its fill.
        finite = finite[np.abs(finite) < _LARGEST_THAT_MATTERS]
    leading_bits = np.frexp(finite)[0] * 2**_EXACT_BITS
    return bool((leading_bits != np.round(leading_bits)).any())


def _cast(source: Any, result: Any, beside: JaxprEqn) -> JaxprEqn:
    """An equation that casts one variable to another. JAX itself fills in its parameters."""
    example = jax.ShapeDtypeStruct((), source.aval.dtype)
    (cast,) = jax.make_jaxpr(lambda x: x.astype(result.aval.dtype))(example).eqns
    # A variable may be assigned only once, and several equations may need one value in 16 bits.
    result = Var(result.aval) if _is_narrow_atom(result) else result
    made: JaxprEqn = cast.replace(invars=[source], outvars=[result], source_info=beside.source_info, ctx=beside.ctx)
    return made
