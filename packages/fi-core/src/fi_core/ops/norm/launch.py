import functools

import torch

from fi_core.gpu import Gpu, Grid
from fi_core.jit.spec import Spec, view
from fi_core.sizes import ceil_div, next_power_of_2

_PER_WARP = 512
_MOST_WARPS = 16
_PIECE = 4096  # of a row that is too wide for registers


@functools.lru_cache(4096)  # by shape, which spares a call even the grid's arithmetic
def _choose(
    arch: int, dtype: torch.dtype, weight_dtype: torch.dtype, shape: torch.Size, adds: bool
) -> tuple[Spec, Grid] | None:
    if 0 in shape:
        return None
    rank, width = len(shape), shape[-1]
    rows = view(dtype, *[None] * (rank - 1), width)
    widest = 16384 if width * dtype.itemsize % 16 == 0 else 8192  # narrow loads take more registers
    block = next_power_of_2(width) if width <= widest else _PIECE
    tile_rows = max(_PER_WARP // block, 1)
    warps = tile_rows * block // _PER_WARP if width <= block else _MOST_WARPS
    spec = Spec(
        "fi_core.ops.norm.kernels.norm:norm",
        arch,
        dict(input=rows, residual=rows if adds else None, weight=view(weight_dtype, width), out=rows, eps="float32"),
        constants=dict(ROWS=tile_rows, BLOCK=block),
        options=dict(num_warps=min(warps, _MOST_WARPS)),
    )
    return spec, (ceil_div(shape.numel() // width, tile_rows), 1, 1)


def rmsnorm(gpu: Gpu, input: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    if chosen := _choose(gpu.card.arch, input.dtype, weight.dtype, input.shape, False):
        gpu.launch(chosen[0], chosen[1], input, None, weight, out, eps)


def fused_add_rmsnorm(gpu: Gpu, input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    if chosen := _choose(gpu.card.arch, input.dtype, weight.dtype, input.shape, True):
        gpu.launch(chosen[0], chosen[1], input, residual, weight, input, eps)
