"""Resuming a PyTorch run in optax, against PyTorch's own continuation."""

import copy
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import fluximport as fx
from tests.formats.builders import quietly
from tests.formats.test_bundles import PPO, ppo_members
from tests.support import assert_same_trees, normal, randomized


def train(model, optimizer, steps, loss, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def continue_in_optax(loss, tx, params, state, steps):
    @jax.jit
    def update(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    for batch in steps:
        params, state = update(params, state, batch)
    return params


def distance(a, b):
    return max(jax.tree.leaves(jax.tree.map(lambda x, y: float(jnp.abs(x - y).max()), a, b)))


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 16)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(2)
        )

    def forward(self, tokens):
        return nn.Sequential(*self.blocks)(self.embed(tokens)) @ self.embed.weight.T


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadDotProductAttention(2, name="self_attn")(linen.LayerNorm(1e-5, name="norm1")(x))
        hidden = linen.Dense(16, name="linear1")(linen.LayerNorm(1e-5, name="norm2")(x))
        return x + linen.Dense(16, name="linear2")(linen.gelu(hidden, approximate=False)), None


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(16, 16, name="embed")
        blocks = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)(name="blocks")
        return embed.attend(blocks(embed(tokens), None)[0])


@pytest.mark.slow
def test_a_transformer_continues_where_pytorch_left_off(tmp_path):
    tokens = np.random.default_rng(0).integers(16, size=(40, 4, 7))
    model = randomized(TorchTransformer()).train()
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    # The keys' bias has no true gradient, and with a tiny epsilon Adam would turn its rounding noise into steps.
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], 3e-3, eps=1e-4, weight_decay=0.1
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)

    def torch_loss(model, step):
        batch = torch.from_numpy(tokens[step])
        return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def loss(params, batch):
        logits = Transformer().apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    train(model, optimizer, range(20), torch_loss, scheduler)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path := tmp_path / "run.pt")
    train(model, optimizer, range(20, 40), torch_loss, scheduler)

    rules, like = [fx.stack("blocks.{i}", "blocks")], fx.blueprint(Transformer(), tokens[0])
    params, expected = (
        fx.import_torch_ckpt(source, rules, like=like)["params"] for source in (path, model.state_dict())
    )
    with fx.open_checkpoint(path) as checkpoint:
        group = checkpoint.extras["optimizer"]["param_groups"][0]
    decayed = jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding"), params)
    schedule = optax.cosine_decay_schedule(group["initial_lr"], 50)
    tx = optax.adamw(schedule, *group["betas"], group["eps"], weight_decay=group["weight_decay"], mask=decayed)
    state = fx.import_optimizer_state(path, rules, optimizer=tx, params=params, like=like)
    assert distance(continue_in_optax(loss, tx, params, state, tokens[20:]), expected) < 1e-5
    assert distance(continue_in_optax(loss, tx, params, tx.init(params), tokens[20:]), expected) > 1e-3


RULES = [fx.linear("*")]


def mlp():
    return randomized(nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}))


def mlp_torch_loss(model, step):
    return model.b(model.a(torch.from_numpy(normal(8, 4, seed=step))).tanh()).square().mean()


def mlp_loss(params, x):
    a, b = params["params"]["a"], params["params"]["b"]
    return jnp.square(jnp.tanh(x @ a["kernel"] + a["bias"]) @ b["kernel"] + b["bias"]).mean()


def trained(make=lambda model: torch.optim.Adam(model.parameters(), 0.01), model=None, loss=mlp_torch_loss):
    """A checkpoint after three steps, and the model after six."""
    model = model or mlp()
    train(model, optimizer := make(model), range(3), loss)
    checkpoint = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    train(model, optimizer, range(3, 6), loss)
    return checkpoint, model


def assert_continues(source, model, tx, weights=None, **options):
    params = fx.import_torch_ckpt(weights or source, RULES)
    state = fx.import_optimizer_state(source, RULES, optimizer=tx, params=params, **options)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
    result = continue_in_optax(mlp_loss, tx, params, state, [normal(8, 4, seed=step) for step in range(3, 6)])
    assert distance(result, fx.import_torch_ckpt(model.state_dict(), RULES)) < 1e-6


def late_rate(step):
    return jnp.where(step < 3, 9.0, 0.01)


