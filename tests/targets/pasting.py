"""Checking that the rules which a problem offers do work."""

import warnings

import pytest

import fluximport as fx


def refusal(source, rules=(), *, like, match=None):
    """The rules that the error offers, as a user would paste them."""
    with pytest.raises(fx.RuleError, match=match) as caught:
        fx.plan_import(source, rules, like=like)
    assert {problem.kind for problem in caught.value.problems} == {"layout"}
    return offered(caught.value.problems, str(caught.value))


def warning(source, rules=(), *, like, match=None, key="fix"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = fx.plan_import(source, rules, like=like)
    text = "\n".join(str(each.message) for each in caught)
    assert caught
    assert match is None or match in text
    return offered(plan.problems, text, key)


def offered(problems, text, key="fix"):
    fixes = [problem.facts[key] for problem in problems]
    assert all(fix in text for fix in fixes)
    return [eval(fix, {"fx": fx}) for fix in fixes]
