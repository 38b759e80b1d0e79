"""Checking that the rules which a problem offers do work."""

import pytest

import fluximport as fx


def refusal(source, rules=(), *, like, match=None, key="fix"):
    """The rules that the error offers, as a user would paste them. `key` picks "fix" or "otherwise"."""
    with pytest.raises(fx.RuleError, match=match) as caught:
        fx.plan_import(source, rules, like=like)
    assert {problem.kind for problem in caught.value.problems} == {"layout"}
    offers = [problem.facts[key] for problem in caught.value.problems]
    assert all(offer in str(caught.value) for offer in offers)
    return [eval(offer, {"fx": fx}) for offer in offers]
