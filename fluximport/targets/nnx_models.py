"""Learning an NNX model's variables and layers, from a module or from a function that builds one."""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import jax
from flax import errors, nnx
from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.rules.model import Layer, Path
from fluximport.targets import flattening
from fluximport.targets.layer_kinds import backward_cell, describe
from fluximport.targets.target import Target, under

# What a constructor raises under tracing if it needs concrete values, or draws from an outside `Rngs`.
_NEEDS_VALUES = (
    errors.TraceContextError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
_REFERS_TO_ITSELF = (
    "the module in like= keeps a bound method or a closure that reaches its own weights, which a copy would still "
    "use. Pass a function that builds the module: like=lambda: Model(nnx.Rngs(0))."
)


class _Untraceable(Exception):
    pass


def _walk(node: Any, path: Path = (), parents: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Every module and variable under every path that reaches it. Flax's own iterators give one path each."""
    if id(node) in parents:
        return
    if isinstance(node, nnx.Pytree | nnx.Variable):
        yield path, node
    children = vars(node) if isinstance(node, nnx.Pytree) else node
    if isinstance(children, Mapping | list | tuple):
        for key, child in children.items() if isinstance(children, Mapping) else enumerate(children):
            if isinstance(child, nnx.Pytree | nnx.Variable | Mapping | list | tuple):
                yield from _walk(child, (*path, str(key)), (*parents, id(node)))


def _survey(module: Any) -> dict[str, Any]:
    """The layers of a module, and the aliases of its shared variables, as arguments for `Target`."""
    nodes = list(_walk(module))
    backward = {id(backward_cell(node)) for _, node in nodes}
    layers: dict[Path, Layer] = {}
    paths: dict[int, list[Path]] = {}
    shapes = {}
    for path, node in nodes:
        if isinstance(node, nnx.Variable):
            paths.setdefault(id(node), []).append(path)
            shapes[path] = getattr(node.get_value(), "shape", ())
        elif layer := describe(node):
            layers[path] = replace(layer, runs_backward=True) if id(node) in backward else layer
    for path in flattening.suspects(layers, shapes):
        layers[path] = replace(layers[path], may_follow_flatten=True)
    aliases = {path: [other for other in group if other != path] for group in paths.values() for path in group}
    return {"layers": layers, "aliases": aliases}


def module_target(module: Any, factory: Callable[[], Any] | None = None) -> Target:
    """`factory` builds more modules like this one."""
    structure, state = nnx.split(module)
    weights = {id(node) for _, node in _walk(module) if isinstance(node, nnx.Param | nnx.BatchStat)}
    if not _hides(structure, lambda item: id(item) in weights):
        return Target(state, finish=lambda filled: nnx.merge(structure, filled), **_survey(module))

    # In a merged copy, a bound method or a closure would go on using this module's weights.
    def finish(filled: Any) -> Any:
        assert factory is not None
        nnx.update(result := factory(), filled)
        return result

    return Target(state, finish=finish, problem=None if factory else _REFERS_TO_ITSELF, **_survey(module))


def factory_target(factory: Callable[[], Any], mesh: Mesh | None) -> Target:
    try:
        # NNX's metaclass hides a class's signature.
        inspect.signature(partial(factory.__init__, None) if isinstance(factory, type) else factory).bind()  # type: ignore[misc]
    except TypeError as error:
        raise RuleError(f"like= is called with no arguments ({error}). Pass lambda: Model(nnx.Rngs(0)).") from None
    try:
        return _traced_target(factory, mesh)
    except (_Untraceable, *_NEEDS_VALUES):

        def build() -> Any:
            with under(mesh):
                return _checked(factory())

        return module_target(build(), build)


def _checked(module: Any) -> Any:
    if not isinstance(module, nnx.Pytree):
        raise RuleError(
            f"a function given as like= must build an NNX module, and this one gave a {type(module).__name__}. "
            "For linen, use fx.blueprint(module, example_input)."
        )
    return module


def _traced_target(factory: Callable[[], Any], mesh: Mesh | None) -> Target:
    seen: dict[str, Any] = {}

    def build() -> tuple[Any, Any, Any]:
        module = _checked(factory())
        # NNX does not take a traced array for data, as it would a real one.
        for _, node in list(_walk(module)):
            for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
                if isinstance(value, jax.core.Tracer):
                    setattr(node, name, nnx.data(value))
        return module, *nnx.split(module)

    def trace() -> Any:
        module, structure, state = build()
        if _hides(structure, lambda item: isinstance(item, jax.core.Tracer)):
            raise _Untraceable
        constants = [None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in jax.tree.leaves(state)]
        seen.update(structure=structure, constants=constants, survey=_survey(module))
        return state

    def context(eager_sharding: bool) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(under(mesh))
        if not eager_sharding:
            stack.enter_context(nnx.use_eager_sharding(False))
        return stack

    eager_sharding = True
    try:
        with context(eager_sharding):
            state = jax.eval_shape(trace)
    except ValueError:
        # Flax refuses to build an annotated variable unless its axes fit a mesh. Planning says that better.
        eager_sharding = False
        with context(eager_sharding):
            state = jax.eval_shape(lambda: trace())
    shapes, layout = jax.tree.flatten(state)
    leaves = [shape if value is None else value for shape, value in zip(shapes, seen["constants"], strict=True)]
    return Target(
        jax.tree.unflatten(layout, leaves),
        initialise=lambda: jax.tree.leaves(build()[2]),
        context=lambda: context(eager_sharding),
        finish=lambda filled: nnx.merge(seen["structure"], filled),
        **seen["survey"],
    )


def _hides(root: Any, is_sought: Callable[[Any], bool]) -> bool:
    """Whether something hides in a module's static parts, such as a closure, where no split reaches it."""
    pending, seen = [root], set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | str | int | float):
            continue
        seen.add(id(item))
        if is_sought(item):
            return True
        if isinstance(item, FunctionType):
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            pending += gc.get_referents(item)
    return False
