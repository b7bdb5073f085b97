import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_core.checks import MAX_SCALED_ROW, check_size
from fi_core.formats import FP4_FORMATS
from fi_core.gpu import Gpu, Grid
from fi_core.jit.spec import Argument, Spec, view
from fi_core.sizes import ceil_div, next_power_of_2, round_up

_PER_WARP = 512
_MOST_WARPS = 16
_NARROW, _NARROW_WARPS = 256, 4  # rows that take one load of a warp; blocks of one warp could not start fast enough
_PIECE = 4096  # of a row that is too wide for registers
_FEW_ROWS, _FEW_WIDTH = 256, 8192  # two blocks to an SM hold them all


class _Parts(NamedTuple):
    """What the kernel does beyond an RMS norm."""

    adds: bool = False
    bias_dtype: torch.dtype | None = None
    scale_is_tensor: bool = False
    scale_is_number: bool = False
    kind: str = "rms"
    activation: str | None = None
    format: str | None = None
    dtype: torch.dtype | None = None
    block_size: int | None = None
    layout: str | None = None


def _extras(parts: _Parts, outer: list[None], width: int) -> dict[str, Argument]:
    scales = None
    if parts.layout == "128x4":
        scales = view(torch.uint8, None, None, aligned=False)
    elif parts.block_size:
        dtype = torch.uint8 if parts.format in FP4_FORMATS else torch.float32
        scales = view(dtype, *outer, ceil_div(width, parts.block_size), aligned=False)
    return dict(
        scales=scales,
        scale=view(torch.float32, 1, aligned=False) if parts.scale_is_tensor else None,
        inverse_scale="float32" if parts.scale_is_number else None,
        bias=view(parts.bias_dtype, width) if parts.bias_dtype else None,
    )


@functools.lru_cache(4096)  # by shape, which spares a call even the grid's arithmetic
def _choose(
    arch: int, dtype: torch.dtype, weight_dtype: torch.dtype, shape: torch.Size, *options: Any
) -> tuple[Spec, Grid] | None:
    """`options` are the fields of `_Parts`. If only the first is given, the kernel takes no arguments after `eps`."""
    if 0 in shape:
        return None
    parts, outer, width = _Parts(*options), [None] * (len(shape) - 1), shape[-1]
    check_size("input", width, "columns", MAX_SCALED_ROW)
    count = round_up(shape.numel() // width, 128 if parts.layout == "128x4" else 1)
    has_wide_loads = width * dtype.itemsize % 16 == 0  # narrow ones take more registers
    widest = 16384 if has_wide_loads else 8192
    block = max(next_power_of_2(width), 128 if parts.format else 1) if width <= widest else _PIECE
    tile = _NARROW_WARPS * _PER_WARP if block <= _NARROW else block
    warps = min(tile // _PER_WARP, _MOST_WARPS) if width <= block else _MOST_WARPS
    # The time of a few rows is all latency. Among many, a prefetch would only add instructions.
    is_few = parts.format == "fp8_1x128" and count <= _FEW_ROWS and _NARROW < width <= min(block, _FEW_WIDTH)

    rows = view(dtype, *outer, width)
    out = view(parts.dtype or dtype, *outer, width // 2 if parts.format in FP4_FORMATS else width)
    arguments: dict[str, Argument] = dict(
        input=rows, residual=rows if parts.adds else None, weight=view(weight_dtype, width), out=out, eps="float32"
    )
    constants: dict[str, Any] = dict(
        KIND=parts.kind,
        ACTIVATION=parts.activation,
        FORMAT=parts.format,
        SHARING=parts.block_size,
        LAYOUT=parts.layout,
        ROWS=tile // block,
        BLOCK=block,
        SHORT_INDEX=len(outer) > 1 and count < 2**31,
        FEW_ROWS=is_few,
    )
    # Even a None costs host time to pass.
    (arguments if len(options) > 1 else constants).update(_extras(parts, outer, width))
    # No barrier holds a narrow row's loads together, and ptxas spreads them out unless it is offered registers.
    settings = dict(num_warps=warps, maxnreg=128) if block <= _NARROW else dict(num_warps=warps)
    if is_few:
        settings["maxnreg"] = 64  # room for the weight beside the row
    spec = Spec("fi_core.ops.norm.kernels.norm:norm", arch, arguments, constants, settings)
    return spec, (ceil_div(count, tile // block), 1, 1)


def rmsnorm(gpu: Gpu, input: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    if chosen := _choose(gpu.card.arch, input.dtype, weight.dtype, input.shape, False):
        gpu.launch(chosen[0], chosen[1], input, None, weight, out, eps)


def fused_add_rmsnorm(gpu: Gpu, input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    if chosen := _choose(gpu.card.arch, input.dtype, weight.dtype, input.shape, True):
        gpu.launch(chosen[0], chosen[1], input, residual, weight, input, eps)


def norm(
    gpu: Gpu,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Tensor,
    scales: Tensor | None,
    scale: Tensor | None,
    scale_value: float | None,
    kind: str,
    activation: str | None,
    format: str | None,
    dtype: torch.dtype | None,
    block_size: int | None,
    layout: str | None,
) -> None:
    given = residual is not None, None if bias is None else bias.dtype, scale is not None, scale_value is not None
    options = kind, activation, format, dtype, block_size, layout
    if chosen := _choose(gpu.card.arch, input.dtype, weight.dtype, input.shape, *given, *options):
        inverse_scale = scale_value and 1 / scale_value
        gpu.launch(chosen[0], chosen[1], input, residual, weight, out, eps, scales, scale, inverse_scale, bias)
