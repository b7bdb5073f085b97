from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs

_ROWS, _WIDTH = 7, 4096
_FP4_WIDTH = 96  # FP4 codes are compared exactly, so few values keep clear of ties


def _tensors(make: Inputs, adds: bool, width: int = _WIDTH) -> list[torch.Tensor]:
    return [*(make.normal(_ROWS, width) for _ in range(1 + adds)), make.normal(width)]


def _plain(function: Callable[..., Any], adds: bool = False) -> Example:
    return lambda make: partial(function, *_tensors(make, adds))


def _layernorm(make: Inputs) -> Bound:
    weight, bias = (make.normal(_WIDTH, dtype=torch.float32) for _ in range(2))
    return partial(ops.layernorm, make.normal(_ROWS, _WIDTH), weight, bias)


def _fp8(make: Inputs, adds: bool) -> Bound:
    out = torch.zeros(_ROWS, _WIDTH, dtype=torch.float8_e4m3fn, device=make.device)
    function: Callable[..., Any] = ops.fused_add_rmsnorm_quant if adds else ops.rmsnorm_quant
    return partial(function, out, *_tensors(make, adds), torch.full((1,), 0.05, device=make.device))


def _fp8_blocks(make: Inputs) -> Bound:
    input, residual, weight = _tensors(make, adds=True)
    return partial(ops.rmsnorm_fp8_blocks, input, weight, residual=residual)


def _fp4(make: Inputs, adds: bool, **options: Any) -> Bound:
    data = torch.zeros(_ROWS, _FP4_WIDTH // 2, dtype=torch.uint8, device=make.device)
    function: Callable[..., Any] = ops.add_rmsnorm_fp4quant if adds else ops.rmsnorm_fp4quant
    return partial(function, *_tensors(make, adds, _FP4_WIDTH), data, **options)


EXAMPLES: dict[str, Example] = {
    "RMS norm": _plain(ops.rmsnorm),
    "add and RMS norm": _plain(ops.fused_add_rmsnorm, adds=True),
    "Gemma norm": _plain(ops.gemma_rmsnorm),
    "add and Gemma norm": _plain(ops.gemma_fused_add_rmsnorm, adds=True),
    "LayerNorm": _layernorm,
    "norm and SiLU": _plain(ops.fused_rmsnorm_silu),
    "norm to FP8": partial(_fp8, adds=False),
    "add and norm to FP8": partial(_fp8, adds=True),
    "add and norm to FP8 blocks": _fp8_blocks,
    "norm to MXFP4": partial(_fp4, adds=False, block_size=32),
    "add and norm to NVFP4": partial(_fp4, adds=True, is_sf_swizzled_layout=True),
}
