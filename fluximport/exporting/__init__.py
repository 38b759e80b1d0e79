"""The way back to PyTorch: an import plan, run backwards."""

from fluximport.exporting.adapter import export_adapter
from fluximport.exporting.export import export_torch_ckpt

__all__ = ["export_adapter", "export_torch_ckpt"]
