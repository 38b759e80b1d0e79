"""Learning an NNX model's variables and layers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh

from fluximport.rules.layers.kind import Layer, describe
from fluximport.rules.layers.lora import LoraLayer
from fluximport.rules.layers.recurrent import RecurrentCell
from fluximport.rules.model import Path
from fluximport.targets.blueprints import Blueprint
from fluximport.targets.leaves import reaches
from fluximport.targets.target import Parts, Target, under

_REFERS_TO_ITSELF = (
    "the module in like= keeps a bound method or a closure that reaches its own weights, which a copy would still "
    "use. Pass a function that builds the module: like=lambda: Model(nnx.Rngs(0))."
)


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


def _inspect(module: Any) -> dict[str, Any]:
    """The layers of a module, and the aliases of its shared variables, as arguments for `Parts`."""
    nodes = list(_walk(module))
    node_at = dict(nodes)
    backward = {id(RecurrentCell.run_backward_by(node)) for _, node in nodes}
    layers: dict[Path, Layer] = {}
    paths: dict[int, list[Path]] = {}
    for path, node in nodes:
        if isinstance(node, nnx.Variable):
            paths.setdefault(id(node), []).append(path)
        elif isinstance(node, nnx.LoRA):
            layers[path] = LoraLayer(may_be_scaled=not _is_added_by_flax(node, node_at.get(path[:-1])))
        elif layer := describe(node):
            layers[path] = (
                RecurrentCell(runs_backward=True)
                if isinstance(layer, RecurrentCell) and id(node) in backward
                else layer
            )
    aliases = {path: [other for other in group if other != path] for group in paths.values() for path in group}
    return {"layers": layers, "aliases": aliases}


def _is_added_by_flax(lora: Any, parent: Any) -> bool:
    """Whether Flax's own code computes the update of an `nnx.LoRA`, and adds it to the base layer's output."""
    if type(lora).__call__ is not nnx.LoRA.__call__:
        return False
    return lora.base_module is not None or type(parent).__call__ is nnx.LoRALinear.__call__


def _for_inference(module: Any) -> Any:
    if isinstance(module, nnx.Module):
        module.eval()
    return module


def with_tracers_as_data(module: Any) -> Any:
    """NNX does not take a traced array for data, as it would a real one."""
    for _, node in list(_walk(module)):
        for name, value in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            if isinstance(value, jax.core.Tracer):
                setattr(node, name, nnx.data(value))
    return module


def parts_of(module: Any) -> Parts:
    structure, state = nnx.split(module)
    return Parts(
        state,
        static=structure,
        finish=lambda filled: nnx.merge(structure, filled),
        ready=lambda filled: _for_inference(nnx.merge(structure, filled)),
        bare_arrays_are_weights=False,
        **_inspect(module),
    )


def module_target(
    module: Any, example: Blueprint | None, mesh: Mesh | None, factory: Callable[[], Any] | None = None
) -> Target:
    """`factory` builds more modules like this one."""
    parts = parts_of(module)
    weights = {id(node) for _, node in _walk(module) if isinstance(node, nnx.Param | nnx.BatchStat)}
    if reaches(parts.static, lambda item: id(item) in weights):
        # In a merged copy, a bound method or a closure would go on using this module's weights.
        def rebuilt(filled: Any) -> Any:
            assert factory is not None
            nnx.update(result := with_tracers_as_data(factory()), filled)
            return result

        def finish(filled: Any) -> Any:
            with under(mesh):
                return rebuilt(filled)

        if factory:
            parts.finish, parts.ready = finish, lambda filled: _for_inference(rebuilt(filled))
        else:
            parts.problem = _REFERS_TO_ITSELF
    return Target(parts, example, context=partial(under, mesh))
