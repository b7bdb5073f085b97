import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def _row(tensor, columns):
    if len(tensor.shape) == 2:
        return at(tensor, (tl.program_id(0), columns))
    else:
        return at(tensor, (tl.program_id(0) // tensor.shape[1], tl.program_id(0) % tensor.shape[1], columns))


@triton.jit
def norm(input, residual, weight, out, eps, BLOCK: tl.constexpr):
    WIDTH: tl.constexpr = weight.shape[0]
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs()
    x = tl.load(_row(input, columns), inside, 0.0).to(tl.float32)
    scale = tl.load(at(weight, (columns,)), inside).to(tl.float32)
    if residual is not None:
        x += tl.load(_row(residual, columns), inside, 0.0).to(tl.float32)
        tl.store(_row(residual, columns), x, inside)
    tl.store(_row(out, columns), x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scale, inside)
