"""Learning a linen model's variables and layers by tracing its `init`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import linen
from jax.sharding import Mesh

from fluximport.rules.layers.kind import Layer, describe
from fluximport.rules.layers.linear import Einsum
from fluximport.rules.layers.recurrent import RecurrentCell
from fluximport.rules.model import Path
from fluximport.targets.blueprints import Blueprint
from fluximport.targets.target import Parts, Target, under
from fluximport.targets.trees import entries_of


def _rngs(plan: Blueprint) -> Any:
    return jax.random.key(0) if plan.rngs is None else plan.rngs


def _init(plan: Blueprint) -> Any:
    args, kwargs = plan.arguments()
    return plan.module.init(_rngs(plan), *args, **kwargs)


def _applied(plan: Blueprint, variables: Any) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        # Statistics and caches may change, in a copy that is dropped.
        options = {**kwargs, "rngs": _rngs(plan), "mutable": linen.DenyList("params")}
        return plan.module.apply(variables, *args, **options)[0]

    return apply


class _Inspection:
    """Notes each module that runs during one trace of `init`."""

    def __init__(self, plan: Blueprint) -> None:
        self.layers: dict[Path, Layer] = {}
        self._seen: set[Path] = set()
        self._backward: set[Path] = set()
        with linen.intercept_methods(self._intercept):
            _, self.variables = jax.make_jaxpr(lambda: _init(plan), return_shape=True)()
        for path in self._backward & self.layers.keys():
            self.layers[path] = (
                RecurrentCell(runs_backward=True) if isinstance(self.layers[path], RecurrentCell) else self.layers[path]
            )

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
            if isinstance(layer, Einsum) and not layer.equation and context.method_name == "__call__":
                layer = replace(layer, equation=kwargs.get("einsum_str") or "".join(args[1:2]))
            self.layers[module.path] = layer
        elif layer is not None:
            self.layers.setdefault(module.path, layer)
        result = method(*args, **kwargs)
        if (
            context.method_name == "__call__"
            and (cell := RecurrentCell.run_backward_by(module)) is not None
            and cell.scope
        ):
            self._backward.add(cell.path)
        return result


def _inspect(plan: Blueprint, context: Callable[[], AbstractContextManager[Any]]) -> _Inspection:
    with context():
        inspection = _Inspection(plan)
        if inspection.is_complete():
            return inspection
        # A cached `nn.jit` does not run its module again. This is slower, as it unrolls every scan.
        with jax.disable_jit():
            return _Inspection(plan)


def linen_target(plan: Blueprint, mesh: Mesh | None) -> Target:
    context: Callable[[], AbstractContextManager[Any]] = partial(under, mesh)
    try:
        inspection = _inspect(plan, context)
    except ValueError:
        if mesh is None:
            raise
        # Under a mesh, Flax applies a `DenseGeneral`'s annotation to its kernel while that is still a matrix.
        context = partial(jax.set_mesh, None)
        inspection = _inspect(plan, context)
    parts = Parts(
        inspection.variables, layers=inspection.layers, ready=partial(_applied, plan), bare_arrays_are_weights=False
    )
    return Target(parts, plan, initialise=lambda: jax.tree.leaves(_init(plan)), context=context)
