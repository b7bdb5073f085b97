"""Products whose groups of rows each have a weight. Tile sizes, `backend` and the other tuning options are hints."""

from typing import Any

import torch
from torch import Tensor

from fi_core import public
from fi_core.cards import is_capturing
from fi_core.checks import FLOATS, FP8S, INDICES, check_integer, check_shape, check_tensor
from fi_gemm.adapters.products.operands import check_depth, check_pair, factors, groupwise, output, tiled
from fi_gemm.matmul import Prepared, run_product
from fi_gemm.quantize.value import FP4S

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, *FP8S)} | {"float4_e2m1fn": torch.uint8}
_OFF_AT_ZERO = ("num_ranks", "is_combine_fusion", "is_swap_ab")
_MASKED_FORMATS = {  # by ab_dtype, sf_dtype and sf_vec_size
    ("float4_e2m1fn", "float8_e4m3fn", 16): "nvfp4",
    ("float4_e2m1fn", "float8_e8m0fnu", 32): "mxfp4",
    ("float8_e4m3fn", "float8_e8m0fnu", 32): "mxfp8",
    ("float8_e5m2", "float8_e8m0fnu", 32): "mxfp8",
}


class SegmentGEMMWrapper:
    """16-bit products over segments of rows. It needs no workspace."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self.backend = backend

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        pass

    @public
    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        """Multiply segment `i` of `x` by `weights[weight_indices[i]]`, which is `[K, N]`, or `[N, K]` if column-major.

        Rows that are in no segment are 0 in a new output.
        """
        shape, stored = check_tensor("x", x, FLOATS, 2), check_tensor("weights", weights, (x.dtype,), 3)
        check_depth(("x", "weights"), shape, stored, 2 if weight_column_major else 1)
        weights = weights if weight_column_major else weights.mT
        (rows, _), (count, width, _) = shape, weights.shape
        check_integer("batch_size", batch_size, 0)
        if seg_indptr is None:
            seg_indptr = _indptr_of(seg_lens, batch_size, x.device)
        check_shape("seg_indptr", seg_indptr, INDICES, (batch_size + 1,))
        if weight_indices is not None:
            check_shape("weight_indices", weight_indices, INDICES, (batch_size,))
        elif count < batch_size:
            raise ValueError(f"weights has {count} matrices, but without weight_indices needs {batch_size}")
        elif count > batch_size:
            weights = weights[:batch_size]
        out = x.new_zeros(rows, width) if out is None else out
        check_shape("out", out, FLOATS, (rows, width))
        return run_product(x, Prepared(weights, weights.shape), out, indptr=seg_indptr, weight_ids=weight_indices)

    forward = run


def _indptr_of(seg_lens: Tensor | None, batch_size: int, device: torch.device) -> Tensor:
    if seg_lens is None:
        raise ValueError("seg_lens and seg_indptr are None, but one of them must be given")
    check_shape("seg_lens", seg_lens, INDICES, (batch_size,))
    if seg_lens.device != device and is_capturing():
        raise ValueError(f"seg_lens is on {seg_lens.device}, but in a CUDA graph must be on {device}")
    return torch.nn.functional.pad(seg_lens.cumsum(0), (1, 0)).to(device, non_blocking=seg_lens.is_cpu)


@public
def group_gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "trtllm",
    segment_alignment: int = 1,
) -> Tensor:
    """`gemm_fp8_nt_groupwise` of rows `m_indptr[i]:m_indptr[i + 1]` of `a` with `b[i]`."""
    _, rows, width = _check_groups(a, FP8S, b, FP8S, m_indptr)
    x, weights = groupwise(a, b, a_scale, b_scale, scale_granularity_mnk, scale_major_mode)
    return run_product(x, weights, output(out, out_dtype, (rows, width), a), indptr=m_indptr)


@public
def group_gemm_mxfp8_mxfp4_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    mma_sm: int = 1,
    tile_m: int = 128,
    tile_n: int = 128,
    tile_k: int = 128,
    swap_ab: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Groups of MXFP8 rows by MXFP4 weights. Group `i` has its scales from row `(m_indptr[i] + 127 i) // 128 * 128`."""
    groups, rows, width = _check_groups(a, FP8S, b, FP4S, m_indptr)
    x, weights = _tiled_groups(a, a_scale, "mxfp8", groups), tiled(("b", "b_scale"), b, b_scale, "mxfp4")
    return run_product(x, weights, output(out, out_dtype, (rows, width), a), indptr=m_indptr)


group_gemm_mxfp4_nt_groupwise = group_gemm_mxfp8_mxfp4_nt_groupwise


