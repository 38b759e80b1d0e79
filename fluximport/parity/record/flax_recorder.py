"""Recording a linen or NNX model."""

import functools
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, linen, nnx, traverse_util

from fluximport.dataflow.widening import is_narrow
from fluximport.errors import FluxImportError, warn
from fluximport.parity.record.callbacks import in_data_order, in_program_order
from fluximport.parity.record.flax_hooks import METHODS, FlaxWatcher, dotted_path
from fluximport.parity.trace import Trace, recording_of
from fluximport.text import listing

_TAG = "_fluximport_tag"
_PATCHING = threading.RLock()


def record_flax(model: Any, /, *args: Any, record_only: str | Sequence[str] | None = None, **kwargs: Any) -> Trace:
    """Call a Flax model, and record the output of each of its submodules, for `compare_traces`.

    Products run at the highest precision. A model whose layers give bfloat16 or float16 is called a second time, with
    float32 for every 16-bit value, so that its rounding hides no fault. That needs a model that `jax.jit` could trace.
    Its weights keep the digits that they have.

    Each turn of a scanned layer counts as one call. The model is left as it was, batch statistics included.
    A warning says if it is in training mode, or has layers that were never called.

    Args:
        model: An NNX module, or `linen_module.bind(variables)`.
        *args: The model's positional arguments.
        record_only: Patterns, as in rules, for the subtrees to keep. This bounds memory.
        **kwargs: The model's keyword arguments.

    Returns:
        A trace with each output under the name of its module.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Linear(3, 2, dtype="bfloat16", rngs=nnx.Rngs(0)), nnx.relu)
        >>> trace = fx.record_flax(model, np.ones((1, 3)))
        >>> list(trace), trace["layers.0"].dtype
        (['layers.0', '<model>'], dtype('float32'))
    """
    if isinstance(model, linen.Module) and model.scope is None:
        raise FluxImportError("a linen module has no weights of its own: pass module.bind(variables)")
    if not isinstance(model, linen.Module | nnx.Module) or not callable(model):
        raise FluxImportError(
            f"record_flax takes a callable NNX module or a bound linen module, not a {type(model).__name__}"
        )
    run = _run_linen if isinstance(model, linen.Module) else _run_nnx
    with jax.default_matmul_precision("highest"):
        watcher = run(model, args, kwargs, record_only, is_widened=False)
        if any(is_narrow(array.dtype) for array in watcher.recorder.arrays()):
            # A model that reads its values in Python stays in 16 bits, and `compare_traces` then gives no `ok` for it.
            with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
                watcher = run(model, args, kwargs, record_only, is_widened=True)
    trace = watcher.recorder.finish(
        watcher.layers(),
        "Call model.eval() in NNX, or pass deterministic=True and use_running_average=True to these layers.",
    )
    recording_of(trace).still_rounded = watcher.still_rounded
    if trace.unreached:
        warn(
            f"{listing(trace.unreached)} could not be recorded, as the model never went through their __call__. "
            "trace.unreached lists them."
        )
    return trace


def _run_linen(model: Any, args: Any, kwargs: Any, only: str | Sequence[str] | None, is_widened: bool) -> FlaxWatcher:
    module, variables = model.unbind()
    weights = [path[1:] for path in traverse_util.flatten_dict(variables) if path[0] in ("params", "batch_stats")]

    def run(mutable: Any) -> FlaxWatcher:
        watcher = FlaxWatcher(only, weights, in_data_order, is_widened)

        def intercept(function: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            module, method = context.module, context.method_name
            is_recorded = method == "__call__" or (method in METHODS and isinstance(module, linen.Embed))
            if not is_recorded or module.scope is None:
                return function(*args, **kwargs)
            return watcher.call(dotted_path(module.path), module, method, function, args, kwargs)

        def call(variables: Any) -> Any:
            return module.apply(variables, rngs=model.scope.rngs, mutable=mutable, method=lambda m: m(*args, **kwargs))

        # A cached `nn.jit` would not run its module again, and a new one would keep the callbacks.
        with linen.intercept_methods(intercept), jax.disable_jit():
            watcher.run(call, variables)
        return watcher

    try:
        return run(model.scope.mutable)
    except errors.ModifyScopeVariableError:
        # Batch norm in training mode. `apply` changes only its own copy of the statistics.
        return run(linen.DenyList("params"))


def _run_nnx(model: Any, args: Any, kwargs: Any, only: str | Sequence[str] | None, is_widened: bool) -> FlaxWatcher:
    weights = [path for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param | nnx.BatchStat)]
    try:
        return _watch_nnx(model, args, kwargs, FlaxWatcher(only, weights, in_program_order, is_widened))
    except ValueError as error:
        if "ordered effects" not in str(error):
            raise
    # A program on several devices cannot order its callbacks, so its loops must run in Python.
    # There, NNX takes a NumPy carry for an object that may not change.
    args = tuple(jnp.asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in args)
    with jax.disable_jit():
        return _watch_nnx(model, args, kwargs, FlaxWatcher(only, weights, in_program_order, is_widened))


def _watch_nnx(model: Any, args: Any, kwargs: Any, watcher: FlaxWatcher) -> FlaxWatcher:
    copy = nnx.clone(model)
    # Transforms rebuild a module, but keep its static attributes. A new value also gets past the caches of `jit`.
    paths: dict[str, str] = {}
    modules = [(path, module) for path, module in nnx.iter_modules(copy) if callable(module)]
    for path, module in modules:
        setattr(module, _TAG, tag := uuid.uuid4().hex)
        paths[tag] = dotted_path(path)

    def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (path := paths.get(getattr(self, _TAG, ""))) is None:
                return method(self, *args, **kwargs)
            return watcher.call(path, self, name, functools.partial(method, self), args, kwargs)

        return wrapper

    # NNX has no hooks, so the classes are patched for the length of the call. Other instances pass through.
    with _PATCHING, ExitStack() as stack:
        classes = {type(module) for _, module in modules}
        methods = [(cls, name, getattr(cls, name)) for cls in classes for name in METHODS if _has_method(cls, name)]
        for cls, name, method in methods:
            stack.callback(*((setattr, cls, name, vars(cls)[name]) if name in vars(cls) else (delattr, cls, name)))
            setattr(cls, name, watched(name, method))
        structure, state = nnx.split(copy)
        watcher.run(lambda state: nnx.merge(structure, state)(*args, **kwargs), state)
    return watcher


def _has_method(cls: type, name: str) -> bool:
    return name == "__call__" or issubclass(cls, nnx.Embed)
