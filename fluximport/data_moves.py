"""The JAX settings under which we run a compiled call that only copies."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def only_moving_data() -> Iterator[None]:
    """Set aside the caller's JAX settings that are meant for computations."""
    with (
        # Without jit, the call would move nothing.
        jax.disable_jit(False),
        # The transfers are meant, though JAX counts a call's as implicit.
        jax.transfer_guard_host_to_device("allow"),
        # A mesh would claim a one-device call for all of its devices.
        jax.set_mesh(None),
        # A stored mask may hold infinities, and the call did not make them.
        jax.debug_infs(False),
        jax.debug_nans(False),
    ):
        yield