@public
def group_gemm_nvfp4_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    alpha: Tensor | None = None,
    tile_m: int = 128,
    tile_n: int = 128,
    tile_k: int = 128,
    swap_ab: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`group_gemm_mxfp8_mxfp4_nt_groupwise` with both operands in NVFP4, and group `i` times `alpha[i]`."""
    groups, rows, width = _check_groups(a, FP4S, b, FP4S, m_indptr)
    factor = None if alpha is None else factors("alpha", alpha, groups, 1)
    x = _tiled_groups(a, a_scale, "nvfp4", groups)
    weights = tiled(("b", "b_scale"), b, b_scale, "nvfp4", factor=factor)
    return run_product(x, weights, output(out, out_dtype, (rows, width), a), indptr=m_indptr)


def _check_groups(
    a: Tensor, a_dtypes: tuple[torch.dtype, ...], b: Tensor, b_dtypes: tuple[torch.dtype, ...], m_indptr: Tensor
) -> tuple[int, int, int]:
    """Returns the number of groups, and the rows and columns of the output."""
    a_shape, b_shape = check_tensor("a", a, a_dtypes, 2), check_tensor("b", b, b_dtypes, 3)
    check_depth(("a", "b"), a_shape, b_shape, 2, 1 if a_dtypes == b_dtypes else 2)
    check_shape("m_indptr", m_indptr, INDICES, (b_shape[0] + 1,))
    return b_shape[0], a_shape[0], b_shape[1]


def _tiled_groups(a: Tensor, a_scale: Tensor, format: str, groups: int) -> Prepared:
    """Callers may keep more whole tiles of scales than the groups can reach."""
    rows = (a.shape[0] + 127 * groups) // 128 * 128
    if isinstance(a_scale, Tensor) and a_scale.ndim == 2 and a_scale.shape[0] > rows:
        a_scale = a_scale[:rows]
    return tiled(("a", "a_scale"), a, a_scale, format, "128x4_groups", rows=rows)


@public
def batch_deepgemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    masked_m: Tensor,
    expected_m: int,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "deepgemm",
) -> Tensor:
    """`gemm_fp8_nt_groupwise` in mode "K" of `a[i, :masked_m[i]]` with `b[i]`. Other rows are not written."""
    (groups, rows, _), (_, width, _) = check_pair(("a", "b"), a, b, FP8S, 3, 2)
    check_shape("masked_m", masked_m, INDICES, (groups,))
    x, weights = groupwise(a, b, a_scale, b_scale, scale_granularity_mnk, "K")
    return run_product(x, weights, output(out, out_dtype, (groups, rows, width), a), counts=masked_m)


@public
def grouped_gemm_nt_masked(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    sm_count: int | None = None,
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    mma_tiler_mn: tuple[int, int] | None = None,
    cluster_shape_mn: tuple[int, int] | None = None,
    **kwargs: Any,
) -> None:
    """Write the first `masked_m[i]` rows of `alpha[i] * lhs[:, :, i] @ rhs[:, :, i].T` to `out[:, :, i]`.

    Each operand is its data, with the group axis last, and its scales, in the layout 128x4 for each group.
    """
    for name, value in kwargs.items():
        if value is not None and not (name in _OFF_AT_ZERO and value == 0):
            raise NotImplementedError(f"{name} is given, but fused activations and combines are not implemented")
    if (kinds := (ab_dtype, sf_dtype, sf_vec_size)) not in _MASKED_FORMATS:
        allowed = " or ".join(map(str, _MASKED_FORMATS))
        raise ValueError(f"ab_dtype, sf_dtype and sf_vec_size are {kinds}, but must be {allowed}")
    if _DTYPES.get(c_dtype) not in FLOATS:
        error = NotImplementedError if c_dtype in _DTYPES else ValueError
        raise error(f"c_dtype is {c_dtype!r}, but must be 'bfloat16', 'float16' or 'float32'")

    (a, a_scales), (b, b_scales) = _group_first("lhs", lhs, ab_dtype), _group_first("rhs", rhs, ab_dtype)
    groups, rows, depth = a.shape
    if b.shape[::2] != (groups, depth):
        raise ValueError(f"rhs[0] has shape {tuple(rhs[0].shape)}, but needs (N, {depth}, {groups}) to match lhs[0]")
    check_shape("out", out, (_DTYPES[c_dtype],), (rows, b.shape[1], groups))
    check_shape("masked_m", masked_m, INDICES, (groups,))
    if alpha is not None:
        check_tensor("alpha", alpha, FLOATS)
        if alpha_dtype is not None and _DTYPES.get(alpha_dtype) is not alpha.dtype:
            raise ValueError(f"alpha_dtype is {alpha_dtype!r}, but alpha has dtype {alpha.dtype}")
        alpha = factors("alpha", alpha.float(), groups, 1)
    x = tiled(("lhs[0]", "lhs[1]"), a, a_scales, _MASKED_FORMATS[kinds])
    weights = tiled(("rhs[0]", "rhs[1]"), b, b_scales, _MASKED_FORMATS[kinds], factor=alpha)
    run_product(x, weights, out.permute(2, 0, 1), counts=masked_m)


def _group_first(name: str, operand: tuple[Tensor, Tensor], ab_dtype: str) -> tuple[Tensor, Tensor]:
    """Views in the order of memory. Scales with other than six axes are taken to be in that order already."""
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise TypeError(f"{name} is a {type(operand).__name__}, but must be a pair of data and scales")
    (data, scales), dtype = operand, _DTYPES[ab_dtype]
    check_tensor(f"{name}[0]", data, (*(FP4S if dtype is torch.uint8 else (dtype, torch.uint8)), torch.int8), 3)
    if isinstance(scales, Tensor) and scales.ndim == 6:
        scales = scales.permute(5, 2, 4, 0, 1, 3)
    return data.permute(2, 0, 1).view(dtype), scales
