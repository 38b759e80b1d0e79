"""Plant seeded faults in a dozen right ports, in float32 and in bfloat16, and count those that `verify_rules` refuses.

Run it from the repository's root, as `python -m scripts.mutate_ports`. It exits with 1 if it refuses an original, or
verifies a mutant that changes the function.
"""

import argparse
import itertools
import warnings
from collections import Counter
from typing import Any

import jax.numpy as jnp

from fluximport.dataflow import evaluation
from tests.verification.mutants import FAULTS, PORTS, SMALLEST_CHANGE, NoPlace, Outcome, RightPort

COLUMNS = ("changed and refused", "changed and VERIFIED", "unchanged and refused", "unchanged and verified")


def column_of(outcome: Outcome) -> str:
    return COLUMNS[2 * (outcome.change <= SMALLEST_CHANGE) + outcome.verdict.ok]


def mutate(
    port: RightPort, name: str, count: int, seeds: "itertools.count[int]", tally: Counter[tuple[str, str]]
) -> None:
    faults = list(FAULTS)
    while count:
        fault, seed = faults.pop(0), next(seeds)
        try:
            outcome = port.outcome(fault, seed)
        except NoPlace:
            continue
        faults.append(fault)
        count -= 1
        tally[fault, column_of(outcome)] += 1
        if column_of(outcome) == COLUMNS[1]:
            print(f"SURVIVED {name}, {fault}, seed {seed}: changed by {outcome.change:.1e}\n{outcome.verdict}")


def totals_of(tally: Counter[tuple[str, str]]) -> list[int]:
    return [sum(tally[fault, column] for fault in FAULTS) for column in COLUMNS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=42, help="how many mutants of each port in each dtype")
    parser.add_argument("--only", nargs="+", choices=[make.__name__ for make in PORTS])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    # Run each model one operation at a time, as a large one is. Mutants then share almost all that is compiled.
    evaluation._TOY_BYTES = 0

    tally: Counter[tuple[str, str]] = Counter()
    refused_originals = 0
    rules: dict[str, Any] = {}
    for number, (make, dtype) in enumerate(itertools.product(PORTS, (jnp.float32, jnp.bfloat16))):
        if arguments.only and make.__name__ not in arguments.only:
            continue
        name, port = f"{make.__name__} in {dtype.__name__}", RightPort(make, dtype, rules.get(make.__name__))
        rules[make.__name__] = port.rules
        original = port.original
        refused_originals += not original
        print(f"{name}, computing in {port.computes_in.__name__}: {repr(original) if original else original}")
        mutate(port, name, arguments.each, itertools.count(1000 * number), tally)
        print(f"  so far: {dict(zip(COLUMNS, totals_of(tally), strict=True))}", flush=True)

    print(f"\n| Fault | {' | '.join(COLUMNS)} |")
    for fault in FAULTS:
        print(f"| {fault} | {' | '.join(str(tally[fault, column]) for column in COLUMNS)} |")
    totals = totals_of(tally)
    print(f"| all {sum(totals)} | {' | '.join(map(str, totals))} |")
    print(f"Originals refused: {refused_originals}.")
    return int(bool(refused_originals or totals[1]))


if __name__ == "__main__":
    raise SystemExit(main())
