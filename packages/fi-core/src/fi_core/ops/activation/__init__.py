"""Gated activations."""

import torch

from fi_core.api import public
from fi_core.checks import FLOATS, check_or_allocate, check_tensor
from fi_core.operator import Operator
from fi_core.ops.activation import launch, reference

__all__ = ["silu_and_mul"]

_silu_and_mul = Operator("silu_and_mul", reference=reference.silu_and_mul, launcher=launch.silu_and_mul, writes=["out"])


@public
def silu_and_mul(input: torch.Tensor, out: torch.Tensor | None = None, enable_pdl: bool | None = None) -> torch.Tensor:
    """Return `silu(input[..., :d]) * input[..., d:]` for an input shaped `[..., 2 * d]`."""
    *rows, both = check_tensor("input", input, FLOATS, 1, 2, 3, 4, 5, 6)
    if both % 2:
        raise ValueError(f"input has shape {tuple(input.shape)}, but needs an even last dimension")
    out = check_or_allocate("out", out, input.dtype, (*rows, both // 2), input)
    _silu_and_mul(input, out)
    return out
