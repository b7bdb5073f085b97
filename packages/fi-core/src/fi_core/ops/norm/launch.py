import functools

import torch

from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, view


@functools.cache
def _choose(arch: int, dtype: torch.dtype, weight_dtype: torch.dtype, rank: int, width: int, adds: bool) -> Spec:
    rows = view(dtype, *[None] * (rank - 1), width)
    block = 1 << (width - 1).bit_length()
    return Spec(
        "fi_core.ops.norm.kernels.norm:norm",
        arch,
        dict(input=rows, residual=rows if adds else None, weight=view(weight_dtype, width), out=rows, eps="float32"),
        constants=dict(BLOCK=block),
        options=dict(num_warps=min(max(block // 512, 1), 16)),
    )


def _launch(
    gpu: Gpu, input: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float, out: torch.Tensor
) -> None:
    shape = input.shape
    if elements := shape.numel():
        spec = _choose(gpu.card.arch, input.dtype, weight.dtype, len(shape), shape[-1], residual is not None)
        gpu.launch(spec, (elements // shape[-1], 1, 1), input, residual, weight, out, eps)


def rmsnorm(gpu: Gpu, input: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor) -> None:
    _launch(gpu, input, None, weight, eps, out)


def fused_add_rmsnorm(gpu: Gpu, input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    _launch(gpu, input, residual, weight, eps, input)
