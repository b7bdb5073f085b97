import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.kernels.rows import in_rows, row_tile


@triton.jit
def _load_sum(input, residual, rows, columns, inside):
    x = tl.load(in_rows(input, rows, columns), inside, 0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(in_rows(residual, rows, columns), inside, 0.0).to(tl.float32)
    return x


@triton.jit
def _load_piece(input, residual, weight, rows, columns, inside):
    """The values to normalise, which also replace the residual, and their weights."""
    x = _load_sum(input, residual, rows, columns, inside)
    scale = tl.load(at(weight, (columns,)), columns < weight.shape[0], 0.0).to(tl.float32)
    if residual is not None:
        tl.store(in_rows(residual, rows, columns), x, inside)
    return x, scale


@triton.jit
def _inverse_rms(squares, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)


@triton.jit
def norm(input, residual, weight, out, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """A row that fits in `BLOCK` stays in registers. A wider one is read twice."""
    WIDTH: tl.constexpr = weight.shape[0]
    rows, exists = row_tile(input, tl.program_id(0), ROWS)
    block = tl.arange(0, BLOCK)[None, :]
    wait_for_inputs()
    if WIDTH <= BLOCK:
        inside = exists & (block < WIDTH)
        x, scale = _load_piece(input, residual, weight, rows, block, inside)
        tl.store(in_rows(out, rows, block), x * _inverse_rms(x * x, eps, WIDTH) * scale, inside)
    else:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            x = _load_sum(input, residual, rows, start + block, exists & (start + block < WIDTH))
            squares += x * x
        factor = _inverse_rms(squares, eps, WIDTH)
        for start in range(0, WIDTH, BLOCK):
            inside = exists & (start + block < WIDTH)
            x, scale = _load_piece(input, residual, weight, rows, start + block, inside)
            tl.store(in_rows(out, rows, start + block), x * factor * scale, inside)
