import triton
import triton.language as tl

from fi_core.kernels.block_scaling import quantize_blocks, quantize_tensor, reciprocal, to_fp32
from fi_core.kernels.curves import silu
from fi_core.kernels.parts import at, report, wait_for_inputs
from fi_gemm.quantize.kernels.tiles import height, in_runs, in_scales, own_or_only, runs, tile_origin, width

RUN = tl.constexpr(16)


@triton.jit
def quantize(
    x,
    data,
    scales,
    factor,
    global_scale,
    counts,
    needed_rows,  # later rows may be left unwritten
    is_inverse,
    errors,
    row_tiles,
    column_tiles,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,  # elements that share a scale
    GATED: tl.constexpr,  # only with whole runs
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The tiles cover the padding of the data and of the scales too. It reads as zeros, and so is written as zeros."""
    group, first_row, first_column = tile_origin(x, row_tiles, column_tiles, ROWS, COLUMNS)
    row, column = runs(ROWS, COLUMNS, RUN)
    row, column = first_row + row, first_column + column
    RUNS: tl.constexpr = row.shape[0]
    live_rows, depth = height(x), width(x) // (2 if GATED else 1)
    wait_for_inputs()

    if needed_rows is not None:
        if first_row >= tl.load(needed_rows.ptr):
            return
    multiplier = 1.0
    if global_scale is not None:
        which = own_or_only(group, global_scale.shape[0])
        given = tl.load(at(global_scale, (which,)))
    if counts is not None:
        count = tl.load(at(counts, (group,)))
        is_bad = (count < 0) | (count > live_rows)
        report(errors, "counts", is_bad)
        live_rows = tl.where(is_bad, live_rows, count).to(tl.int32)
        if (first_row >= live_rows) & (first_row > 0):  # most tiles of an expert have no token
            zeros = tl.zeros((RUNS, RUN // 2 if MOST == 6 else RUN), tl.uint8)
            _store(data, scales, zeros, tl.zeros((RUNS,), tl.uint8), group, row, column, FORMAT, LAYOUT, BLOCK, WHOLE)
            return

    values = _load(x, group, row, column, row < live_rows, depth, RUN, WHOLE)
    if GATED:
        up = _load(x, group, row, column + depth // RUN * RUN, row < live_rows, 2 * depth, RUN, WHOLE)
        values = (silu(values) * up).to(x.ptr.dtype.element_ty).to(tl.float32)  # rounded as by silu_and_mul
    if counts is not None:
        poison = tl.where(is_bad, float("nan"), 1.0)
        values *= tl.where((row < live_rows) & (column < depth), poison, 1.0)[:, None]
    if global_scale is not None:
        inverse = reciprocal(given)
        multiplier = tl.where(is_inverse != 0, inverse, given)
        if factor is not None:
            if (first_row == 0) & (first_column == 0) & (group == which):
                tl.store(at(factor, (which,)), tl.where(is_inverse != 0, given, inverse))

    if scales is None:
        codes, run_scales = quantize_tensor(values, multiplier, MOST), None
    else:
        codes, run_scales = quantize_blocks(values, multiplier, FORMAT, MOST, BLOCK)
    _store(data, scales, codes, run_scales, group, row, column, FORMAT, LAYOUT, BLOCK, WHOLE)


@triton.jit
def _load(x, group, row, column, exists, limit, SIZE: tl.constexpr, WHOLE: tl.constexpr):
    """fp32 `[runs, SIZE]`, joined from 16-byte pieces: Triton would share a wider load between threads."""
    if SIZE * x.ptr.dtype.element_ty.primitive_bitwidth == 128:
        pointers, inside = in_runs(x, group, row, column, exists, limit, SIZE, WHOLE)
        values = to_fp32(tl.load(pointers, inside, 0.0))
    else:
        left = _load(x, group, row, column, exists, limit, SIZE // 2, WHOLE)
        right = _load(x, group, row, column + SIZE // 2, exists, limit, SIZE // 2, WHOLE)
        values = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (row.shape[0], SIZE))
    return values


@triton.jit
def _store(
    data,
    scales,
    codes,
    run_scales,
    group,
    row,
    column,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
):
    BYTES: tl.constexpr = codes.shape[1]
    first_byte = column // RUN * BYTES
    pointers, inside = in_runs(data, group, row, first_byte, row < height(data), width(data), BYTES, WHOLE)
    tl.store(pointers, codes.to(data.ptr.dtype.element_ty, bitcast=True), inside)
    if scales is not None:
        if FORMAT == "fp8_128x128":
            leads = tl.arange(0, row.shape[0]) == 0
            row, column = row // 128, column // 128
        else:
            leads = column % BLOCK == 0
            column //= BLOCK
        inside = leads & (row < height(scales)) & (column < width(scales))
        tl.store(in_scales(scales, group, row, column, LAYOUT), run_scales, inside)
