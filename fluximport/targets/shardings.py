"""Working out each leaf's sharding from the `sharding=` argument and the model's annotations."""

import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from fluximport.errors import RuleError
from fluximport.meshes import mesh_of
from fluximport.rules.values import Mismatch
from fluximport.targets.flax_types import is_linen, is_nnx
from fluximport.targets.trees import Entry, as_tree, entries_of, is_random_key
from fluximport.text import format_shape


class Shardings:
    """The `sharding=` argument, which may be a sharding, a tree of them, a function, a mesh or None."""

    def __init__(self, sharding: Any) -> None:
        self._given = sharding
        self._mesh = mesh_of(sharding)
        self._are_chosen = sharding is not None or self._mesh is not None
        """False if every leaf goes to the default device, unless the model says otherwise."""
        self._is_function = callable(sharding) and not isinstance(sharding, Mesh)
        self._by_path: dict[str, Any] | None = None
        sharding = as_tree(sharding)
        if not (sharding is None or isinstance(sharding, Mesh) or callable(sharding)):
            # A single sharding is the simplest prefix of a tree.
            entries = entries_of(sharding, lambda node: node is None or isinstance(node, PartitionSpec))
            self._by_path = {entry.path: entry.leaf for entry in entries}

    def choose(
        self,
        path: str,
        shape: tuple[int, ...],
        dtype: Any,
        like: Entry | None,
        *,
        is_stacked: bool = False,
        codes: Sharding | None = None,
    ) -> Sharding | None:
        """The sharding of one leaf, or None for the default device. Raises `Mismatch` if it cannot have it.

        For a leaf of scales, `codes` is the sharding of the quantized weight that they belong to.
        """
        if like is None and not self._are_chosen:
            return None
        if like is not None and _is_random_state(like):
            return None if self._mesh is None else NamedSharding(self._mesh, PartitionSpec())
        sharding = self._asked_for(path, shape, dtype, like, is_stacked)
        if isinstance(codes, NamedSharding) and isinstance(sharding, NamedSharding | None):
            sharding = _for_scales(self._own_or_that_of_codes(sharding, codes), shape)
        if sharding is not None:
            _check_fit(sharding, shape)
        return sharding

    def _asked_for(
        self, path: str, shape: tuple[int, ...], dtype: Any, like: Entry | None, is_stacked: bool
    ) -> Sharding | None:
        """The sharding that the argument gives a leaf, or else the model does."""
        if self._by_path is not None:
            chosen = self._from_tree(path)
        elif self._is_function:
            chosen = self._given(path, jax.ShapeDtypeStruct(shape, dtype))
        else:
            chosen = self._from_model(like, len(shape), is_stacked) if like else self._without_model()
        if isinstance(chosen, PartitionSpec):
            return self._on_mesh(chosen)
        if chosen is None or isinstance(chosen, Sharding):
            return chosen
        raise RuleError(
            f"sharding= gave a {type(chosen).__name__} for {path}. It is a Sharding, a matching pytree of them, "
            "a function (path, ShapeDtypeStruct) -> Sharding, or a Mesh."
        )

    def _own_or_that_of_codes(self, own: NamedSharding | None, codes: NamedSharding) -> NamedSharding:
        """Scales follow their codes, unless the argument names their sharding, or the model cuts them itself."""
        is_named = self._by_path is not None or self._is_function
        return own if own is not None and (is_named or any(own.spec)) else codes

    def _without_model(self) -> PartitionSpec | None:
        return None if self._mesh is None else PartitionSpec()

    def _from_tree(self, path: str) -> Any:
        assert self._by_path is not None
        while path not in self._by_path:
            if not path:
                raise Mismatch("the pytree given as sharding= has no entry for it")
            path = path.rpartition("/")[0]
        return self._by_path[path]

    def _from_model(self, like: Entry, rank: int, is_stacked: bool) -> Sharding | PartitionSpec | None:
        own = getattr(like.leaf, "sharding", None)
        if self._mesh is None:
            is_abstract = isinstance(own, NamedSharding) and not isinstance(own.mesh, Mesh)
            return own if not is_abstract and getattr(like.leaf, "committed", True) else None
        spec = _annotation(like.box, self._mesh)
        if spec is None:
            return own.spec if isinstance(own, NamedSharding) else PartitionSpec()
        if any(spec) and len(spec) < rank and (is_stacked or len(spec) == rank - 1 > 1):
            raise Mismatch(
                f"its annotation {spec} is shorter than its rank, {rank}, as happens to stacked layers. Give nnx.vmap "
                "transform_metadata={nnx.PARTITION_NAME: None}, or write one entry for every axis."
            )
        return spec

    def _on_mesh(self, spec: PartitionSpec) -> Sharding:
        if self._mesh is None:
            raise Mismatch(f"{spec} needs a mesh. Use a NamedSharding, or call this under jax.set_mesh.")
        if unknown := [name for name in _axis_names(spec) if name not in self._mesh.axis_names]:
            raise Mismatch(
                f"{spec} names the axis {unknown[0]!r}, and the mesh has {self._mesh.axis_names}. "
                "For logical names, call this under flax.linen.logical_axis_rules."
            )
        return NamedSharding(self._mesh, spec)


def _is_random_state(entry: Entry) -> bool:
    return is_random_key(entry.leaf) or (entry.box is not None and is_nnx(entry.box, "RngState"))


def _axis_names(entries: Any) -> list[str]:
    return [name for name in jax.tree.leaves(tuple(entries)) if isinstance(name, str)]


def _annotation(box: Any, mesh: Mesh) -> PartitionSpec | None:
    spec: PartitionSpec | None = None
    if is_nnx(box, "Variable"):
        from flax import nnx

        annotation = box.get_metadata().get("out_sharding")
        if isinstance(annotation, NamedSharding):
            return annotation.spec
        spec = nnx.get_partition_spec(box).get_raw_value() if annotation else None
    elif is_linen(box, "Partitioned"):
        from flax import linen

        spec = box.get_partition_spec()
        rules = getattr(box, "rules", None) or linen.get_logical_axis_rules()
        is_logical = isinstance(box, linen.LogicallyPartitioned) or not set(_axis_names(spec)) <= set(mesh.axis_names)
        if rules and is_logical:
            spec = linen.logical_to_mesh_axes(box.names, rules)
    return spec


def _for_scales(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """An axis with too few scales to cut, as when shards cut through a block, is replicated."""
    spec = sharding.spec if len(sharding.spec) <= len(shape) else ()
    counts = [math.prod(sharding.mesh.shape[name] for name in _axis_names([names])) for names in spec]
    kept = [None if size % count else names for names, count, size in zip(spec, counts, shape, strict=False)]
    return NamedSharding(sharding.mesh, PartitionSpec(*kept))


def _check_fit(sharding: Sharding, shape: tuple[int, ...]) -> None:
    if isinstance(sharding, NamedSharding):
        if len(sharding.spec) > len(shape):
            raise Mismatch(
                f"{sharding.spec} has more axes than the shape {format_shape(shape)}. "
                "Pass a function of the path and shape as sharding=, to treat leaves differently."
            )
        for axis, (size, names) in enumerate(zip(shape, sharding.spec, strict=False)):
            if size % (count := math.prod(sharding.mesh.shape[name] for name in _axis_names([names]))):
                raise Mismatch(
                    f"{sharding.spec} cuts axis {axis} of {format_shape(shape)} into {count} shards, and {size} does "
                    f"not divide by {count}. Shard another axis, or pad this one with fx.pad."
                )
