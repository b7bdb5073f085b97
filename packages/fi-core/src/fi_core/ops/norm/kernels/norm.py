import triton
import triton.language as tl

from fi_core.kernels import parts
from fi_core.kernels.block_scaling import to_fp32
from fi_core.kernels.curves import activate
from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.kernels.rows import in_rows, row_tile
from fi_core.ops.norm.kernels.quantized import store_quantized


@triton.jit
def norm(
    input,
    residual,
    weight,
    out,
    eps,
    scales,
    scale,  # divides FP8 values, and multiplies NVFP4's
    inverse_scale,  # a number in its place
    bias,
    KIND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr,
    SHARING: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHORT_INDEX: tl.constexpr,
    FEW_ROWS: tl.constexpr,  # with a block for each
):
    """A row that fits in `BLOCK` stays in registers. A wider one is read again for each statistic."""
    WIDTH: tl.constexpr = weight.shape[0]
    INDEX: tl.constexpr = tl.uint32 if SHORT_INDEX else tl.int64
    rows, exists = row_tile(input, tl.program_id(0), ROWS, INDEX)
    block = tl.arange(0, BLOCK)[None, :]
    if tl.program_id(0) == 0:
        _prefetch(weight, BLOCK)
        _prefetch(bias, BLOCK)
        _prefetch(scale, 1)
    if FEW_ROWS:
        # A residual was written a layer's weights ago, so it has left L2.
        _prefetch_row(residual, tl.program_id(0).to(INDEX), BLOCK)
        _prefetch_row(input, tl.program_id(0).to(INDEX), BLOCK)
    wait_for_inputs()

    multiplier = 1.0
    if scale is not None:
        multiplier = tl.load(scale.ptr)
    elif inverse_scale is not None:
        multiplier = inverse_scale
    mean = None
    if WIDTH > BLOCK:
        if KIND == "layer":
            mean = _mean(_sum_pieces(input, residual, None, rows, exists, WIDTH, BLOCK, False), WIDTH)
        factor = tl.rsqrt(_mean(_sum_pieces(input, residual, mean, rows, exists, WIDTH, BLOCK, True), WIDTH) + eps)

    for start in range(0, WIDTH, BLOCK):
        columns = start + block
        inside = exists & (columns < WIDTH)
        if FEW_ROWS:
            gain = _load_features(weight, columns, ROWS)
            tl.debug_barrier()  # or ptxas loads the weight only after the row has come
        x = _load_sum(input, residual, rows, columns, inside)
        if not FEW_ROWS:
            gain = _load_features(weight, columns, ROWS)
        if bias is not None:
            shift = _load_features(bias, columns, ROWS)
        if residual is not None:
            tl.store(in_rows(residual, rows, columns), x, inside)
        if KIND == "layer":
            x = tl.where(inside, x - (_mean(x, WIDTH) if WIDTH <= BLOCK else mean), 0.0)
        x *= tl.rsqrt(_mean(x * x, WIDTH) + eps) if WIDTH <= BLOCK else factor
        x *= gain + 1 if KIND == "gemma" else gain
        if bias is not None:
            x += shift
        if ACTIVATION is not None:
            x = activate(x, ACTIVATION)
        if FORMAT is None:
            tl.store(in_rows(out, rows, columns), x, inside)
        else:
            times = 1 / multiplier if FORMAT == "fp8" and scale is not None else multiplier
            store_quantized(out, scales, x, times, tl.program_id(0).to(INDEX) * ROWS, start, FORMAT, SHARING, LAYOUT)


@triton.jit
def _prefetch(vector, SIZE: tl.constexpr):
    """Into L2. To save registers, ptxas loads these only after the row has come, which would be two trips to memory.

    It may come before the wait, as L2 stays true to what the previous kernel writes.
    """
    if parts.ARCH > 0 and vector is not None:
        parts.prefetch_to_l2(at(vector, (_sectors(vector, SIZE),)))


@triton.jit
def _prefetch_row(tensor, row, SIZE: tl.constexpr):
    if parts.ARCH > 0 and tensor is not None:
        parts.prefetch_to_l2(in_rows(tensor, row, _sectors(tensor, SIZE)))


@triton.jit
def _sectors(tensor, SIZE: tl.constexpr):
    """A column in each 32 bytes of a row's first `SIZE`."""
    SECTOR: tl.constexpr = 256 // tensor.ptr.dtype.element_ty.primitive_bitwidth
    return tl.minimum(tl.arange(0, (SIZE + SECTOR - 1) // SECTOR) * SECTOR, tensor.shape[len(tensor.shape) - 1] - 1)


@triton.jit
def _load_sum(input, residual, rows, columns, inside):
    x = to_fp32(tl.load(in_rows(input, rows, columns), inside, 0.0))
    if residual is not None:
        x += to_fp32(tl.load(in_rows(residual, rows, columns), inside, 0.0))
    return x


@triton.jit
def _load_features(vector, columns, ROWS: tl.constexpr):
    columns = tl.broadcast_to(columns, (ROWS, columns.shape[1]))  # or Triton spreads them through shared memory
    return to_fp32(tl.load(at(vector, (columns,)), columns < vector.shape[0], 0.0))


@triton.jit
def _mean(x, WIDTH: tl.constexpr):
    return tl.sum(x, 1, keep_dims=True) / WIDTH


@triton.jit
def _sum_pieces(input, residual, mean, rows, exists, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SQUARE: tl.constexpr):
    sums = tl.zeros((rows.shape[0], BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        x = _load_sum(input, residual, rows, columns, exists & (columns < WIDTH))
        if mean is not None:
            x = tl.where(columns < WIDTH, x - mean, 0.0)
        sums += x * x if SQUARE else x
    return sums
