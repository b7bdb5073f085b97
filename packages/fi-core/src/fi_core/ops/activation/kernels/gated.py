import triton
import triton.language as tl

from fi_core.kernels.curves import activate
from fi_core.kernels.parts import wait_for_inputs
from fi_core.kernels.rows import in_rows, row_tile
from fi_core.ops.norm.kernels.quantized import store_quantized


@triton.jit
def gated_activation(input, out, scales, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    WIDTH: tl.constexpr = out.shape[len(out.shape) - 1]
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    tile, start = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * BLOCK
    rows, exists = row_tile(out, tile, ROWS)
    columns = start + tl.arange(0, BLOCK)[None, :]
    inside = exists & (columns < WIDTH)
    wait_for_inputs()
    gate = tl.load(in_rows(input, rows, columns), inside, 0.0).to(tl.float32)
    up = tl.load(in_rows(input, rows, columns + WIDTH), inside, 0.0).to(tl.float32)
    values = activate(gate, ACTIVATION) * up
    if scales is None:
        tl.store(in_rows(out, rows, columns), values, inside)
    else:
        store_quantized(out, scales, values, None, tile.to(tl.int64) * ROWS, start, "fp8_1x128", 128, "linear")
