"""Time `plan_import` on 10,000 and 100,000 tensors, to show that it grows linearly."""

import time

import jax
import numpy as np

import fluximport as fx


def main() -> None:
    fx.plan_import({"w": np.ones(1)}, [fx.param("w")])
    for count in (10_000, 100_000):
        blocks = range(count // 4)
        shapes = {"fc.weight": (3, 2), "fc.bias": (3,), "norm.weight": (3,), "norm.bias": (3,)}
        source = fx.open_checkpoint({f"blocks.{i}.{n}": np.zeros(s, "f4") for i in blocks for n, s in shapes.items()})
        rules = [fx.linear("blocks.{i}.fc"), fx.norm("**.norm"), fx.rename("blocks.{i}", "encoder.layers.{i}")]
        variants = {
            "rules alone": (rules, None),
            "with like=": (rules, fx.plan_import(source, rules).abstract),
            "stacked": ([*rules, fx.stack("encoder.layers.{i}", "encoder.layers")], None),
        }
        for name, (chosen, like) in variants.items():
            start = time.perf_counter()
            plan = fx.plan_import(source, chosen, like=like)
            seconds = time.perf_counter() - start
            print(f"{count:,} tensors, {name}: {seconds:.2f} s for {len(jax.tree.leaves(plan.abstract)):,} leaves")
            del plan


if __name__ == "__main__":
    main()
