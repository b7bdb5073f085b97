"""One file for each group of rows, found by its name.

A file defines `rows()`, the fixed rows, and may list functions in `DRAWS` that each make one row of a random but
realistic shape. Every operator has its own, so that no seed misses it. Add one last, so that seeds keep their rows.
"""

import pkgutil
import random
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from types import ModuleType

from fi_bench.row import Row

NAMES = tuple(sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)))


def _module(group: str) -> ModuleType:
    return import_module(f"{__name__}.{group.replace('-', '_')}")


def fixed_rows(groups: Iterable[str] = NAMES) -> list[Row]:
    return [row for group in groups for row in _module(group).rows()]


def drawn_rows(groups: Iterable[str], seed: int, count: int) -> list[Row]:
    """`count` rows from each draw, spread from the smallest to the largest of four times as many.

    A group's rows depend on the seed, and not on which other groups are drawn.
    """
    rows = []
    for group in groups:
        rng = random.Random(f"{seed} {group}")
        for draw in getattr(_module(group), "DRAWS", []):
            pool = sorted((draw(rng) for _ in range(4 * count)), key=lambda row: row.work)
            picks = (
                [pool[i * (len(pool) - 1) // (count - 1)] for i in range(count)] if count > 1 else [rng.choice(pool)]
            )
            rows += [replace(row, group=group) for row in picks]
    return rows
