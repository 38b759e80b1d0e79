"""A right port is verified, and a wrong one is not, however small its fault or narrow its dtype."""

from collections import namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from tests.parity.twins import torch_module
from tests.support import randomized

X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))


def model_of(forward, **parts):
    return randomized(torch_module(forward, **parts))


def leaves_of(model, without=(), dtype=jnp.float32):
    """Shapes under PyTorch's own names and layouts."""
    tree = {}
    for name, tensor in model.state_dict().items():
        if not name.startswith(tuple(without)):
            *modules, last = name.split(".")
            node = tree
            for module in modules:
                node = node.setdefault(module, {})
            node[last] = jax.ShapeDtypeStruct(tensor.shape, dtype)
    return tree


def verify(model, forward, *, x=X, jax_x=None, without=(), rules=(), dtype=jnp.float32, file=None, **options):
    jax_x = x.float().numpy().astype(dtype) if jax_x is None else jax_x
    like = fx.blueprint(leaves_of(model, without, dtype), jax_x, call=forward)
    return fx.verify_rules(file or model.state_dict(), rules, fx.record_torch(model, x), like=like, **options)


def fc(w, x):
    return x @ w["weight"].T + w.get("bias", 0)


def mlp():
    return model_of(lambda m, x: m.b(nn.functional.gelu(m.a(x))), a=nn.Linear(8, 16), b=nn.Linear(16, 4))


def jax_mlp(w, x, approximate=False):
    return fc(w["b"], jax.nn.gelu(fc(w["a"], x), approximate))