def only(layer):
    return {"params": {"a": layer == "a", "b": layer == "b"}}


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1e9), optax.adam(late_rate)),
        optax.inject_hyperparams(optax.adam)(late_rate),
        optax.chain(*(optax.masked(optax.adam(late_rate), only(layer)) for layer in "ab")),
        optax.partition({"x": optax.adam(late_rate), "y": optax.adam(0.01)}, {"params": {"a": "x", "b": "y"}}),
        optax.apply_if_finite(optax.adam(late_rate), 3),
        optax.MultiSteps(optax.adam(late_rate), 1),
    ],
)
def test_adam_is_found_inside_each_wrapper_and_every_count_is_set(tx):
    assert_continues(*trained(), tx)


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_with_momentum(nesterov):
    checkpoint, model = trained(lambda m: torch.optim.SGD(m.parameters(), 0.01, 0.9, nesterov=nesterov))
    assert_continues(checkpoint, model, optax.sgd(0.01, 0.9, nesterov))
    assert_continues(checkpoint | {"global_step": 3}, model, tx := optax.sgd(late_rate, 0.9, nesterov))
    assert_continues(checkpoint, model, tx, step=3)
    with pytest.raises(fx.RuleError, match="Pass step="):
        fx.import_optimizer_state(checkpoint, RULES, optimizer=tx, params=fx.import_torch_ckpt(checkpoint, RULES))


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), 0.01, 0.9)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.scale(-0.01), optax.trace(0.9)),
        optax.chain(optax.sgd(0.01, 0.9), optax.trace(0.5)),
        optax.lars(optax.linear_schedule(0, 0.01, 10)),
        optax.rmsprop(0.01, momentum=0.9),
    ],
)
def test_momentum_is_not_put_into_a_trace_that_sums_steps(tx):
    with pytest.raises(fx.RuleError, match="would step along it"):
        assert_continues(*trained(with_momentum), tx, step=3)


def test_a_trace_that_sums_gradients_is_filled_wherever_the_rate_is():
    checkpoint, model = trained(with_momentum)
    assert_continues(checkpoint, model, optax.chain(optax.clip_by_global_norm(1e9), optax.sgd(0.01, 0.9)))
    params = fx.import_torch_ckpt(checkpoint, RULES)
    state = fx.import_optimizer_state(checkpoint, RULES, optimizer=optax.trace(0.9), params=params)
    expected = checkpoint["optimizer"]["state"][1]["momentum_buffer"]
    np.testing.assert_array_equal(state.trace["params"]["a"]["bias"], expected)


def test_a_maximizing_run_is_not_continued_with_a_negative_rate():
    run = trained(lambda model: torch.optim.Adam(model.parameters(), 0.01, maximize=True))
    with pytest.warns(UserWarning, match="maximize"), pytest.raises(fx.RuleError, match="would step along it"):
        assert_continues(*run, optax.adam(-0.01))


def test_an_nnx_optimizer():
    def build():
        return nnx.Dict({name: nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for name in "ab"})

    checkpoint, reference = trained()
    model = fx.import_torch_ckpt(checkpoint, like=build)
    optimizer = nnx.Optimizer(model, optax.adam(late_rate), wrt=nnx.Param)
    assert fx.import_optimizer_state(checkpoint, optimizer=optimizer, params=model) is optimizer
    assert optimizer.step[...] == 3
    for step in range(3, 6):
        gradient = nnx.grad(lambda m, x: jnp.square(m.b(jnp.tanh(m.a(x)))).mean())(model, normal(8, 4, seed=step))
        optimizer.update(model, gradient)
    assert distance(nnx.state(model), nnx.state(fx.import_torch_ckpt(reference.state_dict(), like=build))) < 1e-6


def swapped(parameters):
    return lambda m: torch.optim.Adam([{"params": parameters(m.b, "b")}, {"params": parameters(m.a, "a")}], 0.01)


def test_two_readings_are_refused_until_something_names_the_parameters():
    checkpoint, model = trained(swapped(lambda layer, _: layer.parameters()))
    with pytest.raises(fx.RuleError, match=r"could be a\.weight or b\.weight\. Pass names="):
        assert_continues(checkpoint, model, optax.adam(0.01))
    with pytest.raises(fx.RuleError, match="names do not fit"):
        assert_continues(checkpoint, model, optax.adam(0.01), names=["b.bias", "b.weight", "a.weight", "a.bias"])
    names = ["b.weight", "b.bias", "a.weight", "a.bias"]
    assert_continues(checkpoint, model, optax.adam(0.01), names=names)
    assert_continues(checkpoint["optimizer"], model, optax.adam(0.01), checkpoint, names=names)
    assert_continues(*trained(swapped(lambda layer, name: layer.named_parameters(f"module.{name}"))), optax.adam(0.01))


