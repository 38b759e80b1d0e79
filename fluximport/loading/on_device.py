"""Running rules on JAX arrays where they lie, so that an import or an export can be traced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fluximport.errors import RuleError
from fluximport.loading.array_specs import ArraySpec
from fluximport.rules.engine.matching import Matching
from fluximport.rules.values import Value
from fluximport.tensors import LazyTensor, is_floating
from fluximport.tensors.array_reader import ArrayReader, NotTraceable, from_foreign_array
from fluximport.text import listing, printable


class DeviceReader(ArrayReader):
    """Gives lazy tensors as JAX arrays, by `jax.numpy`."""

    def __init__(self) -> None:
        super().__init__(jnp)

    def cast(self, array: jax.Array, dtype: Any) -> jax.Array:
        # Steps ask for float64 to round only once. JAX has it only if x64 is on.
        result = array.astype(jax.dtypes.canonicalize_dtype(dtype))
        if not _has_smaller_range(result.dtype, array.dtype):
            return result
        fits = jnp.all(jnp.isfinite(result) == jnp.isfinite(array))
        if isinstance(fits, jax.core.Tracer):
            return spoiled_unless(fits, result)
        if not fits:
            raise OverflowError(f"a cast from {array.dtype.name} to {result.dtype.name}")
        return result

    def call(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        # A merged adapter must not be multiplied in bfloat16, which is the default of some devices.
        with jax.default_matmul_precision("highest"):
            try:
                return function(*arrays)
            except Exception:
                # On a mesh with explicit axes, JAX refuses to cut or join a sharded axis. The error has no public name.
                if not any(map(_is_explicitly_sharded, arrays)):
                    raise
            return function(*map(_replicated, arrays))

    def are_equal(self, first: LazyTensor, second: LazyTensor) -> jax.Array:
        return self.call(lambda a, b: jnp.array_equal(a, b, equal_nan=True), self.read(first), self.read(second))


def _has_smaller_range(target: np.dtype[Any], source: np.dtype[Any]) -> bool:
    """True from float32 to float16. To bfloat16 it is false, since that has float32's exponent."""
    return is_floating(source) and is_floating(target) and jnp.finfo(target).maxexp < jnp.finfo(source).maxexp


def _is_explicitly_sharded(array: jax.Array) -> bool:
    return any(jax.typeof(array).sharding.spec)


def _replicated(array: jax.Array) -> jax.Array:
    if not _is_explicitly_sharded(array):
        return array
    sharding: Any = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
    replicated: jax.Array = jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
    return replicated


def spoiled_unless(condition: jax.Array, array: jax.Array) -> jax.Array:
    """The array, or NaN throughout. A compiled function cannot raise, and must not give a plausible wrong weight."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise NotTraceable("two tensors of integers must be compared, which needs their values")
    return jnp.where(condition, array, jnp.array(jnp.nan, array.dtype))


def traced_leaves(matching: Matching, specs: Sequence[ArraySpec], is_sharding_given: bool) -> list[jax.Array]:
    """The leaves of an import whose tensors are traced arrays."""
    reader = DeviceReader()
    # A file may hold a shared parameter under two names, and only a run can show that they agree.
    agreements: dict[str, jax.Array] = {}
    for first, second in matching.must_agree:
        if first.tensor.identity != second.tensor.identity:
            with errors_naming(listing(first.sources()), first):
                are_equal = reader.are_equal(first.tensor, second.tensor)
            for name in (*first.sources(), *second.sources()):
                agreements[name] = are_equal & agreements.get(name, True)

    arrays = []
    for leaf, spec in zip(matching.leaves, specs, strict=True):
        with errors_naming(leaf.path, leaf.value):
            array = reader.read(leaf.value.tensor.astype(spec.dtype))
            for name in filter(agreements.__contains__, leaf.value.sources()):
                array = spoiled_unless(agreements[name], array)
        # A leaf for which nobody chose a sharding is left to the compiler, which need not replicate it.
        if isinstance(spec.sharding, NamedSharding) and (is_sharding_given or any(spec.sharding.spec)):
            array = _constrained(array, spec.sharding)
        arrays.append(array)
    return arrays


def _constrained(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    constrain: Any = jax.sharding.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    constrained: jax.Array = constrain(array, sharding)
    return constrained


def on_device(array: jax.Array) -> LazyTensor:
    """A lazy tensor that a `DeviceReader` reads without leaving the devices."""
    return from_foreign_array(array, is_traced=isinstance(array, jax.core.Tracer))


def with_device_tensors(source: Mapping[Any, Any]) -> dict[Any, Any]:
    """The mapping with a lazy tensor for each JAX array. Names of one array get one tensor, and so stay tied."""
    tensors: dict[int, LazyTensor] = {}

    def convert(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: convert(value) for key, value in node.items()}
        return tensors.setdefault(id(node), on_device(node)) if isinstance(node, jax.Array) else node

    return {key: convert(value) for key, value in source.items()}


@contextmanager
def planning() -> Iterator[None]:
    """Planning tries steps on made-up values and builds models. None of that belongs in the traced program."""
    with jax.core.eval_context():
        yield


@contextmanager
def errors_naming(subject: str, value: Value | None = None) -> Iterator[None]:
    """Turn a failure to trace, or an overflow, into a `RuleError` that names the tensor and the steps that make it."""
    try:
        yield
    except OverflowError as error:
        raise RuleError(printable(f"{subject} overflows in {error}. Pass a wider dtype=, such as 'float32'.")) from None
    except NotTraceable as error:
        steps = f" Its steps are {', '.join(map(repr, value.operations()))}." if value else ""
        raise RuleError(
            printable(
                f"{subject} cannot be traced, since {error}.{steps} "
                "Write a function for fx.apply with jax.numpy. For any other step, make this call outside jax.jit."
            )
        ) from error