@pytest.mark.parametrize("theirs", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ours", [jnp.float32, jnp.bfloat16])
def test_the_two_gelus_are_told_apart_in_any_dtypes(theirs, ours):
    model, x = mlp().to(theirs), X.to(theirs)
    right = verify(model, jax_mlp, x=x, dtype=ours)
    assert right and right.error < 1e-5 and right.limit == 1e-4
    wrong = verify(model, lambda w, x: jax_mlp(w, x, approximate=True), x=x, dtype=ours)
    assert not wrong
    assert "Use gelu(x, approximate=False)" in str(wrong)


def test_the_error_is_relative():
    verdict = verify(mlp(), lambda w, x: jax_mlp(w, x) * 1.04)
    assert verdict.error == pytest.approx(0.04, rel=1e-3)
    assert "0.96154 times" in verdict.difference.cause


def test_a_model_that_was_rounded_on_loading_is_verified_against_the_finer_file():
    model = mlp()
    file = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert verify(model.bfloat16(), jax_mlp, file=file).error < 1e-5


def test_a_file_of_other_weights_is_named():
    model = mlp()
    verdict = verify(model, jax_mlp, file={name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    assert not verdict
    assert "Record the model that this checkpoint holds" in str(verdict)


@pytest.mark.parametrize("is_file_finer", [False, True])
def test_a_rule_that_computes_is_not_rounded_to_the_leaf(is_file_finer):
    model = model_of(lambda m, x: x * m.weight, weight=nn.Parameter(torch.ones(8)))
    file = {"weight": model.weight.detach().clone()} if is_file_finer else None
    model.bfloat16()
    rules = [fx.param("weight", steps=[fx.offset(-3.0)])]
    assert verify(model, lambda w, x: x * (w["weight"] + 3), rules=rules, dtype=jnp.bfloat16, file=file).error < 1e-5


def test_a_constant_that_stays_rounded_widens_the_limit_and_says_so():
    model = model_of(lambda m, x: m.a(x) * 0.1 * 3.0, a=nn.Linear(8, 8))
    verdict = verify(model, lambda w, x: fc(w["a"], x) * 0.3, dtype=jnp.bfloat16)
    assert verdict and 1e-4 < verdict.error < verdict.limit == 3e-3
    assert "the constant 0.3008 in JAX" in str(verdict)


def test_a_rounded_constant_excuses_only_what_its_rounding_can_cause():
    model = model_of(lambda m, x: x + m.a(x) * 0.1 * 0.1, a=nn.Linear(8, 8))
    assert verify(model, lambda w, x: x + fc(w["a"], x) * 0.01, dtype=jnp.bfloat16)
    wrong = verify(model, lambda w, x: x + fc(w["a"], x) * 0.0105, dtype=jnp.bfloat16)
    assert not wrong and wrong.error < 3e-3


@pytest.mark.parametrize("fault", [lambda y: y.at[1, 3].multiply(1.001), lambda y: y.at[0, 0, 0].set(jnp.nan)])
def test_a_fault_in_one_token_does_not_drown(fault):
    model = model_of(lambda m, x: m.a(x), a=nn.Linear(8, 32))
    assert not verify(model, lambda w, x: fault(fc(w["a"], x)), x=torch.randn(2, 500, 8))


def test_masked_logits_hide_nothing():
    mask = np.arange(8) < 6
    model = model_of(lambda m, x: m.a(x).masked_fill(torch.tensor(mask), -1e9), a=nn.Linear(8, 8))
    assert verify(model, lambda w, x: jnp.where(mask, -jnp.inf, fc(w["a"], x)))
    assert not verify(model, lambda w, x: jnp.where(mask, -1e9, fc(w["a"], x) * 1.001))


def test_a_huge_negative_output_is_no_mask():
    assert not verify(model_of(lambda m, x: m.a(x) - 1e9, a=nn.Linear(8, 8)), lambda w, x: fc(w["a"], x) - 2e9)


def test_an_output_of_zeros_shows_nothing():
    model = mlp()
    nn.init.zeros_(model.b.weight), nn.init.zeros_(model.b.bias)
    assert "all zeros" in verify(model, jax_mlp).problems[0]


def test_the_recorded_input_takes_the_place_of_a_stand_in():
    for stand_in in (jax.ShapeDtypeStruct((1, 3, 8), jnp.float32), np.zeros((2, 6, 8)), np.random.rand(2, 6, 8)):
        assert verify(mlp(), jax_mlp, jax_x=stand_in)


def two_heads(pack):
    layers = {"fc": nn.Linear(8, 16), "aux": nn.Linear(16, 4), "head": nn.Linear(16, 4)}
    return model_of(lambda m, x: pack(m.aux(h := m.fc(x).relu()), m.head(h)), **layers)


def heads(w, x):
    hidden = jax.nn.relu(fc(w["fc"], x))
    return [fc(w[name], hidden) for name in ("aux", "head") if name in w]


Heads = namedtuple("Heads", ["logits", "aux"])
NAMED = lambda aux, logits: {"aux": aux, "logits": logits}  # noqa: E731
PLACED = lambda aux, logits: (aux, logits)  # noqa: E731


@pytest.mark.parametrize(
    ("theirs", "ours", "ok"),
    [
        (NAMED, NAMED, True),
        (NAMED, PLACED, True),
        (NAMED, lambda aux, logits: Heads(logits, aux), True),
        (NAMED, lambda aux, logits: {"logits": logits}, True),
        (PLACED, lambda aux, logits: [aux, logits], True),
        (PLACED, lambda aux, logits: (None, logits), True),
        (PLACED, lambda aux, logits: aux, True),
        (NAMED, lambda aux, logits: NAMED(logits, aux), False),
        (NAMED, lambda aux, logits: {"logits": aux}, False),
        (NAMED, lambda aux, logits: aux, False),
        (NAMED, lambda aux, logits: {"first": aux, "second": logits}, False),
        (PLACED, lambda aux, logits: (logits, aux), False),
        (PLACED, lambda aux, logits: (aux, logits, logits), False),
        (PLACED, lambda aux, logits: (aux, logits[..., :3]), False),
        (PLACED, lambda aux, logits: (), False),
    ],
)
def test_outputs_pair_by_key_or_position_and_never_by_value(theirs, ours, ok):
    assert verify(two_heads(theirs), lambda w, x: ours(*heads(w, x))).ok == ok


@pytest.mark.parametrize("deepest_first", [True, False])
def test_a_bare_output_stands_for_no_earlier_state_of_its_shape(deepest_first):
    def forward(m, x):
        states = [early := m.a(x), m.b(early)]
        return dict(zip("yz", states[::-1], strict=True)) if deepest_first else states

    model = model_of(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    assert not verify(model, lambda w, x: fc(w["a"], x), without=["b"])
    assert not verify(model, lambda w, x: [fc(w["a"], x)], without=["b"])
    assert verify(model, lambda w, x: fc(w["b"], fc(w["a"], x))).ok == deepest_first


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(lambda *both: both, lambda y: {"probs": y}), (lambda y, probs: {"logits": y, "probs": probs}, lambda y: y)],
)
def test_an_output_with_no_key_or_position_cannot_choose_between_logits_and_probabilities(theirs, ours):
    model = model_of(lambda m, x: theirs(y := m.a(x), y.softmax(-1)), a=nn.Linear(8, 4))
    assert "could stand for any of" in verify(model, lambda w, x: ours(fc(w["a"], x))).problems[0]


def test_a_skipped_head_is_not_what_a_bare_output_stands_for():
    verdict = verify(two_heads(NAMED), lambda w, x: heads(w, x)[0], without=["aux"], rules=[fx.skip("aux")])
    assert verdict and verdict.compared[0].theirs == "<model>:logits"
    assert verdict.unreached_tensors == ["aux.weight", "aux.bias"]


@pytest.mark.parametrize(
    ("extra", "ok"),
    [
        (lambda y: (y.argmax(-1), y.sum(), 3), True),
        (lambda y: (y.argmin(-1), y.sum(), 3), False),
        (lambda y: (y.argmax(-1), y.mean(), 3), False),
        (lambda y: (y.argmax(-1), y.sum(), 4), False),
    ],
)
def test_integers_and_scalars_count(extra, ok):
    model = model_of(lambda m, x: (y := m.a(x), y.argmax(-1), y.sum(), 3), a=nn.Linear(8, 5))
    assert verify(model, lambda w, x: (y := fc(w["a"], x), *extra(y))).ok == ok


def test_channels_may_be_last_only_in_a_feature_map():
    conv = model_of(lambda m, x: m.a(x).relu(), a=nn.Conv1d(6, 8, 1, bias=False))
    verdict = verify(conv, lambda w, x: jax.nn.relu(jnp.einsum("bct,oc->bto", x, w["a"]["weight"][..., 0])))
    assert verdict and "with channels last" in str(verdict)
    scores = model_of(lambda m, x: m.q(x) @ m.k(x).mT, q=nn.Linear(8, 4), k=nn.Linear(8, 4))
    assert not verify(scores, lambda w, x: fc(w["k"], x) @ fc(w["q"], x).mT)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (lambda y: y[:, -1], "the last 1 of its 6 tokens"),
        (lambda y: y[:, :2], "the first 2 of its 6 tokens"),
        (lambda y: jnp.pad(y, [(0, 0), (0, 0), (0, 4)]), "4 entries of padding"),
        (lambda y: y.mean(1), "Not verified"),
        (lambda y: jnp.tile(y, 2), "outputs="),
    ],
)
def test_the_report_says_which_part_a_port_stands_for(part, words):
    verdict = verify(mlp(), lambda w, x: part(jax_mlp(w, x)))
    assert words in str(verdict)
    assert verdict.ok == (words not in ("Not verified", "outputs="))


