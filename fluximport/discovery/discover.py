"""`discover_rules`: search for the weights, write the rules, and have the checker judge them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fluximport.checkpoint import open_checkpoint
from fluximport.discovery.activations import RecordedActivations
from fluximport.discovery.conclusion import Conclusion
from fluximport.discovery.given import apply_given_rules
from fluximport.discovery.inventory import Inventory
from fluximport.discovery.problem import build_problem
from fluximport.discovery.result import Discovery
from fluximport.discovery.search import SearchResult, search
from fluximport.loading.arguments import checked_reading_options, require_weights
from fluximport.parity.trace import recording_of
from fluximport.progress import count_progress
from fluximport.rules.rule import Rule, checked_rules
from fluximport.targets import Blueprint, Target, target_of
from fluximport.verification.checker import check_arguments, require_verifiable
from fluximport.verification.inputs import examples_to_try
from fluximport.verification.picked import Picker


def discover_rules(
    source: Any,
    trace: Mapping[str, Any],
    *,
    like: Any,
    rules: Iterable[Rule] = (),
    outputs: Picker | None = None,
    progress: bool | None = None,
    **reading_options: Any,
) -> Discovery:
    """Find the rules that import a checkpoint into a JAX model, from the values that flow through both models.

    Discovery runs the JAX model a layer at a time, and tries tensors and layouts until each layer's result equals a
    value in the trace. It writes what it found as rules, and `verify_rules` then decides whether they are right. No
    name has to agree between the two models, and PyTorch need not be installed.

    The rules are written with patterns such as `{i}`, so those found on a toy also import a deeper and wider model of
    the same architecture. A rule that holds one of the toy's sizes says so in a comment.

    Values can only place a tensor that differs from the others and has an effect on the output. So use trained
    weights, or give every parameter random values, norms and biases too. Record an input of several different tokens,
    and enough of them that every expert gets some.

    Args:
        source: The checkpoint, as anything that `open_checkpoint` takes.
        trace: What `record_torch` gave for the PyTorch model with these weights, in eval mode.
        like: A `blueprint` of the JAX model, with the input that PyTorch was given, or with its shapes. The model
            must run under `jax.jit`.
        rules: Rules of your own, for layers whose layout discovery does not find. They are kept as they are, and the
            rest are found.
        outputs: A function that picks what to compare where the two models' outputs do not pair by key or position,
            as for `verify_rules`.
        progress: Whether to show a progress bar. By default there is one on a terminal.
        **reading_options: How to read the checkpoint, as for `open_checkpoint`.

    Returns:
        A `Discovery`. A model that cannot be matched raises no error: `ok` is then false, and printing the result
            says why.

    Raises:
        RuleError: If one of `rules` does not fit the checkpoint or the model.
        FluxImportError: If `trace` is not from `record_torch`, if `like` is no blueprint, or if the model cannot run.

    Examples:
        The two matrices have one shape and the leaves have other names, so only values can tell which goes where.

        >>> import jax.numpy as jnp
        >>> import torch
        >>> model = torch.nn.Sequential(
        ...     torch.nn.Linear(4, 4, bias=False), torch.nn.Tanh(), torch.nn.Linear(4, 4, bias=False)
        ... ).eval()
        >>> x = torch.randn(3, 4)
        >>> def forward(params, x):
        ...     return jnp.tanh(x @ params["up"]) @ params["down"]
        >>> like = fx.blueprint({"up": np.zeros((4, 4)), "down": np.zeros((4, 4))}, x.numpy(), call=forward)
        >>> found = fx.discover_rules(model.state_dict(), fx.record_torch(model, x), like=like)
        >>> found.ok
        True
        >>> params = fx.import_torch_ckpt(model.state_dict(), found.rules, like=like)
        >>> np.array_equal(params["up"], model[0].weight.detach().T)
        True
    """
    recording = recording_of(trace)
    run = require_verifiable(recording)
    check_arguments(like, outputs)
    # A wrong candidate may overflow or take the root of a negative number. It then fails to match, as it should.
    with open_checkpoint(source, **checked_reading_options(reading_options)) as checkpoint, np.errstate(all="ignore"):
        require_weights(checkpoint)
        target = target_of(like, only_to_run=True)
        given = apply_given_rules(checkpoint, checked_rules(rules), target)
        inventory = Inventory(checkpoint, recording, given)
        activations = RecordedActivations(recording)
        candidates = [_with_example(target, example) for example in examples_to_try(like, run)]
        result, running = _search_each(candidates, inventory, activations, outputs, progress)
        return Conclusion(result, checkpoint, running, outputs).discovery()


def _with_example(target: Target, example: Blueprint) -> Target:
    running = copy.copy(target)
    running.example = example
    return running


def _search_each(
    targets: Sequence[Target],
    inventory: Inventory,
    activations: RecordedActivations,
    picker: Picker | None,
    show_progress: bool | None,
) -> tuple[SearchResult, Target]:
    """The first search that confirms a weight, with its target. If none does, it is the one on the user's own input.

    There are several targets if a blueprint may take PyTorch's input in several ways, such as with channels last.
    """
    fruitless = []
    for target in targets:
        problem = build_problem(target, inventory, activations, picker)
        with count_progress("Matching weights", len(problem.weights.all), show_progress) as report:
            result = search(problem, report)
        if result.recipes:
            return result, target
        fruitless.append((result, target))
    return fruitless[0]
