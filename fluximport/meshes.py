"""Finding the mesh that a call places its arrays on."""

from typing import Any

import jax
from jax.sharding import Mesh

from fluximport.errors import FluxImportError


def mesh_of(sharding: Any) -> Mesh | None:
    """The mesh that was passed as `sharding=`, or else the current one."""
    try:
        mesh = sharding if isinstance(sharding, Mesh) else jax.sharding.get_mesh()
    except ValueError as error:  # JAX has no mesh of real devices while it traces a function.
        raise FluxImportError(
            "this call places weights on devices, so it cannot run inside jax.jit or another JAX transformation. "
            "Load the weights outside, and pass them in as an argument. To apply rules under jax.jit, give "
            "fx.import_torch_ckpt a mapping of the traced function's arguments."
        ) from error
    return None if mesh.empty else mesh
