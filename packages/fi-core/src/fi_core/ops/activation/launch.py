import functools

import torch

from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, view
from fi_core.sizes import ceil_div, next_power_of_2

_TILE = 1024  # one 16-byte load of each half for every thread


@functools.cache
def _choose(arch: int, dtype: torch.dtype, rank: int, width: int) -> tuple[Spec, int, int]:
    """The kernel, the elements in one program's rows, and how many programs share those rows."""
    outer = [None] * (rank - 1)
    block = min(next_power_of_2(width), _TILE)
    spec = Spec(
        "fi_core.ops.activation.kernels.gated:gated_activation",
        arch,
        dict(input=view(dtype, *outer, 2 * width), out=view(dtype, *outer, width)),
        constants=dict(ROWS=_TILE // block, BLOCK=block),
        options=dict(num_warps=4),
    )
    return spec, _TILE // block * width, ceil_div(width, block)


def silu_and_mul(gpu: Gpu, input: torch.Tensor, out: torch.Tensor) -> None:
    shape = out.shape
    if elements := shape.numel():
        spec, tile, pieces = _choose(gpu.card.arch, out.dtype, len(shape), shape[-1])
        gpu.launch(spec, (ceil_div(elements, tile) * pieces, 1, 1), input, out)
