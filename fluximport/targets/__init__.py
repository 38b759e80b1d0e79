"""What a JAX model expects, how it uses each leaf, and how to rebuild its tree.

`target_of` takes any form of `like=` apart, with one module for each kind of model, into a `Target` (`target.py`).
"""

from typing import Any

from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.targets.blueprints import Blueprint, blueprint
from fluximport.targets.factories import factory_target, is_factory
from fluximport.targets.flax_types import is_linen, is_nnx
from fluximport.targets.keras_names import is_keras
from fluximport.targets.pytree_models import pytree_target
from fluximport.targets.target import Target

__all__ = ["Blueprint", "Target", "blueprint", "target_of"]


def target_of(like: Any, mesh: Mesh | None = None, *, only_to_run: bool = False) -> Target:
    """Understand any form of `like`.

    Args:
        mesh: The mesh to build an annotated model under.
        only_to_run: Whether the model is only to be run on its example, and is never handed to the user.
    """
    if isinstance(like, Target):
        return like
    if is_linen(like, "Module"):
        raise RuleError(
            "a linen module has no shapes until it is called: pass like=fx.blueprint(module, example_input)"
        )
    model, example = (like.module, like) if isinstance(like, Blueprint) else (like, None)
    if is_keras(model, "Layer"):
        from fluximport.targets.keras_models import keras_target

        return keras_target(model, example, mesh)
    # These two modules import their half of Flax, which no other model needs.
    if example and is_linen(model, "Module"):
        from fluximport.targets.linen_models import linen_target

        return linen_target(example, mesh)
    if is_nnx(model, "Pytree"):
        from fluximport.targets.nnx_models import module_target

        return module_target(model, example, mesh)
    if is_factory(model):
        return factory_target(model, example, mesh, only_to_run)
    return pytree_target(model, example, mesh)
