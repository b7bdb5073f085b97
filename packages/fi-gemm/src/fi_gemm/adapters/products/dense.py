"""Products with one weight, or with one for each batch. `backend` and the PDL flags are hints, except where noted."""

# ruff: noqa: N802, N803  # FlashInfer's names

import torch
from torch import Tensor

from fi_core import public
from fi_core.checks import FLOATS, FP8S, check_shape, check_tensor
from fi_core.formats import scale_shape
from fi_core.remember import once_per_shapes
from fi_core.sizes import ceil_div
from fi_gemm.adapters.products.operands import (
    BF16,
    FP32,
    check_depth,
    check_pair,
    factors,
    groupwise,
    output,
    shuffled,
    tiled,
)
from fi_gemm.matmul import Prepared, run_product
from fi_gemm.matmul.weights import as_given
from fi_gemm.quantize import quantize
from fi_gemm.quantize.value import FP4S

_BLOCK_BYTES = 128
_FP8_OR_16_BIT = (*FP8S, torch.bfloat16, torch.float16)
_QUANTIZED_AT_ONCE = 56 * 10**6  # elements, which with their scales stay under 64 MB


@public
def mm_bf16(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    pdl: bool | None = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "cudnn",
    *,
    batch_invariant: bool = False,
    tactic: int | None = None,
) -> Tensor:
    """Return `a @ b + bias`. `b` is fastest as the transposed view of an `[N, K]` weight."""
    (rows, depth), (_, width) = check_pair(("a", "b"), a, b, BF16, 2, 0)
    out = output(out, out_dtype, (rows, width), a)
    return run_product(a, Prepared(b.T, (width, depth)), out, bias, batch_invariant)


@public
def bmm_bf16(
    A: Tensor, B: Tensor, out: Tensor | None = None, out_dtype: torch.dtype = torch.bfloat16, backend: str = "cudnn"
) -> Tensor:
    """Return `A @ B`, for `[b, M, K]` and `[b, K, N]`."""
    (batch, rows, depth), (_, _, width) = check_pair(("A", "B"), A, B, BF16, 3, 1)
    return run_product(A, Prepared(B.mT, (batch, width, depth)), output(out, out_dtype, (batch, rows, width), A))


@public
def tinygemm_bf16(
    input: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None, use_pdl: bool = False
) -> None:
    """Write `input @ weight.T + bias` to `out`."""
    (rows, _), shape = check_pair(("input", "weight"), input, weight, BF16, 2, 1)
    check_shape("out", out, BF16, (rows, shape[0]))
    run_product(input, Prepared(weight, shape), out, bias)


@public
def mm_M1_16_K7168_N256(mat_a: Tensor, mat_b: Tensor, out: Tensor, launch_with_pdl: bool = True) -> None:
    """Write `mat_a @ mat_b` to an fp32 `out`. The name has the sizes of DeepSeek-V3's router, but any work."""
    (rows, depth), (_, width) = check_pair(("mat_a", "mat_b"), mat_a, mat_b, BF16, 2, 0)
    check_shape("out", out, FP32, (rows, width))
    run_product(mat_a, Prepared(mat_b.T, (width, depth)), out)


