import triton
import triton.language as tl

from fi_core.kernels.parts import wait_for_inputs
from fi_core.kernels.rows import in_rows, row_tile


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def gated_activation(input, out, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    WIDTH: tl.constexpr = out.shape[len(out.shape) - 1]
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows, exists = row_tile(out, tl.program_id(0) // PIECES, ROWS)
    columns = tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = exists & (columns < WIDTH)
    wait_for_inputs()
    gate = tl.load(in_rows(input, rows, columns), inside, 0.0).to(tl.float32)
    up = tl.load(in_rows(input, rows, columns + WIDTH), inside, 0.0).to(tl.float32)
    tl.store(in_rows(out, rows, columns), silu(gate) * up, inside)
