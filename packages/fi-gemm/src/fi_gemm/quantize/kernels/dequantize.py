import triton
import triton.language as tl

from fi_core.kernels.formats import decode_fp4, decode_scales, widen
from fi_core.kernels.parts import at, wait_for_inputs
from fi_gemm.quantize.kernels.tiles import (
    for_each_run,
    height,
    in_runs,
    in_scales,
    own_or_only,
    runs,
    tile_origin,
    width,
)

GROUPS_AT_ONCE = tl.constexpr(256)


@triton.jit
def dequantize(
    data,
    scales,
    factor,
    indptr,
    out,
    skipped_rows,
    row_tiles,
    column_tiles,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,  # columns that share a scale
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Fill `out` from the rows of `data` that follow its first `skipped_rows`."""
    RUN: tl.constexpr = 128 // out.ptr.dtype.element_ty.primitive_bitwidth
    BYTES: tl.constexpr = RUN // 2 if FORMAT == "mxfp4" or FORMAT == "nvfp4" else RUN
    group, first_row, first_column = tile_origin(out, row_tiles, column_tiles, ROWS, COLUMNS)
    row_in_tile, column = runs(ROWS, COLUMNS, RUN)
    out_row, column = first_row + row_in_tile, first_column + column
    row, exists = skipped_rows + out_row, out_row < height(out)
    wait_for_inputs()

    pointers, inside = in_runs(data, group, row, column // RUN * BYTES, exists, width(data), BYTES, WHOLE)
    codes = tl.load(pointers, inside)
    if scales is not None:
        scale_row = row // 128 if FORMAT == "fp8_128x128" else row
        if LAYOUT == "128x4_groups":
            scale_row = _rows_in_groups(indptr, skipped_rows + first_row + tl.arange(0, ROWS), height(scales))
            scale_row = for_each_run(scale_row, COLUMNS, RUN)
        elif len(scales.shape) < len(data.shape):
            scale_row += group * height(data)
        pointers = in_scales(scales, group, scale_row, column // BLOCK, LAYOUT)
        run_scales = tl.load(pointers, exists & (column < width(out)))
    if factor is not None:
        run_factors = tl.load(at(factor, (own_or_only(group, factor.shape[0]), own_or_only(row, factor.shape[1]))))

    if BYTES < RUN:
        values = decode_fp4(codes)
    else:
        values = widen(codes, tl.float32)
    if scales is not None:
        values *= decode_scales(run_scales, FORMAT)[:, None]
    if factor is not None:
        values *= run_factors[:, None]
    pointers, inside = in_runs(out, group, out_row, column, exists, width(out), RUN, WHOLE)
    tl.store(pointers, values, inside)


@triton.jit
def _rows_in_groups(indptr, rows, scale_rows):
    """Where the scales of `rows` lie when each group starts a tile. Any `indptr` gives rows under `scale_rows`."""
    # Counting reads all of indptr at once, where a search would wait for memory at every step.
    group, start, last = tl.zeros_like(rows), 1, indptr.shape[0] - 1
    while start < last:
        index = start + tl.arange(0, GROUPS_AT_ONCE)
        firsts = tl.load(at(indptr, (index,)), index < last, 2**31 - 1)
        group += tl.sum((firsts[None, :] <= rows[:, None]).to(tl.int32), 1)
        start += GROUPS_AT_ONCE
    first = tl.load(at(indptr, (group,))).to(tl.int64)
    moved = rows - first + ((first + 127 * group) & -128)
    return tl.minimum(tl.maximum(moved, 0), scale_rows - 1).to(tl.int32)
