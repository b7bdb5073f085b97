"""A view of any rank as a matrix: its last axis gives the columns, and all the others together the rows."""

import triton
import triton.language as tl


@triton.jit
def row_tile(tensor, tile, ROWS: tl.constexpr):
    """The numbers of the rows in the `tile`-th group of `ROWS`, as a column, and which of them `tensor` has."""
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    count = tl.cast(1, tl.int64)
    for axis in tl.static_range(len(tensor.shape) - 1):
        count *= tensor.shape[axis]
    return rows, rows < count


@triton.jit
def in_rows(tensor, rows, columns):
    """Pointers to these columns of these rows."""
    LAST: tl.constexpr = len(tensor.shape) - 1
    pointer = tensor.ptr
    for axis in tl.static_range(LAST - 1, 0, -1):
        pointer += rows % tensor.shape[axis] * tensor.stride[axis]
        rows //= tensor.shape[axis]
    return pointer + rows * tensor.stride[0] + columns.to(tl.int64) * tensor.stride[LAST]