def test_a_backbone_is_verified_as_such_and_only_if_the_head_is_left_out():
    model = model_of(lambda m, x: m.head(m.body(x)), body=mlp(), head=nn.Linear(4, 3))
    verdict = verify(model, lambda w, x: jax_mlp(w["body"], x), without=["head"])
    assert verdict and verdict.backbone == "body"
    assert not verify(model, lambda w, x: jax_mlp(w["body"], x))


@pytest.mark.parametrize(
    ("forward", "parts"),
    [
        (lambda m, x: m.body(x).tanh(), {}),
        (lambda m, x: m.body(x).mean(), {}),
        (lambda m, x: m.head(m.more(m.body(x))), {"more": nn.Linear(4, 4), "head": nn.Linear(4, 3)}),
    ],
)
def test_a_port_that_stops_short_is_no_backbone(forward, parts):
    model = model_of(forward, body=mlp(), **parts)
    assert not verify(model, lambda w, x: jax_mlp(w["body"], x), without=parts)


def test_outputs_picks_what_to_compare_and_so_which_tensors_matter():
    def port(w, x):
        return {"flat": heads(w, x)[0].ravel(), "cache": x}

    def with_(outputs):
        return verify(two_heads(NAMED), port, without=["aux"], outputs=outputs)

    assert not with_(None)
    assert with_(lambda ours, theirs: (ours["flat"], theirs.logits.ravel()))
    assert not with_(lambda ours, theirs: (ours["flat"], theirs["aux"].ravel()))
    assert not with_(lambda ours, theirs: (ours["flat"], ours["flat"]))
    assert not with_(lambda ours, theirs: (theirs["logits"], theirs["logits"]))
    assert with_(lambda ours, theirs: (ours["flat"], theirs[1].ravel() + 1e-7 * theirs[0].ravel())).dropped


