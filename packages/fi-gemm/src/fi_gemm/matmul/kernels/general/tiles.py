"""Which rows and which weight a block takes.

A tile list is int32 [1 + most_tiles, 4]. Its first word is the number of tiles. Its second is zero between products,
and a counter during Hopper's. Each later row is a `Tile`. A group's tiles are adjacent, in row order.
Dense and plain batched products need no list.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_core.kernels.parts import at

BAND = tl.constexpr(8)


class Tile(NamedTuple):
    weight: Any  # -1 for rows that must be NaN
    group: Any
    first_row: Any
    rows: Any


@triton.jit
def count_tiles(tiles, out, ROWS: tl.constexpr):
    if tiles is not None:
        count = tl.load(tiles.ptr)
    elif len(out.shape) == 3:
        count = out.shape[0] * tl.cdiv(out.shape[1], ROWS)
    else:
        count = tl.cdiv(out.shape[0], ROWS)
    return count


@triton.jit
def read_tile(tiles, index, out, ROWS: tl.constexpr):
    if tiles is not None:
        record = at(tiles, (index + 1,))
        tile = Tile(tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3))
    else:
        height = out.shape[len(out.shape) - 2]
        group, first_row = index // tl.cdiv(height, ROWS), index % tl.cdiv(height, ROWS) * ROWS
        tile = Tile(group, group, first_row, tl.minimum(height - first_row, ROWS))
    return tile


@triton.jit
def place_block(block, row_tiles, column_tiles):
    """The block's row tile and column tile. Blocks sweep bands of rows, so that neighbours share operands in L2."""
    top, within = block // (BAND * column_tiles) * BAND, block % (BAND * column_tiles)
    height = tl.minimum(row_tiles - top, BAND)
    return top + within % height, within // height
