"""The one walk over a jaxpr. It enters each call, loop, branch and `shard_map`, and hands on the operations inside.

A subclass says what a value is, and what an operation does with values. For `scan(jit(sin), xs)` over two entries:

    entry(xs, 0)    operation(sin)    entry(xs, 1)    operation(sin)    pile(both results)

A primitive that is not known here is one operation, whatever it holds. So is one whose program is not part of the
data flow, such as the function of a `reduce`, which works on single numbers, or a kernel, which works on references.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from fluximport.dataflow.graph import Shape

T = TypeVar("T")
_MOST_TURNS = 1024
"""A `while` that runs longer than this stays one operation."""


class ScanOperands(NamedTuple, Generic[T]):
    """The three kinds of operand of a `scan`. Its results are the last carry, and then the stacks that it makes."""

    fixed: Sequence[T]
    """What every turn reads."""
    carry: Sequence[T]
    """What each turn hands to the next."""
    stacks: Sequence[T]
    """The arrays of which each turn gets one entry."""


class WhileOperands(NamedTuple, Generic[T]):
    """The three kinds of operand of a `while`."""

    for_test: Sequence[T]
    for_body: Sequence[T]
    carry: Sequence[T]


def scan_operands(params: Mapping[str, Any], operands: Sequence[T]) -> ScanOperands[T]:
    if "num_consts" in params:
        # JAX 0.10, the last for Python 3.11, states the counts. Later ones keep a tree of the three groups.
        fixed, carried = params["num_consts"], params["num_carry"]
    else:
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    return ScanOperands(operands[:fixed], operands[fixed : fixed + carried], operands[fixed + carried :])


def while_operands(params: Mapping[str, Any], operands: Sequence[T]) -> WhileOperands[T]:
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    return WhileOperands(operands[:body_start], operands[body_start:carry_start], operands[carry_start:])


class Walker(ABC, Generic[T]):
    """Runs a program on values of type `T`. A method that enters an equation returns None to leave it whole."""

    callers: tuple[JaxprEqn, ...] = ()
    """The equations that the walk is inside, outermost first."""

    @abstractmethod
    def constant(self, array: Any, shape: Shape) -> T:
        """The value for a literal or a constant. The array is None where the program does not hold it."""

    @abstractmethod
    def operation(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T]:
        """The results of an equation that is not entered."""

    @abstractmethod
    def entry(self, stack: T, index: int) -> T:
        """One turn's entry of an array that a `scan` runs over."""

    @abstractmethod
    def pile(self, entries: Sequence[T], shape: Shape) -> T:
        """The stack of what the turns of a `scan` gave."""

    @abstractmethod
    def shard_map(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T] | None:
        """The results of a `shard_map`."""

    def known(self, value: T) -> int | None:
        """The integer or the flag that a value is, if that can be told now."""
        return None

    def walk(self, program: ClosedJaxpr | Jaxpr, operands: Sequence[T]) -> list[T]:
        """The program's results. Each value is let go after its last use, since it may hold a large array."""
        jaxpr = jaxpr_of(program)
        values: dict[Any, T] = dict(zip(jaxpr.invars, operands, strict=True))
        constants = program.consts if isinstance(program, ClosedJaxpr) else [None] * len(jaxpr.constvars)
        for variable, array in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self.constant(array, shape_of(variable))

        def read(atom: Any) -> T:
            if isinstance(atom, Literal):
                return self.constant(np.asarray(atom.val, getattr(atom.aval, "dtype", None)), shape_of(atom))
            return values[atom]

        for equation, finished in zip(jaxpr.eqns, _last_uses(jaxpr), strict=True):
            results = self.step(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
            for variable in finished:
                del values[variable]
        return [read(atom) for atom in jaxpr.outvars]

    def step(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T]:
        """The results of one equation."""
        outer = self.callers
        self.callers = (*outer, equation)
        results = self._enter(equation, operands)
        self.callers = outer
        return self.operation(equation, operands) if results is None else results

    def _enter(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T] | None:
        match equation.primitive.name:
            case "scan":
                return self.scan(equation, operands) if equation.params["length"] else None
            case "while":
                return self.while_loop(equation, operands)
            case "cond":
                return self.cond(equation, operands)
            case "shard_map":
                return self.shard_map(equation, operands)
            case "custom_linear_solve":
                return self._solve(equation, operands)
        called = _called_program(equation)
        return None if called is None else self.walk(called, operands)

    def turns(self, length: int) -> range:
        """The turns to take of a `scan` of this length."""
        return range(length)

    def scan(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T] | None:
        params = equation.params
        fixed, carry, stacks = scan_operands(params, operands)
        carried, turns = len(carry), self.turns(params["length"])
        given: dict[int, Sequence[T]] = {}
        for index in reversed(turns) if params["reverse"] else turns:
            entries = [self.entry(stack, index) for stack in stacks]
            results = self.walk(params["jaxpr"], [*fixed, *carry, *entries])
            carry, given[index] = results[:carried], results[carried:]
        piles = [
            self.pile([given[index][number] for index in turns], shape_of(variable))
            for number, variable in enumerate(equation.outvars[carried:])
        ]
        return [*carry, *piles]

    def while_loop(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T] | None:
        params = equation.params
        for_test, for_body, carry = while_operands(params, operands)
        for _ in range(_MOST_TURNS):
            (test,) = self.walk(params["cond_jaxpr"], [*for_test, *carry])
            goes_on = self.known(test)
            if goes_on is None:
                return None
            if not goes_on:
                return carry
            carry = self.walk(params["body_jaxpr"], [*for_body, *carry])
        return None

    def cond(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T] | None:
        index = self.known(operands[0])
        return None if index is None else self.walk(equation.params["branches"][index], operands[1:])

    def _solve(self, equation: JaxprEqn, operands: Sequence[T]) -> Sequence[T]:
        """A linear solve holds four programs, each with its constants. All but one only serve its derivative."""
        counts = equation.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        constants, right_side = operands[start : start + counts.solve], operands[sum(counts) :]
        return self.walk(equation.params["jaxprs"].solve, [*constants, *right_side])


def jaxpr_of(program: ClosedJaxpr | Jaxpr) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def shape_of(atom: Any) -> Shape:
    """The shape of a variable or a literal."""
    return tuple(getattr(atom.aval, "shape", ()))


def _last_uses(jaxpr: Jaxpr) -> list[list[Any]]:
    """For each equation, the variables that nothing needs after it."""
    last: dict[Any, int] = {}
    for number, equation in enumerate(jaxpr.eqns):
        for atom in (*equation.invars, *equation.outvars):
            if not isinstance(atom, Literal):
                last[atom] = number
    results = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    finished: list[list[Any]] = [[] for _ in jaxpr.eqns]
    for variable in last.keys() - results:
        finished[last[variable]].append(variable)
    return finished


def _called_program(equation: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    """The program that the equation merely calls, as `jit`, `remat` and a custom derivative do.

    A call goes by its form, and not by its name: it holds one program, which takes and gives what the equation does.
    """
    programs = [value for value in equation.params.values() if isinstance(value, Jaxpr | ClosedJaxpr)]
    if len(programs) != 1:
        return None
    jaxpr = jaxpr_of(programs[0])
    inside = [list(map(shape_of, atoms)) for atoms in (jaxpr.invars, jaxpr.outvars)]
    outside = [list(map(shape_of, atoms)) for atoms in (equation.invars, equation.outvars)]
    return programs[0] if inside == outside else None