def faint_block():
    parts = {"a": nn.Linear(8, 8), "faint": nn.RMSNorm(8)}
    return model_of(lambda m, x: (h := m.a(x)) + 1e-7 * m.faint(h), **parts)


@pytest.mark.parametrize("without", [["faint"], []])
def test_a_tensor_that_pytorch_read_must_reach_a_leaf_that_is_used(without):
    verdict = verify(faint_block(), lambda w, x: fc(w["a"], x), without=without)
    assert verdict.error < 1e-5 and not verdict
    assert verdict.dropped == ["faint.weight"]


@pytest.mark.parametrize("in_file", [True, False])
def test_the_users_own_skip_excuses_it(in_file):
    model = faint_block()
    file = {name: tensor for name, tensor in model.state_dict().items() if in_file or "faint" not in name}
    options = {"without": ["faint"], "file": file}
    assert not verify(model, lambda w, x: fc(w["a"], x), **options)
    rules = [fx.skip("faint.weight")]
    assert verify(model, lambda w, x: fc(w["a"], x), rules=rules, **options)


def test_tensors_are_known_by_their_values_under_other_names():
    model = faint_block()
    file = {f"t{number}": tensor for number, tensor in enumerate(model.state_dict().values())}
    rules = [fx.rename("t0", "a.weight"), fx.rename("t1", "a.bias")]
    assert verify(model, lambda w, x: fc(w["a"], x), without=["faint"], file=file, rules=rules).dropped == ["t2"]


def test_a_tensor_that_the_file_stores_in_parts_needs_them_all():
    model = model_of(lambda m, x: x @ m.w[0] + 1e-8 * x @ m.w[1], w=nn.Parameter(torch.ones(2, 8, 8)))
    file, trace = {"w0": model.w[0].detach(), "w1": model.w[1].detach()}, fx.record_torch(model, X)

    def verdict(*names):
        like = fx.blueprint({name: np.zeros((8, 8), np.float32) for name in names}, X.numpy(), call=forward)
        return fx.verify_rules(file, [], trace, like=like)

    def forward(w, x):
        return x @ w["w0"] + (1e-8 * x @ w["w1"] if "w1" in w else 0)

    assert verdict("w0", "w1")
    assert verdict("w0").dropped == ["w1"]


def test_each_part_of_a_split_tensor_must_reach_a_leaf_or_be_skipped():
    model = model_of(lambda m, x: x @ m.w[:8] + 1e-8 * x @ m.w[8:], w=nn.Parameter(torch.ones(16, 8)))
    like = fx.blueprint({"a": np.zeros((8, 8), np.float32)}, X.numpy(), call=lambda w, x: x @ w["a"])
    rules, trace = [fx.split("w", ["a", "b"])], fx.record_torch(model, X)
    assert fx.verify_rules(model.state_dict(), rules, trace, like=like).dropped == ["w"]
    verdict = fx.verify_rules(model.state_dict(), [*rules, fx.skip("b")], trace, like=like)
    assert verdict and "only a part of w" in str(verdict)


@pytest.mark.parametrize("record_only", ["<model>", "a"])
def test_a_trace_of_some_layers_gives_the_same_verdict_and_blames_no_other(record_only):
    model = mlp()
    trace = fx.record_torch(model, X, record_only=record_only)
    for approximate in (False, True):
        like = fx.blueprint(leaves_of(model), X.numpy(), call=jax_mlp, approximate=approximate)
        verdict = fx.verify_rules(model.state_dict(), [], trace, like=like)
        assert (verdict.ok, verdict.difference) == (not approximate, None)


def test_the_report_says_what_the_run_did_not_reach():
    model = model_of(lambda m, ids: m.table(ids), table=nn.Embedding(10, 4), spare=nn.Linear(2, 2, bias=False))
    ids = torch.tensor([[1, 7, 1]])
    verdict = verify(model, lambda w, ids: w["table"]["weight"][ids], x=ids, jax_x=ids.numpy())
    assert str(verdict).splitlines()[:5] == [
        "Verified: on one input ([1, 3]), with both models in float32 and a limit of 1.0e-04.",
        "The JAX model's output is PyTorch's <model> [1, 3, 4], with a relative error of 0.0e+00.",
        "Tensors that the run did not reach: spare.weight.",
        "Leaves that the run did not reach: spare/weight.",
        "Rows that the run did not reach: 8 of the 10 in table.weight.",
    ]


