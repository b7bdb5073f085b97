"""RMS norm, alone or after a residual add."""

import torch

from fi_core.api import public
from fi_core.checks import FLOATS, check_or_allocate, check_shape, check_tensor
from fi_core.operator import Operator
from fi_core.ops.norm import launch, reference

__all__ = ["fused_add_rmsnorm", "rmsnorm"]

_rmsnorm = Operator("rmsnorm", reference=reference.rmsnorm, launcher=launch.rmsnorm, writes=["out"])
_fused_add_rmsnorm = Operator(
    "fused_add_rmsnorm",
    reference=reference.fused_add_rmsnorm,
    launcher=launch.fused_add_rmsnorm,
    writes=["input", "residual"],
)


@public
def rmsnorm(
    input: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
    enable_pdl: bool | None = None,
) -> torch.Tensor:
    """Return `input * rsqrt(mean(input ** 2) + eps) * weight` over the last axis of a 2-D or 3-D input."""
    shape = check_tensor("input", input, FLOATS, 2, 3)
    check_shape("weight", weight, FLOATS, (shape[-1],))
    out = check_or_allocate("out", out, input.dtype, shape, input)
    _rmsnorm(input, weight, eps, out)
    return out


@public
def fused_add_rmsnorm(
    input: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Add `input` to `residual`, and replace `input` with the RMS norm of the unrounded sum."""
    shape = check_tensor("input", input, FLOATS, 2, 3)
    check_shape("residual", residual, (input.dtype,), shape)
    check_shape("weight", weight, FLOATS, (shape[-1],))
    _fused_add_rmsnorm(input, residual, weight, eps)
