"""From a checkpoint, rules and a model to a plan, with every problem reported before any data is read."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from fluximport.checkpoint import (
    Checkpoint,
    kept_weights_of,
    lora_factors_of,
    open_checkpoint,
    packed_weights_of,
    require_whole_model,
    tensors_of,
)
from fluximport.collector import collector_paused
from fluximport.diagnostics.messages import FOR_UNUSED, check, report_warnings
from fluximport.errors import Problem, warn
from fluximport.formats.safetensors import PARAMS_FORMAT
from fluximport.loading.arguments import (
    Missing,
    Unused,
    check_byte_count,
    check_choices,
    checked_reading_options,
    require_weights,
)
from fluximport.loading.array_specs import ArraySpec, DTypeChoice, SpecChooser, abstract_leaf_problems
from fluximport.loading.placement import DEFAULT_HOST_BYTES
from fluximport.loading.plan import Plan
from fluximport.meshes import mesh_of
from fluximport.rules import Rule
from fluximport.rules.auxiliary.rules import QuantizedRule
from fluximport.rules.engine import pipeline
from fluximport.rules.engine.matching import Matching, Request
from fluximport.rules.model import Slot
from fluximport.rules.rule import checked_rules
from fluximport.text import printable

if TYPE_CHECKING:
    from fluximport.targets import Target

_NEEDS_RULES = "Pass the model as like=, or claim them with rules: fx.param('**') takes every tensor as it is stored"
_NOT_EXCUSED = (
    "Without them most of the model would keep its initial values, so claim them with a rule, or fx.skip them"
)


def match(
    checkpoint: Checkpoint, rules: Iterable[Rule], target: "Target | None", *, keep_factors: bool = True
) -> Matching:
    """Run the rules over the checkpoint's names and shapes. `keep_factors` lets an adapter's factors be leaves."""
    listed = checked_rules(rules)
    keeps_codes = any(isinstance(rule, QuantizedRule) for rule in listed)
    request = Request(
        tensors_of(checkpoint),
        listed,
        model=target.model if target else None,
        infer=target.infers if target else False,
        ties=checkpoint.ties,
        packed=lambda: packed_weights_of(checkpoint),
        quantized=kept_weights_of(checkpoint) if keeps_codes else {},
        factors=lora_factors_of(checkpoint) if keep_factors else {},
        # MLX stores its convolutions' kernels with their channels last.
        is_channels_last=checkpoint.metadata.get("format") == "mlx",
    )
    return pipeline.match(request)


@collector_paused()
def plan_import(
    source: Any,
    rules: Iterable[Rule] = (),
    *,
    like: Any = None,
    dtype: DTypeChoice = None,
    sharding: Any = None,
    unused: Unused = "error",
    missing: Missing = "error",
    progress: bool | None = None,
    max_host_bytes: int = DEFAULT_HOST_BYTES,
    **reading_options: Any,
) -> Plan:
    """Settle every name, shape, dtype and sharding of an import, from the checkpoint's headers alone.

    Use it to look at an import before any weight is read. It raises the same `RuleError` as `import_torch_ckpt`,
    except for the two problems that only values show: a cast that overflows, and tied tensors that differ.

    Args:
        source: A path, a URL, an open checkpoint or a mapping of arrays.
        rules: A list of rules, such as `linear` and `rename`.
        like: The model to fill, as for `import_torch_ckpt`.
        dtype: The dtype of the floating leaves, or a function from a leaf's path to that.
        sharding: Where the leaves go, as for `import_torch_ckpt`.
        unused: What to do about tensors that reach no leaf: `"error"`, `"warn"` or `"ignore"`.
        missing: What to do about leaves of `like` that no tensor reaches: `"error"` or `"keep"`.
        progress: Whether loading the plan shows a progress bar.
        max_host_bytes: A bound on the host memory that is on its way to the devices while the plan loads.
        **reading_options: Those of `open_checkpoint`.

    Returns:
        The plan. Print it to see a table, and call its `load` to get the parameters.

    Examples:
        >>> plan = fx.plan_import({"fc.weight": np.ones((2, 3), np.float32)}, [fx.linear("fc")])
        >>> plan.rows[0].target, plan.rows[0].shape
        ('params/fc/kernel', (3, 2))
        >>> params = plan.load()
    """
    check_choices(unused, missing)
    check_byte_count("max_host_bytes", max_host_bytes)
    with ExitStack() as on_failure:
        checkpoint = on_failure.enter_context(open_checkpoint(source, **checked_reading_options(reading_options)))
        require_weights(checkpoint)
        # A model's shapes would show a slice for what it is.
        if like is None and not isinstance(source, Checkpoint):
            require_whole_model(checkpoint)

        target = _target(like, sharding)
        matching = match(checkpoint, rules, target)
        chooser = SpecChooser(target, dtype, sharding)
        imported = chooser.for_imported(matching.leaves)
        kept = chooser.for_kept({leaf.slot for leaf in matching.leaves})
        _report_problems(checkpoint, matching, chooser.problems, kept, unused, missing)
        on_failure.pop_all()
    # Verification and discovery pass a `Target` of their own as `like`, and must leave the user's model as it is.
    fill = target.fill if target is not None and target is not like else None
    return Plan(checkpoint, matching, target, imported, kept, progress, max_host_bytes, fill)


def _report_problems(
    checkpoint: Checkpoint,
    matching: Matching,
    spec_problems: list[Problem],
    kept: Mapping[Slot, ArraySpec],
    unused: Unused,
    missing: Missing,
) -> None:
    """Raise the problems that `unused` and `missing` do not excuse, and warn of the unused tensors if asked to."""
    # Those options are for the odd name. If hardly any name fits, the result would be a model of initial values.
    reaches_no_leaf = bool(matching.unused) and not matching.leaves
    fits_nothing = reaches_no_leaf and bool(matching.missing)
    for_unused = FOR_UNUSED
    if unused != "error" and missing != "error" and (fits_nothing or _is_mostly_misnamed(matching)):
        unused, missing, for_unused = "error", "error", _NOT_EXCUSED
    elif fits_nothing:
        unused, missing = "error", "error"

    is_empty = reaches_no_leaf and matching.request.model is None
    absent = matching.missing if missing == "error" else []
    others = spec_problems
    if not absent and not matching.errors:
        others = spec_problems + _kept_problems(matching, kept)
    check(
        matching,
        _heading(checkpoint, fits_nothing),
        unused=matching.unused if unused == "error" else [],
        missing=absent,
        others=others,
        for_unused=_NEEDS_RULES if is_empty else for_unused,
    )
    if is_empty:
        warn(printable(f"the result is empty, as all tensors of {checkpoint.source} are unused. {_NEEDS_RULES}."))
    report_warnings(matching, checkpoint.source, warn_of_unused=unused == "warn")


def _is_mostly_misnamed(matching: Matching) -> bool:
    """Whether most of the model would keep its initial values, though one more rule would fill it from the file."""
    if not matching.unused or len(matching.missing) <= len(matching.leaves):
        return False
    from fluximport.diagnostics.fixes import likely_fix  # Only an import with problems loads the advice.

    return likely_fix(matching) is not None


def _kept_problems(matching: Matching, kept: Mapping[Slot, ArraySpec]) -> list[Problem]:
    """Why some leaves cannot keep their initial values."""
    if not matching.missing:
        return abstract_leaf_problems(kept)
    from fluximport.diagnostics.advice import Advice

    return abstract_leaf_problems(kept) + Advice(matching, is_export=False).kept_heads()


def _target(like: Any, sharding: Any) -> "Target | None":
    if like is None:
        return None
    # An import by rules alone does not pay for loading this package.
    from fluximport.targets import target_of

    return target_of(like, mesh_of(sharding))


def _heading(checkpoint: Checkpoint, fits_nothing: bool) -> str:
    if checkpoint.metadata.get("format") == PARAMS_FORMAT:
        return f"Cannot import {checkpoint.source}. It holds Flax parameters already: read it with fx.load_params."
    if fits_nothing and all("lora" in name.lower() for name in checkpoint):
        return f"Cannot import {checkpoint.source}. It is only an adapter: import its base, and pass it as adapter=."
    return f"Cannot import {checkpoint.source}{': none of its tensors reaches the model' if fits_nothing else ''}."


def import_torch_ckpt(
    source: Any,
    rules: Iterable[Rule] = (),
    *,
    like: Any = None,
    dtype: DTypeChoice = None,
    sharding: Any = None,
    unused: Unused = "error",
    missing: Missing = "error",
    progress: bool | None = None,
    max_host_bytes: int = DEFAULT_HOST_BYTES,
    **reading_options: Any,
) -> Any:
    """Read a PyTorch or safetensors checkpoint into JAX parameters.

    Args:
        source: Anything that `open_checkpoint` takes: a path, a URL, an open checkpoint or a mapping of arrays.
            With a mapping of JAX arrays, the call can be traced by `jax.jit` or `jax.grad`.
        rules: A list of rules, such as `linear` and `rename`.
        like: The model to fill: a pytree of arrays or shapes, a `blueprint`, an NNX, Equinox or Keras model, or a
            function that builds one. Except for a plain pytree, rules are inferred for what no rule claims. A Keras
            model is filled in place, and returned.
        dtype: The dtype of the floating leaves, or a function from a leaf's path, such as `params/head/kernel`, to
            a dtype or None. By default `like` decides, or else the file. A cast that overflows is an error.
        sharding: A `Sharding`, a matching pytree of them, a function `(path, ShapeDtypeStruct) -> Sharding`, or a
            `Mesh` on which to resolve the annotations of `like`. By default, the current mesh if there is one.
        unused: What to do about tensors that reach no leaf: `"error"`, `"warn"` or `"ignore"`.
        missing: What to do about leaves of `like` that no tensor reaches: `"error"`, or `"keep"` to keep their
            initial values.
        progress: Whether to show a progress bar. By default, imports of 256 MiB or more show one on a terminal.
        max_host_bytes: A bound on the host memory that is on its way to the devices. One shard may exceed it.
        **reading_options: Those of `open_checkpoint`, such as `select`, `dequantize` and `adapter`.

    Returns:
        Linen variables, or whatever `like` describes. Nothing in it aliases the source.

    Raises:
        RuleError: The checkpoint does not map onto the model. Its `problems` has every problem.
        CheckpointError: The file cannot be read.

    Examples:
        >>> state_dict = {"blocks.0.fc.weight": np.ones((2, 3), np.float32)}
        >>> params = fx.import_torch_ckpt(state_dict, [fx.linear("blocks.{i}.fc")])
        >>> params["params"]["blocks_0"]["fc"]["kernel"].shape
        (3, 2)
    """
    make_plan: Callable[[Any], Plan] = partial(
        plan_import,
        rules=rules,
        like=like,
        dtype=dtype,
        sharding=sharding,
        unused=unused,
        missing=missing,
        progress=progress,
        max_host_bytes=max_host_bytes,
        **reading_options,
    )
    if _holds_tracers(source):
        from fluximport.loading.on_device import errors_naming, planning, with_device_tensors

        with planning(), errors_naming("The import"):
            plan = make_plan(with_device_tensors(source))
        with plan:
            return plan._trace(is_sharding_given=sharding is not None)
    with ExitStack() as paused:
        # One pause spans both halves, or the collector would scan the whole plan between them.
        paused.enter_context(collector_paused())
        with make_plan(source) as plan:
            if not plan._is_small:
                paused.close()
            result = plan.load()
        del plan
    return result


def _holds_tracers(source: Any) -> bool:
    """Whether this is a mapping of arrays that only stand for values, as under `jax.jit` or `jax.grad`."""
    if not isinstance(source, Mapping) or isinstance(source, Checkpoint):
        return False
    # Asking by type is quick for a mapping of many thousands of tensors.
    kinds = set(map(type, source.values()))
    if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
        return True
    return any(issubclass(kind, Mapping) for kind in kinds) and any(map(_holds_tracers, source.values()))
