"""What a linen or NNX model expects, and how to rebuild its tree."""

from typing import Any

from flax import linen, nnx
from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.targets.linen_models import Blueprint, blueprint, blueprint_target
from fluximport.targets.nnx_models import factory_target, module_target
from fluximport.targets.target import Target

__all__ = ["Blueprint", "Target", "blueprint", "target_of"]


def target_of(like: Any, mesh: Mesh | None = None) -> Target:
    """Understand any form of `like`. `mesh` is the one to build an annotated model under."""
    if isinstance(like, Blueprint):
        return blueprint_target(like, mesh)
    if isinstance(like, linen.Module):
        raise RuleError(
            "a linen module has no shapes until it is called: pass like=fx.blueprint(module, example_input)"
        )
    if isinstance(like, nnx.Pytree):
        return module_target(like)
    if callable(like):
        return factory_target(like, mesh)
    return Target(like)
