"""Seeded faults in right ports, and an independent measure of how much each changes the port's function.

A fault in the weights changes the leaves as the model runs. A fault in the code changes one equation of the model's
jaxpr, so that it can be planted in any model, whoever wrote it. The measure is plain JAX in float32.
"""

import dataclasses
import itertools
import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

import fluximport as fx
from fluximport.parity.trace import recording_of
from fluximport.targets import target_of
from fluximport.verification import check
from tests.discovery import language_models as language
from tests.discovery import other_models as other
from tests.discovery.pair import TOY

PORTS = [
    *(language.gpt2, language.bert, language.gemma, language.t5, language.mixtral, language.qwen3),
    *(other.vit, other.resnet, other.unet, other.equinox_encoder, other.lstm, other.towers),
]
WEIGHT_FAULTS = ["drop a weight", "swap two weights", "transpose a weight", "scale a weight"]
CODE_FAULTS = ["drop a block", "change an activation", "change a constant", "swap outputs"]
FAULTS = WEIGHT_FAULTS + CODE_FAULTS
SMALLEST_CHANGE = 1e-4
"""A mutant has changed the function if some output has moved by this much of its norm."""


class NoPlace(Exception):
    """The model has no place for this kind of fault."""


def is_float(leaf):
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def with_weight_fault(leaves, fault, chance):
    leaves = list(leaves)
    places = range(len(leaves))
    if fault == "swap two weights":
        places = [(a, b) for a, b in itertools.combinations(places, 2) if leaves[a].shape == leaves[b].shape]
    elif fault == "transpose a weight":
        places = [at for at in places if leaves[at].ndim > 1 and leaves[at].shape[-1] == leaves[at].shape[-2] > 1]
    if not places:
        raise NoPlace
    at = chance.choice(places)
    if fault == "swap two weights":
        leaves[at[0]], leaves[at[1]] = leaves[at[1]], leaves[at[0]]
    elif fault == "transpose a weight":
        leaves[at] = leaves[at].mT
    elif fault == "drop a weight":
        leaves[at] = jnp.zeros_like(leaves[at])
    else:
        leaves[at] = leaves[at] * chance.choice([-1, 2, 1.125, 1 + 2**-6])
    return leaves


def faulty_equation(equation, fault, chance):
    """The equation with the fault in it, or None if it cannot have that one."""
    name, operands = equation.primitive.name, list(equation.invars)
    if not equation.outvars or not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
        return None
    numbers = [at for at, operand in enumerate(operands) if isinstance(operand, Literal)]

    def number(at, value):
        aval = operands[at].aval.update(shape=(), sharding=None)
        operands[at] = Literal(np.asarray(value, aval.dtype), aval)
        return equation.replace(invars=operands)

    if fault == "drop a block" and name == "add" and not numbers and operands[0].aval.shape == operands[1].aval.shape:
        return number(chance.randrange(2), 0)
    if fault == "change an activation" and name in ("tanh", "logistic", "erf", "erfc"):
        wrong = jax.lax.logistic_p if name == "tanh" else jax.lax.tanh_p
        return equation.replace(primitive=wrong, params={"accuracy": None})
    if fault == "change an activation" and name == "max" and numbers and operands[numbers[0]].val == 0:
        return number(numbers[0], -0.25)
    if fault == "change a constant" and name in ("add", "sub", "mul", "div", "pow") and numbers:
        return number(numbers[0], float(operands[numbers[0]].val) * chance.choice([10, 2, 1.1, 1.03]))
    return None


