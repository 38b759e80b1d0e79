"""Stage 4: the kind of layer that the model has in a module's place claims what the rules left."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from fluximport.errors import Problem
from fluximport.patterns import join, prefixes
from fluximport.rules.engine.claim import Claimed, Item
from fluximport.rules.engine.matching import Request
from fluximport.rules.layers.kind import Layer, all_kinds
from fluximport.rules.layers.layer_rule import Claim, Scope, TorchModule
from fluximport.rules.moves import Positions
from fluximport.rules.values import Value


def infer(request: Request, unclaimed: Iterable[Item]) -> Claimed:
    """Claim each of these tensors by the model's layer at its path, or else for the leaf of its own name."""
    inferred = Claimed()
    # The entries of a stack have one path, so each is inferred as a block of its own.
    blocks: dict[Positions, dict[str, Value]] = {}
    for item in unclaimed:
        first = blocks.setdefault(item.positions, {}).setdefault(item.path, item.value)
        if first is not item.value:
            # The next stage reports the two as a collision, unless they are tied or their leaf is fresh.
            inferred.used.update(item.value.entries())
            inferred.collisions.append((item.path, first, item.value))
    containers = [kind for kind in all_kinds() if "infer_below" in vars(kind)]
    for positions, values in blocks.items():
        scope = Scope(values, request.model, positions=positions)
        # Outer modules first, so that attention takes its projections before they pass for linear layers.
        for name in sorted(_modules(values), key=len):
            layer = scope.layer_at(name)
            convert = layer.infer if isinstance(layer, Layer) else partial(_infer_below, containers)
            inferred.record(TorchModule(scope, name), convert, None)
        for path, value in values.items():
            if path not in scope.taken:
                _infer_tensor(scope, path, value, inferred)
    return inferred


def _modules(values: Mapping[str, Value]) -> dict[str, None]:
    """Every path that has values below it."""
    parents = dict.fromkeys(path.rpartition(".")[0] for path in values)
    return dict.fromkeys(prefix for parent in parents for prefix in (parent, *prefixes(parent)))


def _infer_below(kinds: Iterable[type[Layer]], module: TorchModule) -> Iterator[Claim]:
    for kind in kinds:
        yield from kind.infer_below(module)


def _infer_tensor(scope: Scope, path: str, value: Value, inferred: Claimed) -> None:
    """Copy a tensor that no known layer accounts for into the leaf of its name."""
    parent, _, leaf = path.rpartition(".")
    layer = scope.layer_at(parent)
    if layer is not None and leaf == "kernel" and value.sources()[0].endswith("weight") and not value.in_out:
        inferred.problems.append(Problem("unturned_weight", value.sources()[0], path))
    if scope.shape_at(path) is None:
        may_be_scale = layer is None and leaf == "weight" and len(value.shape) == 1
        if not (may_be_scale and scope.shape_at(join(parent, "scale"))):
            inferred.left.append(Item(path, value, "params", None))
            return
        path = join(parent, "scale")
    inferred.used.update(value.entries())
    inferred.items.append(Item(path, value, "params", None, scope.positions))
