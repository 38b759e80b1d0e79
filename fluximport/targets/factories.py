"""Learning a model from a function that builds it, without building its arrays."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.targets import pytree_models
from fluximport.targets.blueprints import Blueprint
from fluximport.targets.flax_types import is_linen, is_nnx, loaded_classes
from fluximport.targets.keras_names import is_keras
from fluximport.targets.leaves import holds_arrays, is_array, reaches
from fluximport.targets.target import Parts, Target, under
from fluximport.targets.trees import as_tree

# What a constructor raises under tracing if it needs concrete values.
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class _NeedsRealArrays(Exception):
    """The model cannot be built under a trace."""


def _untraceable_errors() -> tuple[type[Exception], ...]:
    # Flax's error is that of a constructor which draws from an outside `Rngs`.
    return (_NeedsRealArrays, *_NEEDS_VALUES, *loaded_classes("flax.errors", "TraceContextError"))


def is_factory(like: Any) -> bool:
    """Whether `like` builds a model. A callable pytree is a model itself, unless it only wraps such a function."""
    if not callable(like):
        return False
    tree = as_tree(like)
    if jax.tree_util.all_leaves([tree]):
        return True
    return _binding_error(like) is None and (isinstance(like, partial) or not holds_arrays(tree))


def _binding_error(factory: Any) -> TypeError | None:
    try:
        # NNX's metaclass hides a class's signature.
        inspect.signature(partial(factory.__init__, None) if isinstance(factory, type) else factory).bind()  # type: ignore[misc]
    except TypeError as error:
        return error
    return None


def factory_target(
    factory: Callable[[], Any], example: Blueprint | None, mesh: Mesh | None, only_to_run: bool
) -> Target:
    if error := _binding_error(factory):
        raise RuleError(
            f"like= is called with no arguments ({error}). Pass lambda: Model(nnx.Rngs(0)), or for a forward "
            "function, fx.blueprint(params, x, call=forward)."
        )
    try:
        return _traced_target(factory, example, mesh, only_to_run)
    except _untraceable_errors():
        with under(mesh):
            model = _checked(factory())
        if is_keras(model, "Layer"):
            from fluximport.targets.keras_models import keras_target

            return keras_target(model, example, mesh)
        if is_nnx(model, "Pytree"):
            from fluximport.targets import nnx_models

            return nnx_models.module_target(model, example, mesh, factory)
        return pytree_models.pytree_target(model, example, mesh)


def _checked(model: Any) -> Any:
    if isinstance(model, Blueprint):
        raise RuleError(
            "the function given as like= returns a blueprint. Pass the blueprint itself: it is only traced."
        )
    if is_linen(model, "Module") or not (is_nnx(model, "Pytree") or holds_arrays(as_tree(model))):
        raise RuleError(
            "a function given as like= must build an NNX module, an Equinox module or a pytree of arrays, and this "
            f"one gave a {type(model).__name__}. For linen, use fx.blueprint(module, example_input)."
        )
    return model


def _is_traced(item: Any) -> bool:
    return isinstance(item, jax.core.Tracer)


def _keeps_tracers(parts: Parts) -> bool:
    """Whether a traced model holds an array outside its leaves, as in a closure."""
    others = [leaf for leaf in jax.tree.leaves(parts.tree) if not is_array(leaf)]
    return reaches([parts.static, others], _is_traced)


def _can_run(target: Target) -> bool:
    """Whether the forward pass does without the tracers that the model keeps."""
    try:
        program, _ = target.trace()
    except Exception:  # If the fault is the model's own, the one that is built for real will show it.
        return False
    return not any(map(_is_traced, program.consts))


def _traced_target(
    factory: Callable[[], Any], example: Blueprint | None, mesh: Mesh | None, only_to_run: bool
) -> Target:
    def build() -> Parts:
        model = _checked(factory())
        if is_keras(model, "Layer"):
            # The result is the model itself, so it must have real variables.
            raise _NeedsRealArrays
        if is_nnx(model, "Pytree"):
            from fluximport.targets import nnx_models

            return nnx_models.parts_of(nnx_models.with_tracers_as_data(model))
        return pytree_models.parts_of(model, example)

    def context(eager_sharding: bool) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(under(mesh))
        nnx = sys.modules.get("flax.nnx")
        if nnx is not None and not eager_sharding:
            stack.enter_context(nnx.use_eager_sharding(False))
        return stack

    def abstract_parts(eager_sharding: bool) -> Parts:
        built = []

        def trace() -> list[Any]:
            built.append(parts := build())
            return list(filter(_is_traced, jax.tree.leaves(parts.tree)))

        with context(eager_sharding):
            shapes = iter(jax.eval_shape(trace))
        leaves, layout = jax.tree.flatten(built[0].tree)
        built[0].tree = jax.tree.unflatten(layout, [next(shapes) if _is_traced(leaf) else leaf for leaf in leaves])
        return built[0]

    try:
        parts = abstract_parts(eager_sharding := True)
    except ValueError:
        # Flax refuses to build an annotated variable unless its axes fit a mesh. Planning says that better.
        parts = abstract_parts(eager_sharding := False)
    target = Target(
        parts, example, initialise=lambda: jax.tree.leaves(build().tree), context=lambda: context(eager_sharding)
    )
    # An NNX layer keeps its initializers, whose closures may hold tracers that no forward pass reads.
    if _keeps_tracers(parts) and not (only_to_run and is_nnx(parts.tree, "State") and _can_run(target)):
        raise _NeedsRealArrays
    return target