def test_groups_sorted_by_name_are_not_taken_for_the_models_order():
    def by_name(model):
        groups = [[model[layer].get_parameter(kind) for layer in "ab"] for kind in ("weight", "bias")]
        return torch.optim.Adam([{"params": group} for group in groups], 0.01)

    def backwards():
        return randomized(nn.ModuleDict([("b", nn.Linear(4, 4)), ("a", nn.Linear(4, 4))]))

    assert_continues(*trained(by_name), optax.adam(0.01))
    with pytest.raises(fx.RuleError, match=r"could be b\.weight or, if its groups are sorted by name, a\.weight"):
        assert_continues(*trained(by_name, backwards()), optax.adam(0.01))
    names = ["a.weight", "b.weight", "a.bias", "b.bias"]
    assert_continues(*trained(by_name, backwards()), optax.adam(0.01), names=names)
    assert_continues(*trained(model=backwards()), optax.adam(0.01))


def test_a_maximizing_run_continues_on_the_negated_objective():
    run = trained(
        lambda model: torch.optim.Adam(model.parameters(), 0.01, maximize=True),
        loss=lambda model, step: -mlp_torch_loss(model, step),
    )
    with pytest.warns(UserWarning, match="maximize=True.*minimise the negated objective"):
        assert_continues(*run, optax.adam(0.01))


def test_a_frozen_layer_is_settled_only_by_its_empty_positions():
    tx = optax.partition({True: optax.adam(0.01), False: optax.set_to_zero()}, only("b"))
    (model := mlp()).a.requires_grad_(False)
    assert_continues(*trained(model=model), tx)
    with pytest.raises(fx.RuleError, match="could be"):
        assert_continues(*trained(lambda m: torch.optim.Adam(m.b.parameters(), 0.01)), tx)


def test_a_layer_that_starts_training_late_needs_a_count_of_its_own():
    def loss(model, step):
        model.a.requires_grad_(step >= 3)
        return mlp_torch_loss(model, step)

    run = trained(loss=loss)
    separate = optax.partition({True: optax.adam(0.01), False: optax.adam(0.01)}, only("b"))
    with pytest.warns(UserWarning, match="no optimizer state"):
        assert_continues(*run, separate)
    with pytest.raises(fx.RuleError, match="between 0 and 3 steps"), pytest.warns(match="no optimizer state"):
        assert_continues(*run, optax.adam(0.01))


def test_a_frozen_block_in_a_stack_needs_step():
    model = randomized(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)))
    checkpoint, _ = trained(model=model, loss=lambda m, _: m(torch.ones(4)).square().mean())
    rules = [*RULES, fx.stack("{i}", "blocks")]
    params = fx.import_torch_ckpt(checkpoint, rules)
    with pytest.raises(fx.RuleError, match="pass step=3"), pytest.warns(match="no optimizer state"):
        fx.import_optimizer_state(checkpoint, rules, optimizer=optax.adam(0.01), params=params)
    with pytest.warns(UserWarning, match=r"no optimizer state for 0\.weight, 0\.bias"):
        state = fx.import_optimizer_state(checkpoint, rules, optimizer=optax.adam(0.01), params=params, step=3)
    assert [bool(block.any()) for block in state[0].mu["params"]["blocks"]["kernel"]] == [False, True]


def test_buffers_and_ties_do_not_shift_the_order():
    model = nn.ModuleDict(
        {"wte": nn.Embedding(4, 4), "bn": nn.BatchNorm1d(4), "ln": nn.LayerNorm(4), "head": nn.Linear(4, 4, bias=False)}
    )
    model.head.weight = randomized(model).train().wte.weight
    checkpoint, _ = trained(model=model, loss=lambda m, _: nn.Sequential(*m.values())(torch.arange(4)).square().mean())
    rules = [fx.skip("wte"), fx.linear("head"), fx.batch_norm("bn"), fx.norm("ln")]
    params = fx.import_torch_ckpt(checkpoint, rules)["params"]
    mu = fx.import_optimizer_state(checkpoint, rules, optimizer=optax.adam(0.01), params=params)[0].mu
    stored = [state["exp_avg"].numpy() for state in checkpoint["optimizer"]["state"].values()]
    assert_same_trees(
        [mu["head"]["kernel"].T, mu["bn"]["scale"], mu["bn"]["bias"], mu["ln"]["scale"], mu["ln"]["bias"]], stored
    )


