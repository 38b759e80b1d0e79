"""A toy's rules are right on a larger model, or refuse it."""

import runpy
from functools import partial

import numpy as np
import pytest

import fluximport as fx
from tests.discovery import toys
from tests.discovery.toys import Heads

TOY, ONE_KEY, ONE_HEAD, LARGE = Heads(4, 2, 6), Heads(2, 1, 6), Heads(1, 1, 6), Heads(6, 3, 10)


def attention(**style):
    return lambda *heads: toys.attention(Heads(*heads), **style)


# A family of models, the toy's sizes, the real model's, and the most rules that a person would write.
CARRY_OVER = {
    "rotary pairs in flat kernels": (attention(pairs="jax"), TOY, LARGE, 4),
    "heads of another size in the same width": (attention(pairs="torch"), Heads(2, 2, 12), Heads(4, 4, 6), 4),
    "a scale in a flat kernel": (attention(is_scaled=True), TOY, LARGE, 4),
    "projections fused by head": (attention(stored="by head"), TOY, LARGE, 5),
    "one key head, shared as in PyTorch": (attention(), ONE_KEY, LARGE, 4),
    "one key head on both sides": (attention(stored="fused"), ONE_KEY, Heads(2, 1, 10), 6),
    "a key head for each, fused by head": (attention(stored="by head", is_flat=False), Heads(2, 2, 6), LARGE, 5),
    "latent attention": (toys.latent_attention, (2, 5, 5), (3, 9, 4), 3),
    "fused parts with an axis of their own, on a mesh": (
        partial(toys.gated_on_a_mesh, is_flat=False),
        (2, 10),
        (1, 14),
        4,
    ),
    "more heads, fused on both sides": (attention(stored="fused", fused="by head"), Heads(2, 2, 6), Heads(5, 5, 10), 5),
    "gates in another order": (partial(toys.reversed_parts, are_multiplied=True), (5, 5), (9, 9), 3),
    "a GRU's gates in another order": (toys.gru_with_other_gate_order, (4,), (7,), 14),
    "a kernel with its width first": (toys.width_first_kernel, (2,), (3,), 1),
    "padded heads in flat kernels": (toys.flat_padded_heads, (TOY, 8), (Heads(6, 3, 6), 8), 12),
    "fused layers that are each padded": (toys.padded_halves, (5, 8), (7, 8), 7),
    "two stacks": (toys.two_stacks, (1, 2), (3, 2), 5),
    "two stacks of one length and kind": (partial(toys.two_stacks, have_gates=False), (2, 2), (1, 3), 4),
    "two stacks of one block": (toys.two_stacks, (1, 1), (2, 3), 5),
    "two lists": (partial(toys.two_stacks, is_scanned=False), (1, 2), (2, 3), 3),
    "one turn of a named cycle": (partial(toys.cycle, names=["local", "full"]), (1,), (3,), 4),
    "a numbered cycle and a rest": (toys.cycle, (2, ["l_0", "l_1"], 1), (2, ["l_0", "l_1", "l_2"], 2), 3),
    "a list that both run backwards": (partial(toys.list_run_backwards, run=toys.backward_scan), (2,), (4,), 2),
    "nested scans": (toys.nested_scans, (2, 2), (3, 4), 4),
    "a cycle with no scan": (toys.unscanned_cycle, (2,), (3,), 3),
    "a norm and a head after the blocks": (toys.with_head, (2,), (4,), 4),
    "one scanned block and a head": (toys.with_head, (1,), (3,), 4),
    "a head like the other layers": (toys.plain_layers_with_head, (2,), (4,), 2),
    "a layout in every other block": (partial(toys.turned_blocks, is_turned=lambda at: at % 2), (4,), (6,), 2),
    "leaves that later blocks do not use": (toys.shared_gates, (3, 2), (5, 3), 3),
    "layers that only some blocks fuse": (toys.fused_in_some, ([1, 0, 1],), ([1, 1, 0, 1, 0],), 3),
}

