"""Time `plan_import` on large inputs, right and wrong, to show that it grows linearly."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import fluximport as fx

SHAPES = {"fc.weight": (3, 2), "fc.bias": (3,), "norm.weight": (3,), "norm.bias": (3,)}
LAYERS = [fx.linear("blocks.{i}.fc"), fx.norm("**.norm")]
Case = tuple[str, fx.Checkpoint, list[fx.Rule], Any]


def blocks(tensors: int, prefix: str = "") -> fx.Checkpoint:
    names = ((f"{prefix}blocks.{i}.{name}", shape) for i in range(tensors // 4) for name, shape in SHAPES.items())
    return fx.open_checkpoint({name: np.zeros(shape, "f4") for name, shape in names})


def cases() -> Iterator[Case]:
    for count in (10_000, 100_000):
        source, rules = blocks(count), [*LAYERS, fx.rename("blocks.{i}", "encoder.layers.{i}")]
        yield f"{count:,} tensors, rules alone", source, rules, None
        yield f"{count:,} tensors, with like=", source, rules, fx.plan_import(source, rules).abstract
        yield f"{count:,} tensors, stacked", source, [*rules, fx.stack("encoder.layers.{i}", "encoder.layers")], None
    for count in (1_000, 2_000):
        renames = [fx.rename(f"blocks.{i}", f"layer{i}") for i in range(count)]
        yield f"{count:,} literal renames", blocks(4 * count), [*LAYERS, *renames], None
    yield "1,000 mistyped rules", blocks(4_000), [fx.linear(f"blocks.{i}.cf") for i in range(1_000)], None
    yield (
        "47,000 tensors, wrong prefix",
        blocks(47_000, "model."),
        LAYERS,
        fx.plan_import(blocks(47_000), LAYERS).abstract,
    )
    words = ("".join(chr(97 + int(digit)) for digit in str(number)) for number in range(40_000))
    yield "40,000 unlike names", fx.open_checkpoint({word: np.zeros(1, "f4") for word in words}), LAYERS, None


def main() -> None:
    fx.plan_import({"w": np.ones(1)}, [fx.param("w")])
    for name, source, rules, like in cases():
        start, error = time.perf_counter(), ""
        try:
            fx.plan_import(source, rules, like=like)
        except fx.RuleError as refusal:
            error = f", refused in {len(str(refusal).splitlines())} lines and {len(str(refusal)):,} characters"
        print(f"{name}: {time.perf_counter() - start:.2f} s{error}")


if __name__ == "__main__":
    main()
