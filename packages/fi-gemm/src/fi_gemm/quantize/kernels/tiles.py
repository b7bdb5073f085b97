"""How these kernels cut up `[rows, K]` or `[groups, rows, K]`.

A tile is a flat list of runs, each a few neighbours in a row. One thread holds a whole run and its scale, so Triton
has no layouts to convert.
"""

import triton
import triton.language as tl

from fi_core.kernels.formats import scale_offset
from fi_core.kernels.parts import at

SLAB = tl.constexpr(128)  # runs are listed row by row within each this many columns


@triton.jit
def tile_origin(tensor, row_tiles, column_tiles, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's group, first row and first column."""
    tile, across = tl.program_id(0).to(tl.uint32), tl.cast(column_tiles, tl.uint32)
    row_tile = tile // across
    column_tile = tile - row_tile * across
    group = tl.zeros_like(tile)
    if len(tensor.shape) == 3:
        group = row_tile // tl.cast(row_tiles, tl.uint32)
        row_tile -= group * tl.cast(row_tiles, tl.uint32)
    return group.to(tl.int32), row_tile.to(tl.int32) * ROWS, column_tile.to(tl.int32) * COLUMNS


@triton.jit
def runs(ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr):
    """The row and the first column of each run in a tile. Slabs keep a thread in one row, for cheap addresses."""
    ACROSS: tl.constexpr = SLAB // RUN
    run = tl.arange(0, ROWS * COLUMNS // RUN)
    return run // ACROSS % ROWS, run // (ROWS * ACROSS) * SLAB + run % ACROSS * RUN


@triton.jit
def for_each_run(by_row, COLUMNS: tl.constexpr, RUN: tl.constexpr):
    spread = tl.broadcast_to(by_row[None, :, None], (COLUMNS // SLAB, by_row.shape[0], SLAB // RUN))
    return tl.reshape(spread, (spread.numel,))


@triton.jit
def height(tensor):
    return tensor.shape[len(tensor.shape) - 2]


@triton.jit
def width(tensor):
    return tensor.shape[len(tensor.shape) - 1]


@triton.jit
def in_matrix(tensor, matrix, indices):
    """Pointers to these indices of a tensor that may have one more axis, which counts matrices."""
    if len(tensor.shape) > len(indices):
        pointers = at(tensor, (matrix,) + indices)
    else:
        pointers = at(tensor, indices)
    return pointers


@triton.jit
def in_runs(tensor, group, row, column, exists, limit, RUN: tl.constexpr, WHOLE: tl.constexpr):
    """Pointers `[runs, RUN]`, and which lie before column `limit`. If runs are `WHOLE`, one test serves each."""
    columns = column[:, None] + tl.arange(0, RUN)[None, :]
    inside = exists[:, None] & ((column[:, None] if WHOLE else columns) < limit)
    return in_matrix(tensor, group, (row[:, None], columns)), inside


@triton.jit
def in_scales(scales, group, row, column, LAYOUT: tl.constexpr):
    if LAYOUT == "linear":
        pointers = in_matrix(scales, group, (row, column))
    else:
        zero = tl.cast(0, tl.int32)  # a tuple of constants could not be joined to the group
        pointers = in_matrix(scales, group, (zero, zero)) + scale_offset(row, column, width(scales), LAYOUT)
    return pointers


@triton.jit
def own_or_only(index, size):
    """An index along an axis that is either full or of one element."""
    return tl.minimum(index, size - 1)
