"""Resuming a PyTorch run in optax."""

from fluximport.optimizers.importer import import_optimizer_state

__all__ = ["import_optimizer_state"]
