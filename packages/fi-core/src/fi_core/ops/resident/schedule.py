"""The shape of a row's cluster, from a model of the kernels' time."""

import functools
from collections.abc import Iterator

from fi_core.cards import Card
from fi_core.ops.resident.kernels.layout import MOST_BLOCKS, MOST_STEPS, MOST_WARPS, SM_WARPS, Layout
from fi_core.sizes import ceil_div

_RESERVED_BYTES = 1024  # of shared memory, for each block
_NEIGHBOURS = 16  # SMs, among which a cluster must fit


def layouts(card: Card, groups: int, itemsize: int, has_mask: bool) -> Iterator[tuple[Layout, int, int]]:
    """Each way to hold a row with no idle warp, with a warp's steps and the blocks that fit on an SM."""
    for blocks in range(1, MOST_BLOCKS + 1):
        for warps in sorted({ceil_div(groups, blocks * steps) for steps in range(1, MOST_STEPS + 1)}):
            layout = Layout(blocks, warps, itemsize, has_mask)
            steps = ceil_div(groups, layout.warps)
            by_memory = (card.shared_bytes + _RESERVED_BYTES) // (layout.shared_bytes(steps) + _RESERVED_BYTES)
            if layout.warps <= MOST_WARPS and (residents := min(by_memory, SM_WARPS // warps)):
                yield layout, steps, residents


def _time(card: Card, rows: int, layout: Layout, steps: int, residents: int) -> float:
    """Fitted to an H100, in no unit. A cluster mostly waits for its own exchanges, so the rows at once count most."""
    waves = rows / (card.sm_count / 17.6 * (_NEIGHBOURS * residents // layout.blocks))
    warps_on_sm = layout.block_warps * min(residents, ceil_div(6 * rows * layout.blocks, 5 * card.sm_count))
    life = (
        1 + 0.28 * (layout.blocks > 1) + 0.02 * layout.blocks + 0.035 * steps + warps_on_sm * (0.009 + 0.0073 * steps)
    )
    return life if waves <= 1 else life * waves * (1.1 if residents == 1 else 1)


@functools.lru_cache(4096)
def cluster_for(card: Card, rows: int, groups: int, itemsize: int, has_mask: bool) -> tuple[int, int] | None:
    """The blocks of a cluster and the warps of a block, or None if a row or the grid does not fit."""
    if rows * MOST_BLOCKS >= 2**31:
        return None
    best = min(layouts(card, max(groups, 1), itemsize, has_mask), key=lambda x: _time(card, rows, *x), default=None)
    return best and (best[0].blocks, best[0].block_warps)