@public
def mm_fp8(
    a: Tensor,
    b: Tensor,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    backend: str = "trtllm_low_latency",
) -> Tensor:
    """Return `alpha * a @ w.T`. `b` is what `prepare_low_latency_gemm_weights(w)` returns, or `w` itself."""
    rows, depth = shape = check_tensor("a", a, FP8S, 2)
    if len(stored := check_tensor("b", b, FP8S, 2, 3)) == 2:
        check_depth(("a", "b"), shape, stored, 1)
        weight = Prepared(b, stored, "fp8")
    else:
        if depth % _BLOCK_BYTES:
            raise ValueError(f"a has rows of {depth} elements, but a 3-D b needs a multiple of {_BLOCK_BYTES}")
        check_shape("b", b, FP8S, (depth // _BLOCK_BYTES, stored[1], _BLOCK_BYTES))
        weight = shuffled("b", Prepared(b, (stored[1], depth), "fp8"))
    x = Prepared(a, shape, "fp8", factor=None if alpha is None else factors("alpha", alpha, 1))
    return run_product(x, weight, output(out, out_dtype, (rows, weight.shape[0]), a))


@public
def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "cublas",
    *,
    batch_invariant: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Return `(A @ B) * A_scale * B_scale + bias`, for `[b, M, K]` and `[b, K, N]`."""
    (batch, rows, depth), (_, _, width) = check_pair(("A", "B"), A, B, FP8S, 3, 1)
    if bias is not None:
        check_shape("bias", bias, FLOATS, (width,))
        bias = bias.expand(batch, width)
    x = Prepared(A, (batch, rows, depth), "fp8", factor=factors("A_scale", A_scale, 1))
    weights = Prepared(B.mT, (batch, width, depth), "fp8", factor=factors("B_scale", B_scale, 1, 1))
    return run_product(x, weights, output(out, dtype, (batch, rows, width), A, "dtype"), bias, batch_invariant)


@public
def fp8_blockscale_gemm_sm90(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Return `input @ weight.T` in block-scaled FP8. A 16-bit operand has no scale, and is quantised first.

    With C blocks in a row, `input_scale` is `[C, M]` or `[M, C]`, and `weight_scale` `[ceil(N / 128), C]` or `[N, C]`.
    """
    (rows, depth), (width, _) = check_pair(("input", "weight"), input, weight, _FP8_OR_16_BIT, 2, 1)
    for name, data, scales in ("input", input, input_scale), ("weight", weight, weight_scale):
        if (scales is None) == (data.dtype in FP8S):
            found, needed = ("None", "fp32 scales") if scales is None else ("given", "None")
            raise ValueError(f"{name}_scale is {found}, but {name} has dtype {data.dtype}, which needs {needed}")
    out = output(out, out_dtype, (rows, width), input)
    x = None if input_scale is None else _scaled_input(input, input_scale)
    w = as_given(quantize(weight, "fp8_128x128")) if weight_scale is None else _scaled_weight(weight, weight_scale)
    if x is not None:
        return run_product(x, w, out)
    # A loop over pieces would fix the number of rows in a compiled graph.
    if torch.compiler.is_compiling() or rows * depth <= _QUANTIZED_AT_ONCE:
        return run_product(quantize(input, "fp8_1x128"), w, out)
    step = max(_QUANTIZED_AT_ONCE // depth // 256, 1) * 256  # whole tiles
    for piece, results in zip(torch.split(input, step), torch.split(out, step), strict=True):
        run_product(quantize(piece, "fp8_1x128"), w, results)
    return out


def _scaled_input(input: Tensor, scales: Tensor) -> Prepared:
    shape = check_tensor("input_scale", scales, FP32, 2)
    rows, columns = scale_shape(input.shape, "fp8_1x128")
    padded = ceil_div(rows, 4) * 4
    # A square has both shapes. It is `[C, M]` only with the strides that FlashInfer asks of that.
    if shape == (rows, columns) and (rows != columns or scales.stride() != (padded, 1)):
        return Prepared(input, input.shape, "fp8_1x128", scales)
    if shape == (columns, rows) or shape == (columns, padded):
        return Prepared(input, input.shape, "fp8_1x128", (scales if shape[1] == rows else scales[:, :rows]).T)
    raise ValueError(f"input_scale has shape {tuple(shape)}, but needs {(columns, rows)} or {(rows, columns)}")


def _scaled_weight(weight: Tensor, scales: Tensor) -> Prepared:
    return Prepared(weight, weight.shape, _weight_format((), weight, scales), scales)


@once_per_shapes
def _weight_format(_: tuple[()], weight: Tensor, scales: Tensor) -> str:
    found, shape = check_tensor("weight_scale", scales, FP32, 2), weight.shape
    by_block, by_row = scale_shape(shape, "fp8_128x128"), scale_shape(shape, "fp8_1x128")
    if found != by_block and found != by_row:
        raise ValueError(f"weight_scale has shape {tuple(found)}, but needs {by_block} or {by_row}")
    return "fp8_128x128" if found == by_block else "fp8_1x128"


@public
def gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str | None = None,
    mma_sm: int = 1,
    scale_granularity_mnk: tuple[int, int, int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "cutlass",
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `a @ b.T` with fp32 block scales, whose last axis is K in mode "K" and their first in mode "MN"."""
    if backend == "trtllm":
        raise NotImplementedError("backend is 'trtllm', whose layout of scales is not implemented")
    (rows, _), (width, _) = check_pair(("a", "b"), a, b, FP8S, 2, 1)
    mode = scale_major_mode or ("K" if backend == "cutile" else None)
    x, weight = groupwise(a, b, a_scale, b_scale, scale_granularity_mnk, mode)
    return run_product(x, weight, output(out, out_dtype, (rows, width), a), None, batch_invariant)


@public
def mm_mxfp8(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `a @ b` in MXFP8, with flat tiled scales. With `backend="trtllm"`, `b` and its scales are shuffled."""
    (rows, _), (_, width) = check_pair(("a", "b"), a, b, FP8S, 2, 0)
    for name, scales in ("a_descale", a_descale), ("b_descale", b_descale):
        if isinstance(scales, Tensor) and scales.ndim != 1:
            raise ValueError(f"{name} has shape {tuple(scales.shape)}, but needs 1 dimension, in a tiled layout")
    x = tiled(("a", "a_descale"), a, a_descale, "mxfp8", "8x4" if use_8x4_sf_layout else "128x4")
    weight = _weight_for(backend, b, b_descale, "mxfp8")
    return run_product(x, weight, output(out, out_dtype, (rows, width), a), None, batch_invariant)


@public
def bmm_mxfp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: torch.dtype,
    out: Tensor | None = None,
    backend: str = "auto",
    out_scale: Tensor | None = None,
) -> Tensor:
    """Return `A @ B` in MXFP8, with the scales that `mxfp8_quantize` gives `[b, M, K]` and the `[b, N, K]` weight."""
    if out_scale is not None:
        raise NotImplementedError("out_scale is given, but quantised outputs are not implemented")
    (batch, rows, _), (_, _, width) = check_pair(("A", "B"), A, B, FP8S, 3, 1)
    x = tiled(("A", "A_scale"), A, A_scale, "mxfp8", rows=batch * rows)
    weights = tiled(("B", "B_scale"), B.mT, B_scale, "mxfp8", rows=batch * width)
    return run_product(x, weights, output(out, dtype, (batch, rows, width), A, "dtype"))


@public
def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `alpha * a @ b` in NVFP4 or MXFP4. `b` and `b_descale` are `.T` of the weight and of its 128x4 scales.

    `backend="trtllm"` means that both are shuffled.
    """
    format, block = ("nvfp4", 16) if use_nvfp4 else ("mxfp4", 32)
    if block_size != block:
        raise ValueError(f"block_size is {block_size}, but must be {block} with use_nvfp4={use_nvfp4}")
    (rows, _), (_, width) = check_pair(("a", "b"), a, b, FP4S, 2, 0)
    factor = None if alpha is None else factors("alpha", alpha, 1)
    x = tiled(("a", "a_descale"), a, a_descale, format, "8x4" if use_8x4_sf_layout else "128x4", factor)
    scales = b_descale
    if isinstance(b_descale, Tensor) and b_descale.ndim == 2 and not (scales := b_descale.T).is_contiguous():
        raise ValueError(f"b_descale has strides {b_descale.stride()}, but must be .T of contiguous 128x4 scales")
    weight = _weight_for(backend, b, scales, format)
    return run_product(x, weight, output(out, out_dtype, (rows, width), a), None, batch_invariant)


def _weight_for(backend: str, b: Tensor, b_descale: Tensor, format: str) -> Prepared:
    weight = tiled(("b", "b_descale"), b.T, b_descale, format)
    return shuffled("b", weight) if backend == "trtllm" else weight
