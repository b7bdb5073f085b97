"""The operators. The two plain norms have their own, which cost less host time and have canonical definitions."""

import torch
from torch import Tensor

from fi_core.checks import FLOATS, check_shape, check_tensor
from fi_core.operator import Operator
from fi_core.ops.norm import launch, reference

rmsnorm = Operator("rmsnorm", reference=reference.rmsnorm, launcher=launch.rmsnorm, writes=["out"])
fused_add_rmsnorm = Operator(
    "fused_add_rmsnorm",
    reference=reference.fused_add_rmsnorm,
    launcher=launch.fused_add_rmsnorm,
    writes=["input", "residual"],
)
_norm = Operator("norm", reference=reference.norm, launcher=launch.norm, writes=["out", "scales"])
_add_norm = Operator("add_norm", reference=reference.norm, launcher=launch.norm, writes=["out", "scales", "residual"])


def check_inputs(input: Tensor, weight: Tensor, weight_name: str = "weight") -> torch.Size:
    shape = check_tensor("input", input, FLOATS, 2, 3)
    check_shape(weight_name, weight, FLOATS, (shape[-1],))
    return shape


def check_inputs_with_residual(input: Tensor, residual: Tensor, weight: Tensor) -> torch.Size:
    shape = check_inputs(input, weight)
    check_shape("residual", residual, (input.dtype,), shape)
    return shape


def norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    out: Tensor,
    *,
    kind: str = "rms",
    bias: Tensor | None = None,
    activation: str | None = None,
    format: str | None = None,
    scale: Tensor | None = None,
    scale_value: float | None = None,
    scales: Tensor | None = None,
    block_size: int | None = None,
    is_tiled: bool = False,
) -> None:
    """Any norm, of checked arguments. `kind` is "rms", "gemma" or "layer", and `activation` may be "silu"."""
    dtype = out.dtype if format else None
    layout = None if scales is None else "128x4" if is_tiled else "linear"
    options = kind, activation, format, dtype, block_size, layout
    operator = _norm if residual is None else _add_norm
    operator(input, residual, weight, bias, eps, out, scales, scale, scale_value, *options)
