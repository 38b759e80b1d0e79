"""Import PyTorch and safetensors checkpoints into JAX and Flax, without PyTorch."""

import lazy_loader

from fluximport.dependencies import explaining_imports

__version__ = "0.3.0"

# Each name in `__init__.pyi` is imported on first use, so that a call loads only what it needs: reading a file or
# recording in PyTorch loads no JAX, and an import by rules loads no Flax.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with explaining_imports():
        value = _import_name(name)
    globals()[name] = value
    return value
