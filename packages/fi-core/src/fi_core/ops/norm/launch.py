import functools

import torch

from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, view
from fi_core.sizes import next_power_of_2

_PER_WARP = 512
_MOST_WARPS = 16
_PIECE = 4096  # of a row that is too wide for registers


@functools.cache
def _choose(
    arch: int, dtype: torch.dtype, weight_dtype: torch.dtype, rank: int, width: int, adds: bool
) -> tuple[Spec, int]:
    """The kernel, and how many elements one program takes."""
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
    return spec, tile_rows * width


def _launch(
    gpu: Gpu, input: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float, out: torch.Tensor
) -> None:
    shape = input.shape
    if elements := shape.numel():
        spec, tile = _choose(gpu.card.arch, input.dtype, weight.dtype, len(shape), shape[-1], residual is not None)
        gpu.launch(spec, (-(-elements // tile), 1, 1), input, residual, weight, out, eps)


def rmsnorm(gpu: Gpu, input: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    _launch(gpu, input, None, weight, eps, out)


def fused_add_rmsnorm(gpu: Gpu, input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    _launch(gpu, input, residual, weight, eps, input)
