"""A rule's text comes from its call, and gives the same rule again."""

import numpy as np
import pytest

import fluximport as fx

RULES = [
    fx.linear("a.{i}", to="b.{i}", layout="(n h) d -> d n h", h=2),
    fx.split("qkv", ["q", "kv"], sizes=(1, 2), groups=None),
    fx.layer("fc", {"weight": ("kernel", [fx.transpose(), fx.take(range(20), axis=1), fx.pad(None)]), "bias": "b"}),
    fx.param("w", [fx.take(slice(2, None)), fx.take(slice(None, None, -1)), fx.take(None), fx.scale(0.5)]),
    fx.edit('a"b\n', {"weight": [fx.rearrange("(a b) -> (b a)", a=2), fx.flip(0), fx.reshape(-1, 1)]}),
    fx.stack("l.{i}", "l", axis=1),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.call.function)
def test_each_printed_form_makes_an_equal_call(rule):
    for text in (rule.call.advice(), rule.call.text(), rule.call.text(width=10)):
        assert eval(text, {"fx": fx}).call == rule.call
    assert repr(rule) == rule.call.advice().replace("fx.", "")
    assert not rule.call.holds_function


def test_groups_that_are_none_are_shown():
    assert "groups=None" in repr(RULES[1])


def test_a_function_is_shown_by_its_name_and_is_known_to_be_no_text():
    rule = fx.param("w", [fx.apply(np.exp)])
    assert (repr(rule), rule.call.holds_function) == ("param('w', steps=[apply(exp)])", True)


def test_a_rule_does_not_follow_later_changes_to_its_arguments():
    steps = [fx.flip()]
    rule = fx.param("w", steps)
    steps.append(fx.transpose())
    assert repr(rule) == "param('w', steps=[flip()])"