def test_lightning_files_and_old_files_keyed_by_object_ids(tmp_path):
    checkpoint, model = trained()
    state, (group,) = checkpoint["optimizer"].values()
    ids = [140_000_900, 140_000_100, 140_000_700, 140_000_300]
    old = {
        "state": {ids[at]: state[at] | {"step": 3} for at in (2, 0, 3, 1)},
        "param_groups": [{"params": ids, "lr": 0.01, "betas": group["betas"], "eps": 1e-8, "weight_decay": 0}],
    }
    other = trained(lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9))[0]["optimizer"]
    path = tmp_path / "run.ckpt"
    torch.save(
        {"state_dict": checkpoint["model"], "optimizer_states": [other, old]},
        path,
        _use_new_zipfile_serialization=False,
    )
    with pytest.raises(fx.CheckpointError, match="optimizer_key="):
        assert_continues(path, model, optax.adam(0.01))
    assert_continues(path, model, optax.adam(0.01), optimizer_key="optimizer_states.1")


def test_moments_take_their_parameters_shardings():
    checkpoint, _ = trained()
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("x",)), P("x"))
    params = fx.import_torch_ckpt(checkpoint, RULES, sharding=sharding)
    state = fx.import_optimizer_state(checkpoint, RULES, optimizer=optax.adam(0.01), params=params)[0]
    assert {leaf.sharding for leaf in jax.tree.leaves((state.mu, state.nu))} == {sharding}
    np.testing.assert_array_equal(
        state.nu["params"]["a"]["kernel"], checkpoint["optimizer"]["state"][0]["exp_avg_sq"].T
    )


def test_a_summed_bias_takes_one_moment_and_warns():
    checkpoint, _ = trained(model=nn.LSTMCell(4, 4), loss=lambda m, _: m(torch.ones(1, 4))[0].sum())
    params = fx.import_torch_ckpt(checkpoint, [fx.lstm("")])
    with pytest.warns(UserWarning, match="half as fast"):
        state = fx.import_optimizer_state(checkpoint, [fx.lstm("")], optimizer=optax.adam(0.01), params=params)
    np.testing.assert_array_equal(
        state[0].mu["params"]["hg"]["bias"], checkpoint["optimizer"]["state"][2]["exp_avg"][8:12]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {})
            for name in ["RAdam", "NAdam", "Adamax", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD", "Adafactor"]
        ),
        ("Adam", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ],
)
def test_an_optimizer_with_no_equivalent_is_named(name, options):
    checkpoint, model = trained(lambda m: getattr(torch.optim, name)(m.parameters(), **options))
    with pytest.raises(fx.RuleError, match=f"its optimizer is {name}"):
        assert_continues(checkpoint, model, optax.adam(0.01))


def test_the_wrong_optax_optimizer_or_a_scaling_step_is_refused():
    checkpoint, model = trained()
    with pytest.raises(fx.RuleError, match=r"Use optax\.adam"):
        assert_continues(checkpoint, model, optax.sgd(0.01, 0.9))
    rules = [fx.param("a.bias", [fx.apply(lambda x: 2 * x)]), *RULES]
    with pytest.raises(fx.RuleError, match="cannot follow apply"):
        fx.import_optimizer_state(
            checkpoint, rules, optimizer=optax.adam(0.01), params=fx.import_torch_ckpt(checkpoint, rules)
        )