# The same, with what the error says.
REFUSED = {
    "one head, fused by head": (attention(stored="by head"), ONE_HEAD, Heads(2, 2, 6), r"it is \[36, 6\]"),
    "one head, fused on both sides": (
        attention(stored="by head", fused="one after another"),
        ONE_HEAD,
        Heads(2, 2, 6),
        "toy",
    ),
    "one key head, fused": (attention(stored="by head", is_flat=False), ONE_KEY, TOY, "toy"),
    "one key head, taken in turns": (attention(sharing="turns"), ONE_KEY, TOY, "toy"),
    "a key head for each, taken in turns": (attention(sharing="turns"), Heads(2, 2, 6), TOY, "toy"),
    "a key head for each, joined by head": (attention(fused="by head"), Heads(2, 2, 6), Heads(8, 2, 6), "v.weight is"),
    "a key head for each, fused on both sides": (
        attention(stored="fused", fused="by head"),
        Heads(2, 2, 6),
        Heads(8, 2, 6),
        "toy",
    ),
    "other heads in a fused layer of the same size": (
        attention(stored="fused", fused="one after another", is_scaled=True),
        Heads(2, 2, 6),
        Heads(4, 1, 6),
        "o.weight",
    ),
    "several heads in each group of a fused layer": (toys.stored_by_shard, (4,), (8,), "toy"),
    "reordered parts that are equal only in the toy": (toys.reversed_parts, (5, 5), (7, 11), "toy"),
    "more reordered parts": (toys.reversed_parts, (5, 5, 5), (6, 6, 6, 6), "toy"),
    "padded heads, then also repeated": (toys.padded_heads, (1,), (2,), "k.weight"),
    "padded heads, repeated more often": (toys.padded_heads, (2,), (1,), "k.weight"),
    "padded heads of twice the size": (toys.flat_padded_heads, (TOY, 8), (Heads(4, 2, 12), 16), "heads of size 8"),
    "padded halves of twice the size": (partial(toys.padded_halves, is_fused=True), (5, 8), (10, 16), "toy"),
    "a scale that happens to be 1": (toys.merged_adapter, (8,), (4,), "toy"),
    "a fused kernel on one device": (toys.gated_on_a_mesh, (1, 10), (2, 10), "axis 'm', and the model has 2"),
    "one key head on each device": (toys.attention_on_a_mesh, (TOY,), (Heads(8, 4, 6),), "toy"),
    "a fused kernel on more devices": (toys.gated_on_a_mesh, (2, 12), (4, 12), "axis 'm', and the model has 4"),
    "a mirrored kernel of one tap": (toys.mirrored_kernel, (1,), (3,), "toy"),
    "a kernel of one tap with its width first": (toys.width_first_kernel, (1,), (3,), "toy"),
    "a transposed kernel of one tap": (toys.transposed_kernel, (1,), (3,), "toy"),
    "a scale that follows from a rank": (toys.merged_adapter, (2,), (4,), "toy"),
    "a head of one pair": (attention(pairs="jax"), Heads(4, 2, 2), TOY, "heads of size 2"),
    "a head of two pairs": (attention(pairs="torch"), Heads(4, 2, 4), Heads(4, 2, 8), "heads of size 4"),
    "one group of a fused layer": (toys.gated_groups, (1,), (3,), "toy"),
    "two groups that look like halves": (toys.transposed_groups, (2,), (4,), "toy"),
    "one block that could be inferred": (toys.same_names, (1,), (2,), "no rule claims norms.1.weight"),
    "one block of a reversed list": (toys.reversed_list, (1,), (2,), "1.fc.weight"),
    "one scanned block of a list that PyTorch runs backwards": (toys.list_run_backwards, (1,), (3,), "has 3 of these"),
    "one turn of a backward scan": (partial(toys.stack_then, toys.backward_scan), (2, 1), (2, 3), "has 5 of these"),
    "one turn of a flipped stack": (partial(toys.stack_then, toys.flipped_scan), (2, 1), (2, 3), "has 5 of these"),
    "one backward turn, and as many blocks": (partial(toys.stack_then, toys.backward_scan), (2, 1), (1, 2), "up/w"),
    "one turn of an inner scan": (toys.nested_scans, (2, 1), (3, 4), "has 12 of these"),
    "one turn of a cycle with no scan": (toys.unscanned_cycle, (1,), (2,), "2.fc.weight"),
    "one block with a layout of its own": (
        partial(toys.turned_blocks, is_turned=lambda at: at % 3 == 2),
        (3,),
        (6,),
        "has 6 of these",
    ),
}


@pytest.mark.parametrize("name", CARRY_OVER)
def test_rules_carry_over_to_the_real_model_and_export_it(name, tmp_path):
    family, toy, sizes, most_rules = CARRY_OVER[name]
    found = family(*toy).discover()
    assert found.ok, found
    assert len(found.rules) <= most_rules, found
    found.save(tmp_path / "rules.py")
    rules = runpy.run_path(tmp_path / "rules.py")["RULES"]

    real = family(*sizes)
    params = real.check(rules)
    state = {name: tensor.numpy() for name, tensor in real.module.state_dict().items()}
    exported = fx.export_state_dict(params, rules, template={k: 0 * v for k, v in state.items()}, like=real.like)
    for tensor, array in state.items():
        np.testing.assert_allclose(exported[tensor], array, atol=1e-6, err_msg=tensor)


@pytest.mark.parametrize("name", REFUSED)
def test_rules_refuse_a_model_whose_layout_the_toy_did_not_show(name):
    family, toy, sizes, message = REFUSED[name]
    found = family(*toy).discover()
    assert found.ok, found
    with pytest.raises(fx.RuleError, match=message):
        family(*sizes).check(found.rules)


def test_rules_for_a_mesh_need_a_blueprint_that_shows_it():
    pair = toys.gated_on_a_mesh(2, 10)
    rules = pair.discover().rules
    pair.check(rules)
    with pytest.raises(fx.RuleError, match=r"for 2 devices.*cannot be checked"):
        fx.import_torch_ckpt(pair.module.state_dict(), rules, like=pair.model)


def test_a_size_from_the_data_flow_needs_no_blueprint_for_the_model_it_was_found_on():
    toy, real = toys.attention(TOY, pairs="jax"), toys.attention(LARGE, pairs="jax")
    rules = toy.discover().rules
    exported = fx.export_state_dict(toy.check(rules), rules, template=toy.module.state_dict())
    np.testing.assert_array_equal(exported["q.weight"], toy.module.q.weight.detach())
    with pytest.raises(fx.RuleError, match=r"pass like=fx\.blueprint"):
        fx.export_state_dict(real.check(rules), rules, template=real.module.state_dict())
