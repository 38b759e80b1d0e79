"""Finding the rules for a model from the values that flow through it."""

from fluximport.discovery.discover import discover_rules
from fluximport.discovery.result import Discovery

__all__ = ["Discovery", "discover_rules"]