@pytest.mark.parametrize("layout", ["by position", "by name", "flattened"])
def test_a_distributed_checkpoint(tmp_path, layout):
    def make(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        def save(*_):
            if optimizer.state[model.a.bias]["step"] == 3:
                options = StateDictOptions(flatten_optimizer_state_dict=layout == "flattened")
                named = layout != "by position"
                state = get_optimizer_state_dict(model, optimizer, options=options) if named else optimizer.state_dict()
                with quietly():
                    dcp.save({"model": model.state_dict(), "optim": state}, checkpoint_id=tmp_path, no_dist=True)

        optimizer.register_step_post_hook(save)
        return optimizer

    assert_continues(tmp_path, trained(make)[1], optax.adam(late_rate))


def test_state_that_reaches_no_parameter_is_an_error():
    checkpoint, model = trained()
    with pytest.raises(fx.RuleError, match="none of its optimizer's state reaches params"):
        assert_continues(checkpoint, model, optax.adam(0.01), names=[None] * 4)
    state = checkpoint["optimizer"]["state"]
    state[7] = state.pop(1)
    with pytest.raises(fx.CheckpointError, match="state for 7, which no entry of param_groups lists"):
        assert_continues(checkpoint, model, optax.adam(0.01))


def test_a_count_that_is_not_the_step_starts_afresh():
    checkpoint, _ = trained()
    params = fx.import_torch_ckpt(checkpoint, RULES)
    tx = optax.chain(optax.adam(0.01), optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    with pytest.warns(UserWarning, match="ReduceLROnPlateauState, which starts afresh"):
        state = fx.import_optimizer_state(checkpoint, RULES, optimizer=tx, params=params)
    assert state[0][0].count == 3
    for _ in range(2):
        _, state = tx.update(params, state, params, value=1.0)
    assert state[1].scale == 0.5


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamax(0.01),
        optax.inject_hyperparams(lambda rate: optax.adamaxw(rate))(late_rate),
        optax.apply_if_finite(optax.adamax(0.01), 3),
        optax.MultiSteps(optax.adamax(0.01), 4),
        optax.chain(optax.adamax(0.01), optax.contrib.reduce_on_plateau()),
        optax.partition({True: optax.adamax(0.01), False: optax.adam(0.01)}, only("b")),
    ],
)
def test_adamax_does_not_take_adams_moments(tx):
    with pytest.raises(fx.RuleError, match="is Adamax for"):
        assert_continues(*trained(), tx)


def test_adamax_in_an_nnx_optimizer():
    checkpoint, _ = trained()
    model = nnx.Dict({name: nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for name in "ab"})
    optimizer = nnx.Optimizer(model, optax.adamax(0.01), wrt=nnx.Param)
    with pytest.raises(fx.RuleError, match="is Adamax for"):
        fx.import_optimizer_state(checkpoint, optimizer=optimizer, params=model)


def assert_moments(state, expected):
    """`expected` has the first moment of each linear layer's parameter, by its name in PyTorch."""
    assert_same_trees(state[0].mu, fx.import_torch_ckpt(expected, [fx.linear("**")]))


