"""The way back to PyTorch: an import plan, run backwards."""

from fluximport.exporting.adapter import export_adapter
from fluximport.exporting.export import export_torch_ckpt
from fluximport.exporting.state_dict import export_state_dict

__all__ = ["export_adapter", "export_state_dict", "export_torch_ckpt"]
