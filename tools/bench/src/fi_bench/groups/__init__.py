"""One file for each group of rows, found by its name.

A file defines `rows()`, the fixed rows, and may define `draw(rng)`, one row of a random but realistic shape.
"""

import pkgutil
import random
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from fi_bench.row import Row

NAMES = tuple(sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)))


def _module(group: str) -> ModuleType:
    return import_module(f"{__name__}.{group.replace('-', '_')}")


def fixed_rows(groups: Iterable[str] = NAMES) -> list[Row]:
    return [row for group in groups for row in _module(group).rows()]


def drawn_rows(groups: Iterable[str], seed: int, count: int) -> list[Row]:
    """`count` rows of each group. A group's rows depend on the seed, and not on which other groups are drawn."""
    rows = []
    for group in groups:
        if draw := getattr(_module(group), "draw", None):
            rng = random.Random(f"{seed} {group}")
            rows += [draw(rng) for _ in range(count)]
    return rows
