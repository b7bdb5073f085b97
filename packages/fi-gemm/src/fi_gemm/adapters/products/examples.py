"""Example calls of FlashInfer's products."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_core.examples import Bound, Example, Inputs
from fi_core.formats import tile_scales
from fi_gemm.adapters.products import dense, grouped
from fi_gemm.matmul.examples import quantized

_M, _N, _K, _GROUPS = 7, 192, 256, 2
_INDPTR = 0, 4, _M
_Operands = tuple[Tensor, Tensor, Tensor, Tensor]  # a, b and their scales


def _fp8(make: Inputs, *shape: int) -> Tensor:
    return make.normal(*shape, dtype=torch.float8_e4m3fn)


def _factors(make: Inputs, count: int = 1) -> Tensor:
    return make.normal(count, dtype=torch.float32).abs()


def _scaled(make: Inputs, format: str, *shape: int) -> tuple[Tensor, Tensor]:
    """Data and scales, which are tiled if they are bytes."""
    value = quantized(make, format, *shape)
    assert value.scales is not None
    return value.data, tile_scales(value.scales, "linear" if format.startswith("fp8") else "128x4")


def _block_scaled(make: Inputs, a_groups: tuple[int, ...] = (), b_groups: tuple[int, ...] = ()) -> _Operands:
    a, a_scale = _scaled(make, "fp8_1x128", *a_groups, _M, _K)
    b, b_scale = _scaled(make, "fp8_128x128", *b_groups, _N, _K)
    return a, b, a_scale, b_scale


def _tiled_groups(make: Inputs, a_format: str, b_format: str) -> tuple[*_Operands, Tensor]:
    a, a_scale = _scaled(make, a_format, 128 * _GROUPS, _K)
    b, b_scale = _scaled(make, b_format, _GROUPS, _N, _K)
    return a[:_M], b, a_scale, b_scale, make.indices(_INDPTR)


def _router(make: Inputs) -> Bound:
    out = make.normal(_M, _N, dtype=torch.float32)
    return partial(dense.mm_M1_16_K7168_N256, make.normal(_M, _K // 2), make.normal(_N, _K // 2).T, out)


def _bmm_fp8(make: Inputs) -> Bound:
    a, b = _fp8(make, _GROUPS, _M, _K), _fp8(make, _GROUPS, _N, _K)
    return partial(dense.bmm_fp8, a, b.mT, _factors(make), _factors(make), torch.bfloat16)


def _blockscale(make: Inputs) -> Bound:
    weight, scales = _scaled(make, "fp8_128x128", _N, _K)
    return partial(dense.fp8_blockscale_gemm_sm90, make.normal(_M, _K), weight, None, scales)


def _mm_mxfp8(make: Inputs) -> Bound:
    (a, a_scales), (b, b_scales) = (_scaled(make, "mxfp8", rows, _K) for rows in (_M, _N))
    return partial(dense.mm_mxfp8, a, b.T, a_scales.flatten(), b_scales.flatten())


def _bmm_mxfp8(make: Inputs) -> Bound:
    (a, a_scales), (b, b_scales) = (_scaled(make, "mxfp8", _GROUPS * rows, _K) for rows in (_M, _N))
    a, b = a.view(_GROUPS, _M, _K), b.view(_GROUPS, _N, _K)
    return partial(dense.bmm_mxfp8, a, b.mT, a_scales.flatten(), b_scales.flatten(), torch.bfloat16)


def _mm_fp4(make: Inputs) -> Bound:
    (a, a_scales), (b, b_scales) = (_scaled(make, "nvfp4", rows, _K) for rows in (_M, _N))
    return partial(dense.mm_fp4, a, b.T, a_scales, b_scales.T, _factors(make))


def _segments(make: Inputs) -> Bound:
    run, weights = grouped.SegmentGEMMWrapper(make.indices([])).run, make.normal(_GROUPS, _N, _K)
    tables = {"seg_lens": make.indices([4, 0, 3]).long(), "weight_indices": make.indices([1, 1, 0]).long()}
    return partial(run, make.normal(_M, _K), weights, 3, True, **tables)


def _group_fp8(make: Inputs) -> Bound:
    operands = _block_scaled(make, b_groups=(_GROUPS,))
    return partial(grouped.group_gemm_fp8_nt_groupwise, *operands, make.indices(_INDPTR), scale_major_mode="K")


def _batch_deepgemm(make: Inputs) -> Bound:
    operands, out = _block_scaled(make, (_GROUPS,), (_GROUPS,)), make.normal(_GROUPS, _M, _N)
    return partial(grouped.batch_deepgemm_fp8_nt_groupwise, *operands, make.indices([_M, 2]), 4, out=out)


def _masked(make: Inputs) -> Bound:
    def group_last(rows: int) -> tuple[Tensor, Tensor]:
        data, scales = _scaled(make, "nvfp4", _GROUPS, rows, _K)
        return data.permute(1, 2, 0), scales.view(_GROUPS, -1, _K // 64, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)

    tensors = group_last(_M), group_last(_N), make.normal(_GROUPS, _M, _N).permute(1, 2, 0), make.indices([_M, 2])
    kinds: dict[str, Any] = {
        "ab_dtype": "float4_e2m1fn",
        "sf_dtype": "float8_e4m3fn",
        "c_dtype": "bfloat16",
        "sf_vec_size": 16,
    }
    return partial(grouped.grouped_gemm_nt_masked, *tensors, **kinds, alpha=_factors(make, _GROUPS))


EXAMPLES: dict[str, Example] = {
    "mm_bf16": lambda make: partial(dense.mm_bf16, make.normal(_M, _K), make.normal(_N, _K).T, make.normal(_N)),
    "bmm_bf16": lambda make: partial(dense.bmm_bf16, make.normal(_GROUPS, _M, _K), make.normal(_GROUPS, _N, _K).mT),
    "tinygemm_bf16": lambda make: partial(
        dense.tinygemm_bf16, make.normal(_M, _K), make.normal(_N, _K), make.normal(_M, _N), make.normal(_N)
    ),
    "mm_M1_16_K7168_N256": _router,
    "mm_fp8": lambda make: partial(dense.mm_fp8, _fp8(make, _M, _K), _fp8(make, _K // 128, _N, 128), _factors(make)),
    "bmm_fp8": _bmm_fp8,
    "fp8_blockscale_gemm_sm90": _blockscale,
    "gemm_fp8_nt_groupwise": lambda make: partial(dense.gemm_fp8_nt_groupwise, *_block_scaled(make), "K"),
    "mm_mxfp8": _mm_mxfp8,
    "bmm_mxfp8": _bmm_mxfp8,
    "mm_fp4": _mm_fp4,
    "SegmentGEMMWrapper": _segments,
    "group_gemm_fp8_nt_groupwise": _group_fp8,
    "group_gemm_mxfp8_mxfp4_nt_groupwise": lambda make: partial(
        grouped.group_gemm_mxfp8_mxfp4_nt_groupwise, *_tiled_groups(make, "mxfp8", "mxfp4")
    ),
    "group_gemm_nvfp4_nt_groupwise": lambda make: partial(
        grouped.group_gemm_nvfp4_nt_groupwise, *_tiled_groups(make, "nvfp4", "nvfp4"), _factors(make, _GROUPS)
    ),
    "batch_deepgemm_fp8_nt_groupwise": _batch_deepgemm,
    "grouped_gemm_nt_masked": _masked,
}
