"""Learning a linen model's variables and layers by tracing its `init`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.rules.model import Kind, Layer, Path
from fluximport.targets import flattening
from fluximport.targets.layer_kinds import backward_cell, describe
from fluximport.targets.target import Target, under
from fluximport.targets.trees import entries_of


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A linen module with the arguments of its `init`. Made by `blueprint`."""

    module: linen.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    rngs: Any

    def __repr__(self) -> str:
        return f"blueprint({type(self.module).__name__})"


def blueprint(module: linen.Module, /, *example_args: Any, rngs: Any = None, **kwargs: Any) -> Blueprint:
    """Describe a linen model for `like=`, so that rules can be inferred from its layers.

    The arguments are those of `module.init`, and may be `jax.ShapeDtypeStruct`s. The model is only traced.
    `rngs` seeds the leaves that keep their initial values, and defaults to `jax.random.key(0)`.

    >>> from flax import linen
    >>> like = fx.blueprint(linen.Dense(2), np.zeros((1, 3)))
    >>> variables = fx.import_torch_ckpt({"weight": np.ones((2, 3)), "bias": np.ones(2)}, like=like)
    >>> variables["params"]["kernel"].shape
    (3, 2)
    """
    if not isinstance(module, linen.Module):
        raise RuleError(
            f"fx.blueprint takes an instance of a linen module, not {type(module).__name__}. "
            "For NNX, pass like=lambda: Model(nnx.Rngs(0))."
        )
    return Blueprint(module, example_args, kwargs, rngs)


def _init(plan: Blueprint) -> Any:
    def example(leaf: Any) -> Any:
        return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    args, kwargs = jax.tree.map(example, (plan.args, dict(plan.kwargs)))
    return plan.module.init(jax.random.key(0) if plan.rngs is None else plan.rngs, *args, **kwargs)


class _Survey:
    """Notes each module that runs during one trace of `init`."""

    def __init__(self, plan: Blueprint) -> None:
        self.layers: dict[Path, Layer] = {}
        self._seen: set[Path] = set()
        self._backward: set[Path] = set()
        with linen.intercept_methods(self._intercept):
            program, self.variables = jax.make_jaxpr(lambda: _init(plan), return_shape=True)()
        for path in self._backward & self.layers.keys():
            self.layers[path] = replace(self.layers[path], runs_backward=True)
        for path, feature_map in flattening.flattened_inputs(program.jaxpr):
            self.layers[path] = replace(self.layers[path], flattened=feature_map)

    def is_complete(self) -> bool:
        owners = (tuple(map(str, entry.keys[1:-1])) for entry in entries_of(self.variables))
        return self._seen.issuperset(owners)

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        self._seen.add(module.path)
        layer = describe(module)
        if layer is not None and context.method_name != "setup":
            if layer.kind is Kind.EINSUM and not layer.equation and context.method_name == "__call__":
                layer = replace(layer, equation=kwargs.get("einsum_str") or "".join(args[1:2]))
            if layer.kind is Kind.LINEAR and args and context.method_name == "__call__":
                flattening.mark(args[0], module.path, layer.input_axes)
            self.layers[module.path] = layer
        elif layer is not None:
            self.layers.setdefault(module.path, layer)
        result = method(*args, **kwargs)
        if context.method_name == "__call__" and (cell := backward_cell(module)) is not None and cell.scope:
            self._backward.add(cell.path)
        return result


def blueprint_target(plan: Blueprint, mesh: Mesh | None) -> Target:
    with under(mesh):
        survey = _Survey(plan)
        if not survey.is_complete():
            # A cached `nn.jit` does not run its module again. This is slower, as it unrolls every scan.
            with jax.disable_jit():
                survey = _Survey(plan)
    return Target(
        survey.variables,
        layers=survey.layers,
        initialise=lambda: jax.tree.leaves(_init(plan)),
        context=lambda: under(mesh),
    )
