"""Rules and steps are frozen data, which print as the calls that make them."""

import dataclasses
import inspect
import itertools
import pickle

import numpy as np
import pytest

import fluximport as fx

RULES = [
    fx.skip("**.mask"),
    fx.tie("head", "wte"),
    fx.tie("{m**}.v", "{m}.w"),
    fx.split("qkv", ["q", "kv"], sizes=(1, 2), groups=None),
    fx.split("b.{i}.qkv", ("b.{i}.q", "b.{i}.k"), groups="n", stored="in_out", axis=0),
    fx.concat(["a.{i}", "b.{i}"], "c.{i}"),
    fx.concat(["a.{i}", "b.{i}"], "c.{i}", sizes=np.array([2, 4]), groups=2, stored="in_out", axis=1),
    fx.add(["a", "b"], "c"),
    fx.edit('a"b\n', {"weight": [fx.rearrange("(a b) -> (b a)", a=2), fx.flip(0)], "bias": []}),
    fx.weight_norm("conv"),
    fx.linear("a"),
    fx.linear("a", to=""),
    fx.linear("a", leaf="w", stored="in_out"),
    fx.linear("a", leaf=["kernel", "b"]),
    fx.linear("a", layout="(leaf h) d -> d leaf h", leaf=2),
    fx.linear("a.{2*i+1}", to="b/{i}", layout="(n h) d -> d n h", h=np.int64(2)),
    fx.conv("a", to="b"),
    fx.patch_embed("a", to="b"),
    fx.conv_transpose("a"),
    fx.conv_transpose("a", to="b", transpose_kernel=False),
    fx.embedding("a", to="b"),
    fx.norm("a", to="b", leaf=("w", "b")),
    fx.batch_norm("a", to="b"),
    fx.attention("a"),
    fx.attention("a", to="b", qkv=("q", "k", "v"), out="o", heads=4, kv_heads=2, stored="in_out"),
    fx.lstm("a", to="b.{layer}.{direction}", cell="nnx"),
    fx.gru("a", to="b.{layer}.{direction}", cell="nnx"),
    fx.layer("fc", {"weight": ("kernel", [fx.transpose(), fx.pad(None)]), "bias": "b"}, to="dense"),
    fx.param("w"),
    fx.param("w", fx.take(slice(2, None)), to="v"),
    fx.rename("l.{i}", "l"),
    fx.stack("l.{i}", "l"),
    fx.stack("l.{i}", "l", axis=1),
    fx.fresh("params/head/kernel"),
    fx.quantized("**"),
    fx.quantized("**", scale="s"),
    fx.lora("**"),
    fx.lora("**", a="../{module}_a", b="up", scale=2),
    fx.expect("h.{i}.k.weight", shape=(2 * fx.size("head", default=8, shapes={"k": (8, 3)}), None), count=2),
    fx.rename("h.{i}", ["a.{n}", "b.{n}"]),
    fx.fresh("h.*.k", if_unused=True),
    fx.expect_head_size(64),
    fx.expect_mesh({"model": 4}),
    fx.expect("h.{i}.qkv.weight", as_large_as="h.{i}.o.weight", times=3),
]
STEPS = [
    fx.transpose(),
    fx.transpose((1, 0)),
    fx.flip(1, 0),
    fx.reshape(-1, 1),
    fx.rearrange("(a b c) -> c b a", b=2, a=3),
    fx.take(None),
    fx.take(slice(np.int64(5))),
    fx.take(slice(None, None, -1)),
    fx.take(np.arange(20), axis=1),
    fx.pad(None, value=1),
    fx.pad(8, 1, value=np.array(-np.inf)),
    fx.scale(1 / 3),
    fx.offset(1 / 3),
]


def test_every_public_rule_and_step_is_among_the_samples():
    functions = {name: value for name in fx.__all__ if inspect.isfunction(value := getattr(fx, name))}
    makers = {name for name, value in functions.items() if value.__annotations__.get("return") in (fx.Rule, fx.Step)}
    assert makers == {item.call.function for item in RULES + STEPS} | {"apply", "derive"}


@pytest.mark.parametrize("item", RULES + STEPS, ids=lambda item: item.call.function)
def test_each_printed_form_makes_an_equal_rule_or_step(item):
    names = {"fx": fx, "size": fx.size} | {
        each.call.function: getattr(fx, each.call.function) for each in RULES + STEPS
    }
    texts = [repr(item), item.call.advice(), item.call.text(), item.call.text(width=10)]
    for again in [*(eval(text, names) for text in texts), pickle.loads(pickle.dumps(item))]:
        assert (again, hash(again), repr(again)) == (item, hash(item), repr(item))
    assert not item.call.holds_function
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(item, dataclasses.fields(item)[0].name, None)


def test_rules_and_steps_that_differ_are_not_equal():
    assert [pair for pair in itertools.combinations(RULES + STEPS, 2) if pair[0] == pair[1]] == []
    assert fx.apply(lambda x: x) != fx.apply(lambda x: -x)
    assert fx.apply(np.exp) != fx.apply(np.exp, np.log) == fx.apply(np.exp, np.log)
    derived = [fx.derive(["a", "b"], "c", function, shape=[2]) for function in (np.add, np.add, np.multiply)]
    assert len(set(derived)) == 2


def test_a_function_is_shown_by_its_name_and_is_known_to_be_no_text():
    rule = fx.param("w", [fx.apply(np.exp, np.log)])
    assert (repr(rule), rule.call.holds_function) == ("param('w', steps=[apply(exp, inverse=log)])", True)


def test_a_function_needs_no_hash():
    @dataclasses.dataclass
    class Constant:
        number: float

        def __call__(self, _):
            return self.number

    rule = fx.param("w", [fx.scale(Constant(3.0)), fx.apply(Constant(2.0))])
    assert fx.import_torch_ckpt({"w": np.ones(2)}, [rule])["params"]["w"] == 2


def test_two_equal_stack_rules_make_two_stacks():
    weights = {f"l.{i}.{j}.w": np.full(1, 10.0 * i + j) for i in range(2) for j in range(3)}
    rules = [fx.param("**"), fx.stack("l.{i}", "l"), fx.stack("l.{i}", "l")]
    like = {"l": {"w": np.zeros((3, 2, 1), np.float32)}}
    assert fx.import_torch_ckpt(weights, rules, like=like)["l"]["w"][..., 0].tolist() == [[0, 10], [1, 11], [2, 12]]


def test_a_rule_does_not_follow_later_changes_to_its_arguments():
    steps = [fx.flip()]
    rule = fx.param("w", steps)
    steps.append(fx.transpose())
    assert repr(rule) == "param('w', steps=[flip()])"
