import jax
import pytest


@pytest.fixture
def quick_compiles():
    """Skip LLVM's optimisations, which take far longer than the small models do to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
