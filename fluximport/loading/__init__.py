"""Planning an import and running it: reading, rearranging, casting and placing."""

from fluximport.loading.importer import import_torch_ckpt, plan_import
from fluximport.loading.plan import Plan
from fluximport.loading.saved_params import load_params

__all__ = ["Plan", "import_torch_ckpt", "load_params", "plan_import"]
