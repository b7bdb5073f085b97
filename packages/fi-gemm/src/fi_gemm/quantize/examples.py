"""Example calls of the quantisers and the rearrangements. They share kernels wherever they can."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_core.examples import Bound, Example, Inputs
from fi_core.formats import quantize_blocks, tile_scales
from fi_gemm.adapters import quantizers, rearrangements
from fi_gemm.quantize import Quantized, dequantize, quantize


def _scale(make: Inputs, value: float = 500.0, count: int = 1) -> Tensor:
    return torch.full((count,), value, dtype=torch.float32, device=make.device)


def _stored(make: Inputs, format: str, layout: str = "linear", rows: int = 7) -> tuple[Tensor, Tensor]:
    data, scales = quantize_blocks(Inputs("cpu").normal(rows, 512), format)
    assert scales is not None
    return data.to(make.device), tile_scales(scales, layout).to(make.device)


def _of_rows(function: Callable[..., Any], *rest: object) -> Example:
    return lambda make: partial(function, make.normal(7, 4096), *rest)


def _with_scale(function: Callable[..., Any], value: float = 500.0) -> Example:
    return lambda make: partial(function, make.normal(7, 4096), _scale(make, value))


def _of_weight(function: Callable[..., Any], *rest: object) -> Example:
    return lambda make: partial(function, _stored(make, "mxfp4", rows=64)[0], *rest)


def _of_scales(function: Callable[..., Any], *rest: object) -> Example:
    return lambda make: partial(function, _stored(make, "nvfp4", rows=64)[1], *rest)


def _dequantize(make: Inputs) -> Bound:
    return partial(dequantize, Quantized("fp8_1x128", *_stored(make, "fp8_1x128")))


def _mxfp4_dequantize(make: Inputs) -> Bound:
    return partial(quantizers.mxfp4_dequantize, *_stored(make, "mxfp4", "128x4"))


def _kv_dequantize(make: Inputs) -> Bound:
    return partial(quantizers.nvfp4_kv_dequantize, *_stored(make, "nvfp4"), _scale(make, 0.25))


def _experts(make: Inputs) -> Bound:
    # In fp32, since a reference that is given wider inputs would not round the gate's result to 16 bits.
    a = make.normal(3, 4, 128, dtype=torch.float32)
    function = quantizers.silu_and_mul_scaled_nvfp4_experts_quantize
    return partial(function, a, make.indices([4, 0, 2]), _scale(make, count=3))


EXAMPLES: dict[str, Example] = {
    "quantise to FP8 blocks": _of_rows(quantize, "fp8_1x128"),
    "dequantise FP8 blocks": _dequantize,
    "fp4_quantize": _with_scale(quantizers.fp4_quantize),
    "nvfp4_quantize": _with_scale(quantizers.nvfp4_quantize),
    "mxfp4_quantize": _of_rows(quantizers.mxfp4_quantize),
    "mxfp4_dequantize": _mxfp4_dequantize,
    "mxfp8_quantize": _of_rows(quantizers.mxfp8_quantize),
    "nvfp4_kv_quantize": _with_scale(quantizers.nvfp4_kv_quantize, 0.002),
    "nvfp4_kv_dequantize": _kv_dequantize,
    "gate and quantise experts' rows": _experts,
    "block_scale_interleave": _of_scales(rearrangements.block_scale_interleave),
    "shuffle_matrix_sf_a": _of_scales(rearrangements.shuffle_matrix_sf_a, 128),
    "shuffle_matrix_a": _of_weight(rearrangements.shuffle_matrix_a, 128),
    "reorder_rows_for_gated_act_gemm": _of_weight(rearrangements.reorder_rows_for_gated_act_gemm),
    "convert_to_block_layout": _of_weight(rearrangements.convert_to_block_layout, 128),
    "prepare_low_latency_gemm_weights": _of_weight(rearrangements.prepare_low_latency_gemm_weights, {}),
}
