"""The rule engine: from a checkpoint's names and shapes to the leaves of a model.

`fluximport/__init__.py` says which module defines each rule, so that a call loads only the rules that it uses.
"""

from fluximport.rules.rule import Rule
from fluximport.rules.steps.step import Step

__all__ = ["Rule", "Step"]
