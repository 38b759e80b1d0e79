"""Planning an import and running it: reading, rearranging, casting and placing."""

from fluximport.loading.plan import Plan
from fluximport.loading.planning import import_torch_ckpt, plan_import
from fluximport.loading.restoring import load_params

__all__ = ["Plan", "import_torch_ckpt", "load_params", "plan_import"]