def rewritten(program, rewrite):
    """A program with `rewrite(equation)` for each equation, in the programs inside it too.

    What does not change stays the same object, so that JAX need not compile it again.
    """
    if not isinstance(program, ClosedJaxpr | Jaxpr):
        return program
    jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
    equations = []
    for equation in jaxpr.eqns:
        params = {key: rewritten(value, rewrite) for key, value in equation.params.items()}
        is_same = all(params[key] is value for key, value in equation.params.items())
        equations.append(rewrite(equation if is_same else equation.replace(params=params)))
    if all(map(operator.is_, equations, jaxpr.eqns)):
        return program
    jaxpr = jaxpr.replace(eqns=equations)
    return ClosedJaxpr(jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else jaxpr


def with_code_fault(program, fault, chance):
    places = []
    rewritten(program, lambda each: places.append(faulty_equation(each, fault, random.Random(0)) is not None) or each)
    if not any(places):
        raise NoPlace
    chosen, counter = chance.choice([at for at, fits in enumerate(places) if fits]), itertools.count()
    return rewritten(program, lambda each: faulty_equation(each, fault, chance) if next(counter) == chosen else each)


def weights_of(model):
    return [leaf for leaf in jax.tree.leaves(model) if is_float(leaf)]


class Program:
    """`forward(model, *args)` as a function of the model's weights, which are of `dtype`."""

    def __init__(self, forward, model, args, dtype, computes_in=None):
        leaves, structure = jax.tree.flatten(model)

        def of_weights(*weights):
            remaining = (weight.astype(computes_in or dtype) for weight in weights)
            filled = structure.unflatten(next(remaining) if is_float(leaf) else leaf for leaf in leaves)
            return forward(filled, *(jnp.asarray(x).astype(computes_in or dtype) if is_float(x) else x for x in args))

        self.dtype = dtype
        weights = [jax.ShapeDtypeStruct(leaf.shape, dtype) for leaf in weights_of(model)]
        self.jaxpr, self.shapes = jax.make_jaxpr(of_weights, return_shape=True)(*weights)

    def run(self, model, fault, seed):
        """The output with one fault, or with none."""
        chance, jaxpr = random.Random(seed), self.jaxpr
        weights = [leaf.astype(self.dtype) for leaf in weights_of(model)]
        if fault in WEIGHT_FAULTS:
            weights = with_weight_fault(weights, fault, chance)
        elif fault == "swap outputs":
            if len(jaxpr.out_avals) < 2:
                raise NoPlace
            jaxpr = ClosedJaxpr(jaxpr.jaxpr.replace(outvars=jaxpr.jaxpr.outvars[::-1]), jaxpr.consts)
        elif fault is not None:
            jaxpr = with_code_fault(jaxpr, fault, chance)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), jaxpr_as_fun(jaxpr)(*weights))


def linen_with(module, run):
    """The same linen module, whose `apply` is `run`."""

    class Mutant(type(module)):
        def apply(self, variables, *args, **_):
            return run(variables, *args), {}

    names = [field.name for field in dataclasses.fields(module) if field.name not in ("parent", "name")]
    return Mutant(**{name: getattr(module, name) for name in names})


@dataclass
class Outcome:
    change: float
    """The largest relative change that the fault makes to an output, in plain JAX and float32."""
    verdict: fx.Verdict


class RightPort:
    """A PyTorch model and a JAX model of the same function, both in `dtype`, with the rules between them."""

    def __init__(self, make: Callable, dtype, rules=None):
        torch.manual_seed(0)
        self.pair, self.dtype = make(TOY), dtype
        self.rules = self.pair.discover().rules if rules is None else rules
        module, inputs = self.pair.module, self.pair.inputs
        if dtype == jnp.bfloat16:
            module.bfloat16()
            inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
        self.recording = recording_of(fx.record_torch(module, *inputs, **self.pair.keywords))
        self.checkpoint = fx.open_checkpoint(module.state_dict())
        self.params = fx.import_torch_ckpt(self.checkpoint, self.rules, like=self.pair.like)

        model = self.pair.model
        arguments = [x.astype(dtype).astype(x.dtype) if is_float(x) else x for x in self.pair.arguments]
        forward = model.apply if isinstance(model, linen.Module) else self.pair.call or type(self.params).__call__
        self.exact = Program(forward, self.params, arguments, jnp.float32)
        try:
            narrow, self.computes_in = Program(forward, self.params, arguments, dtype), dtype
        except (TypeError, ValueError):
            # Some ports mix in float32 tables, and cannot run in 16 bits. Then only their weights are that narrow.
            narrow, self.computes_in = Program(forward, self.params, arguments, dtype, jnp.float32), jnp.float32
        self.expected = self._outputs(None, 0)

        def run(model, *_):
            return narrow.run(model, *self.planted)

        # One target serves all mutants. The import's checks see only the original, so each refusal is the checker's.
        self.planted = None, 0
        if isinstance(model, linen.Module):
            self.target = target_of(fx.blueprint(linen_with(model, run), *arguments))
        else:
            self.target = target_of(fx.blueprint(model, *arguments, call=run))
        self.original = self.outcome(None).verdict

    def outcome(self, fault, seed=0):
        """What comes of one fault. It raises `NoPlace` if the model cannot have that one."""
        changes = []
        for got, expected in zip(self._outputs(fault, seed), self.expected, strict=True):
            same_shape = got.shape == expected.shape
            changes.append(np.linalg.norm(got - expected) / np.linalg.norm(expected) if same_shape else math.inf)
        self.planted = fault, seed
        verdict = check(self.checkpoint, self.rules, self.recording, self.target, diagnose=False)
        if verdict.import_error:
            raise verdict.import_error
        return Outcome(float(np.nan_to_num(changes, nan=math.inf, posinf=math.inf).max()), verdict)

    def _outputs(self, fault, seed):
        return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(self.exact.run(self.params, fault, seed))]
