"""The way back to PyTorch: an import plan, run backwards."""

from fluximport.exporting.export import export_torch_ckpt

__all__ = ["export_torch_ckpt"]
