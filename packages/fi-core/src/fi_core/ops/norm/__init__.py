"""RMS norm and LayerNorm, alone or after a residual add. quantized.py has those that write FP8 or FP4."""

from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate
from fi_core.ops.norm.operators import check_inputs, check_inputs_with_residual, norm
from fi_core.ops.norm.operators import fused_add_rmsnorm as _fused_add_rmsnorm
from fi_core.ops.norm.operators import rmsnorm as _rmsnorm
from fi_core.ops.norm.quantized import (
    add_rmsnorm_fp4quant,
    fused_add_rmsnorm_quant,
    fused_rmsnorm_silu,
    rmsnorm_fp4quant,
    rmsnorm_fp8_blocks,
    rmsnorm_quant,
)

__all__ = [
    "add_rmsnorm_fp4quant",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_rmsnorm_silu",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_fp8_blocks",
    "rmsnorm_quant",
]


@public
def rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """Return `input * rsqrt(mean(input ** 2) + eps) * weight` over the last axis of a 2-D or 3-D input."""
    shape = check_tensor("input", input, FLOATS, 2, 3)  # not through check_inputs, to save its call
    check_shape("weight", weight, FLOATS, (shape[-1],))
    out = check_or_allocate("out", out, input.dtype, shape, input)
    _rmsnorm(input, weight, eps, out)
    return out


@public
def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Add `input` to `residual`, and replace `input` with the RMS norm of the unrounded sum."""
    shape = check_tensor("input", input, FLOATS, 2, 3)
    check_shape("residual", residual, (input.dtype,), shape)
    check_shape("weight", weight, FLOATS, (shape[-1],))
    _fused_add_rmsnorm(input, residual, weight, eps)


@public
def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `rmsnorm`, scaled by `1 + weight`."""
    shape = check_inputs(input, weight)
    out = check_or_allocate("out", out, input.dtype, shape, input)
    norm(input, None, weight, eps, out, kind="gemma")
    return out


@public
def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """As `fused_add_rmsnorm`, scaled by `1 + weight`."""
    check_inputs_with_residual(input, residual, weight)
    norm(input, residual, weight, eps, input, kind="gemma")


@public
def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    """Return LayerNorm over the last axis, with the weight `gemma` and the bias `beta`."""
    shape = check_inputs(input, gemma, "gemma")
    check_shape("beta", beta, FLOATS, (shape[-1],))
    out = allocate(input, shape, input.dtype)
    norm(input, None, gemma, eps, out, kind="layer", bias=beta)
    return out
