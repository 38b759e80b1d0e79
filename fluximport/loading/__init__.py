"""Planning an import and running it: reading, rearranging, casting and placing."""

from fluximport.loading.importer import import_torch_ckpt, plan_import
from fluximport.loading.plan import Plan

__all__ = ["Plan", "import_torch_ckpt", "plan_import"]
