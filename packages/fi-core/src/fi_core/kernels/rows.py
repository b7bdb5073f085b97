"""A view of any rank as a matrix: its last axis gives the columns, and all the others together the rows."""

import triton
import triton.language as tl


@triton.jit
def row_count(tensor):
    count = tl.cast(1, tl.int64)
    for axis in tl.static_range(len(tensor.shape) - 1):
        count *= tensor.shape[axis]
    return count


@triton.jit
def row_tile(tensor, tile, ROWS: tl.constexpr, INDEX: tl.constexpr = tl.int64):
    """The numbers of the rows in the `tile`-th group of `ROWS`, as a column, and which of them `tensor` has.

    `in_rows` divides these numbers, which is several times quicker if `INDEX` can be uint32.
    """
    rows = tile.to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows < row_count(tensor)


@triton.jit
def in_rows(tensor, rows, columns):
    """Pointers to these columns of these rows."""
    LAST: tl.constexpr = len(tensor.shape) - 1
    pointer = tensor.ptr
    for axis in tl.static_range(LAST - 1, 0, -1):
        size = tl.cast(tensor.shape[axis], rows.dtype)
        pointer += (rows % size).to(tl.int64) * tensor.stride[axis]
        rows //= size
    return pointer + rows.to(tl.int64) * tensor.stride[0] + columns.to(tl.int64) * tensor.stride[LAST]
