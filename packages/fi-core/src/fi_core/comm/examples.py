"""Example calls of a process that is alone. Each has a norm, since a bare collective has no kernel to check."""

from functools import partial
from typing import Any

import torch

from fi_core.comm import AllReduceFusionPattern as Pattern
from fi_core.comm import allreduce_fusion, create_allreduce_fusion_workspace
from fi_core.examples import Bound, Example, Inputs

_ROWS = 7


def _fused(make: Inputs, pattern: int, width: int = 4096, **options: Any) -> Bound:
    input, residual, weight = make.normal(_ROWS, width), make.normal(_ROWS, width), make.normal(width)
    workspace = create_allreduce_fusion_workspace(world_size=1)
    tensors = dict(residual_in=residual, residual_out=residual, rms_gamma=weight)
    return partial(allreduce_fusion, input, workspace, pattern, **tensors, **options)  # type: ignore[arg-type]


def _fp8(make: Inputs) -> Bound:
    scale = torch.full((1,), 0.05, device=make.device)
    return _fused(make, Pattern.kARResidualRMSNormFP8Quant, scale_factor=scale, fp32_acc=True)


def _fp4(make: Inputs) -> Bound:
    outputs = dict(quant_out=(_ROWS, 48), scale_out=(128, 8))  # codes are compared exactly, so few keep clear of ties
    options = {name: torch.zeros(shape, dtype=torch.uint8, device=make.device) for name, shape in outputs.items()}
    scale = torch.full((1,), 64.0, device=make.device)
    return _fused(make, Pattern.kARResidualRMSNormFP4Quant, 96, scale_factor=scale, **options)


EXAMPLES: dict[str, Example] = {
    "all-reduce and norm": partial(_fused, pattern=Pattern.kARResidualRMSNorm),
    "all-reduce and norm to FP8": _fp8,
    "all-reduce and norm to NVFP4": _fp4,
}
