import functools
from typing import Any

import torch
from torch import Tensor

from fi_core.checks import MAX_COUNT, check_size
from fi_core.gpu import Gpu
from fi_core.jit.spec import Spec, view
from fi_core.sizes import ceil_div, next_power_of_2

_TILE = 1024  # one 16-byte load of each half for every thread


@functools.cache
def _choose(
    arch: int, dtype: torch.dtype, rank: int, width: int, activation: str = "silu", has_scales: bool = False
) -> tuple[Spec, int, int]:
    """The kernel, the elements in one program's rows, and how many programs share those rows."""
    check_size("input", 2 * width, "columns", MAX_COUNT)
    outer = [None] * (rank - 1)
    block = min(max(next_power_of_2(width), 128 if has_scales else 1), _TILE)
    arguments = dict(
        input=view(dtype, *outer, 2 * width), out=view(torch.float8_e4m3fn if has_scales else dtype, *outer, width)
    )
    constants: dict[str, Any] = dict(ACTIVATION=activation, ROWS=_TILE // block, BLOCK=block)
    if has_scales:
        arguments["scales"] = view(torch.float32, *outer, ceil_div(width, 128), aligned=False)
    else:
        constants["scales"] = None  # which, as an argument, would cost host time to pass
    # Unless it is offered registers, ptxas loads the values only after it has computed the gates' erf.
    options = dict(num_warps=4, maxnreg=64) if activation == "gelu" else dict(num_warps=4)
    spec = Spec("fi_core.ops.activation.kernels.gated:gated_activation", arch, arguments, constants, options)
    return spec, _TILE // block * width, ceil_div(width, block)


def silu_and_mul(gpu: Gpu, input: Tensor, out: Tensor) -> None:
    shape = out.shape
    if elements := shape.numel():
        spec, tile, pieces = _choose(gpu.card.arch, out.dtype, len(shape), shape[-1])
        gpu.launch(spec, (ceil_div(elements, tile) * pieces, 1, 1), input, out)


def gated_activation(
    gpu: Gpu, input: Tensor, out: Tensor, scales: Tensor | None, activation: str, format: str | None
) -> None:
    shape = out.shape
    if elements := shape.numel():
        spec, tile, pieces = _choose(gpu.card.arch, input.dtype, len(shape), shape[-1], activation, scales is not None)
        outputs = (out,) if scales is None else (out, scales)
        gpu.launch(spec, (ceil_div(elements, tile) * pieces, 1, 1), input, *outputs)
