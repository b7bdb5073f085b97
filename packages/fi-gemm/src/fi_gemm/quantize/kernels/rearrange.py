import triton
import triton.language as tl

from fi_core.kernels.parts import wait_for_inputs
from fi_gemm.quantize.kernels.tiles import height, in_matrix, in_scales, tile_origin, width


@triton.jit
def rearrange(
    x, out, piles, depth, row_tiles, column_tiles,
    LAYOUT: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Cut each `piles * depth` rows into `piles` piles, and take a row from each in turn. `RUN` divides a row."""
    group, first_row, first_column = tile_origin(x, row_tiles, column_tiles, ROWS, COLUMNS)
    row, column = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    turn = row % (piles * depth)
    source = row - turn + turn % piles * depth + turn // piles
    wait_for_inputs()
    values = tl.load(in_matrix(x, group, (source, column)), (row < height(x)) & (column < width(x) // RUN * RUN), 0)
    inside = (row < height(out)) & (column < width(out) // RUN * RUN)
    tl.store(in_scales(out, group, row, column, LAYOUT), values, inside)
