"""Writing parameters, as one safetensors file or as an Orbax folder."""

from fluximport.saving.params import save_params

__all__ = ["save_params"]
