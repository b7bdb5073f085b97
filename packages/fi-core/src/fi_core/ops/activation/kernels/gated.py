import triton
import triton.language as tl

from fi_core.kernels.parts import wait_for_inputs
from fi_core.kernels.rows import in_rows, row_tile
from fi_core.ops.norm.kernels.quantized import store_quantized

ROOT_HALF = tl.constexpr(0.5**0.5)
TANH_SLOPE = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi), since (1 + tanh(y)) / 2 is sigmoid(2 y)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(x * (TANH_SLOPE + TANH_SLOPE * 0.044715 * x * x))
    else:
        x = silu(x)
    return x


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
