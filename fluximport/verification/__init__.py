"""The strict checker, which decides whether a port is right. Start with `checker.py`.

It shares no matching and no tolerance with discovery, and imports nothing from there.
"""

from fluximport.verification.checker import check, require_verifiable, verify_rules
from fluximport.verification.verdict import Verdict

__all__ = ["Verdict", "check", "require_verifiable", "verify_rules"]