def test_rules_that_do_not_import_are_not_verified():
    verdict = verify(mlp(), jax_mlp, rules=[fx.skip("b")])
    assert not verdict and verdict.error == np.inf
    assert "b/weight" in str(verdict) and isinstance(verdict.import_error, fx.RuleError)


def test_a_trace_that_cannot_give_a_verdict_says_how_to_record_again():
    like = fx.blueprint({"w": np.ones(2)}, np.ones(2), call=lambda w, x: x)
    old = fx.Trace.load(Path(__file__).parents[1] / "parity" / "trace_v1.safetensors")
    for trace, words in ((old, "version 1"), ({"y": np.ones(2)}, "this is none")):
        with pytest.raises(fx.FluxImportError, match=f"{words}.*fx.record_torch"):
            fx.verify_rules({"w": np.ones(2)}, [], trace, like=like)


def test_a_step_that_changes_the_input_in_place_is_missed_in_the_port():
    class Scaling(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.div_(255))

    model, x = Scaling(4, 4).eval(), 255 * torch.rand(3, 4)
    trace = fx.record_torch(model, x)
    params = {"weight": np.zeros((4, 4), np.float32), "bias": np.zeros(4, np.float32)}

    def verdict(scale):
        like = fx.blueprint(params, x.numpy(), call=lambda p, x: (x * scale) @ p["weight"].T + p["bias"])
        return fx.verify_rules(model.state_dict(), [], trace, like=like)

    assert verdict(1 / 255).ok
    assert not verdict(1).ok


SINES = np.sin(np.arange(80, dtype=np.float32)).reshape(10, 8)


def with_table(table=SINES):
    model = model_of(lambda m, x: m.a(x + m.table.weight[:6]), a=nn.Linear(8, 4), table=nn.Embedding(10, 8))
    model.table.weight.data = torch.tensor(table)
    return model


def with_constant(w, x):
    return fc(w["a"], x + jnp.asarray(SINES)[:6])


@pytest.mark.parametrize("is_in_file", [True, False])
def test_a_table_that_the_jax_model_holds_as_a_constant_is_accounted_for(is_in_file):
    model = with_table()
    file = {name: tensor for name, tensor in model.state_dict().items() if is_in_file or "table" not in name}
    verdict = verify(model, with_constant, without=["table"], file=file)
    assert verdict and "its own constant for table.weight" in str(verdict)


def test_a_constant_does_not_excuse_a_leaf_that_is_ignored_or_a_tensor_of_zeros():
    assert verify(with_table(), with_constant).dropped == ["table.weight"]
    zeros = np.zeros_like(SINES)
    verdict = verify(with_table(zeros), lambda w, x: fc(w["a"], x + jnp.asarray(zeros)[:6]), without=["table"])
    assert verdict.dropped == ["table.weight"]


@pytest.mark.parametrize(
    ("epsilon", "approximate", "message"),
    [(1e-5, True, "Use gelu(x, approximate=False)"), (1e-3, False, "The epsilon of norm is 1e-05")],
)
def test_another_setting_is_refused_though_a_large_score_hides_it(epsilon, approximate, message):
    def forward(w, x, epsilon, approximate, shift):
        normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(jnp.var(x, -1, keepdims=True) + epsilon)
        return jax.nn.gelu(normed * w["norm"]["weight"] + w["norm"]["bias"], approximate).sum(-1) + shift

    def verdict(epsilon, approximate, shift):
        model = model_of(lambda m, x: nn.functional.gelu(m.norm(x)).sum(-1) + shift, norm=nn.LayerNorm(8))
        return verify(model, lambda w, x: forward(w, x, epsilon, approximate, shift))

    shifts = (10.0**exponent for exponent in np.arange(0, 4, 0.5))
    shift, wrong = next((shift, v) for shift in shifts if (v := verdict(epsilon, approximate, shift)).error < 1e-4)
    assert not wrong.ok and message in str(wrong)
    right = verdict(1e-5, False, shift)
    assert right.ok and right.limit == 1e-4