def test_a_folder_that_a_trainer_wrote(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(3, 4, bias=False)
            self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

        def forward(self, x):
            return {"loss": self.blocks(self.stem(x)).square().mean()}

    arguments = TrainingArguments(tmp_path, max_steps=3, save_steps=3, use_cpu=True, report_to=[], disable_tqdm=True)
    with quietly():
        trainer = Trainer(model := randomized(Model()), arguments, train_dataset=[{"x": x} for x in torch.randn(8, 3)])
        trainer.train()
    folder, rules = tmp_path / "checkpoint-3", [fx.linear("**")]
    params = fx.import_torch_ckpt(folder, rules)
    state = fx.import_optimizer_state(folder, rules, optimizer=optax.adamw(0.01), params=params)
    assert state[0].count == 3
    assert_moments(state, {name: trainer.optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()})


def test_the_sorted_names_of_safetensors_are_not_taken_for_the_models_order(tmp_path):
    checkpoint, model = trained(model=randomized(nn.ModuleDict([("b", nn.Linear(4, 4)), ("a", nn.Linear(4, 4))])))
    torch.save(checkpoint["optimizer"], tmp_path / "optimizer.pt")
    torch.save(checkpoint["model"], tmp_path / "pytorch_model.bin")
    assert_continues(tmp_path, model, optax.adam(0.01))
    safetensors.torch.save_file(checkpoint["model"], tmp_path / "model.safetensors")
    with pytest.raises(fx.RuleError, match=r"not in the model's order.*Pass names="):
        assert_continues(tmp_path, model, optax.adam(0.01))
    assert_continues(tmp_path, model, optax.adam(0.01), names=list(checkpoint["model"]))


def test_the_optimizer_in_a_stable_baselines_zip():
    policy, optimizer = (torch.load(io.BytesIO(ppo_members()[f"policy{name}.pth"])) for name in ("", ".optimizer"))
    rules = [fx.linear("**")]
    state = fx.import_optimizer_state(PPO, rules, optimizer=optax.adam(0.01), params=fx.import_torch_ckpt(PPO, rules))
    assert_moments(state, {name: optimizer["state"][at]["exp_avg"] for at, name in enumerate(policy)})


def test_parameters_that_took_different_numbers_of_steps_need_step():
    checkpoint, _ = trained()
    checkpoint["optimizer"]["state"][0]["step"] -= 1
    options = {"optimizer": optax.adam(0.01), "params": fx.import_torch_ckpt(checkpoint, RULES)}
    with pytest.raises(fx.RuleError, match="step="):
        fx.import_optimizer_state(checkpoint, RULES, **options)
    assert fx.import_optimizer_state(checkpoint, RULES, step=3, **options)[0].count == 3


def test_moments_cannot_follow_a_weight_norm():
    nn.utils.parametrizations.weight_norm((model := mlp()).a)
    with pytest.raises(fx.RuleError, match="say nothing about the merged weight"):
        assert_continues(*trained(model=model), optax.adam(0.01))


def test_an_average_of_the_updates_starts_afresh():
    checkpoint, _ = trained()
    params, tx = fx.import_torch_ckpt(checkpoint, RULES), optax.chain(optax.adam(0.01), optax.ema(0.9))
    with pytest.warns(UserWarning, match="EmaState"):
        state = fx.import_optimizer_state(checkpoint, RULES, optimizer=tx, params=params)
    assert (state[0][0].count, state[1].count) == (3, 0)


def test_a_file_of_the_optimizer_alone_needs_names():
    checkpoint, model = trained()
    with pytest.raises(fx.RuleError, match="names="):
        assert_continues(checkpoint["optimizer"], model, optax.adam(0.01), checkpoint)
    checkpoint, model = trained(lambda m: torch.optim.Adam(m.named_parameters(), 0.01))
    assert_continues(checkpoint["optimizer"], model, optax.adam(0.01), checkpoint)


@pytest.mark.parametrize("blocks", [10, 11])
def test_in_a_folder_of_accelerate_shapes_settle_at_most_ten_blocks(tmp_path, blocks):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(blocks)))
    checkpoint, _ = trained(model=model, loss=lambda m, _: m(torch.ones(4)).square().mean())
    safetensors.torch.save_file(checkpoint["model"], tmp_path / "model.safetensors")
    torch.save(checkpoint["optimizer"], tmp_path / "optimizer.bin")
    options = {"optimizer": optax.adam(0.01), "params": fx.import_torch_ckpt(tmp_path, RULES)}
    if blocks > 10:
        with pytest.raises(fx.RuleError, match="Pass names="):
            fx.import_optimizer_state(tmp_path, RULES, **options)
    else:
        stored = {name: checkpoint["optimizer"]["state"][at]["exp_avg"] for at, name in enumerate(checkpoint["model"])}
        assert_moments(fx.import_optimizer_state(tmp_path, RULES, **options), stored)


def test_a_slice_of_a_zero_optimizer_is_refused():
    flat = {"step": 1, "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
    inner = {"state": {0: flat}, "param_groups": [{"params": [0], "betas": (0.9, 0.99)}]}
    file = {"optimizer_state_dict": {"zero_stage": 2, "base_optimizer_state": inner}}
    with pytest.raises(fx.CheckpointError, match="ZeRO"):
        fx.import_optimizer_state(
            file, [fx.param("w")], optimizer=optax.adam(1), params={"w": jnp.ones(4)}, names=["w"]
        )


def test_an_update_that_cannot_be_traced_is_refused_until_its_arguments_are_bound(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path := tmp_path / "run.pt")
    rules, adam = [fx.linear("0")], optax.adam(0.1)
    params = fx.import_torch_ckpt(path, rules)

    def update(updates, state, params=None, *, loss, **extras):
        return adam.update(updates, state, params)

    tx = optax.GradientTransformationExtraArgs(adam.init, update)
    with pytest.raises(fx.RuleError, match="could not be traced"):
        fx.import_optimizer_state(path, rules, optimizer=tx, params=params)
    bound = optax.GradientTransformation(tx.init, functools.partial(tx.update, loss=0.0))
    assert fx.import_optimizer_state(path, rules, optimizer=bound, params=params)[0].count == 1
