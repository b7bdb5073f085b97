"""Dense, batched and grouped products of activations and weights, plain or quantised."""

import math

import torch
from torch import Tensor

from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_or_allocate, check_shape, check_tensor
from fi_core.formats import FORMATS, linear_scales
from fi_core.memory import allocate
from fi_gemm.matmul import launch, reference
from fi_gemm.matmul.piece import GATED, MULTIPLIED_AS_FP8
from fi_gemm.matmul.weights import Prepared, as_given, prepare
from fi_gemm.quantize import Quantized, check_float_dtype

__all__ = ["Prepared", "grouped_linear", "linear", "prepare"]

# One launcher serves both. Groups that are read on the device may leave rows alone, so their reference reads `out`.
_matmul = Operator("matmul", reference=reference.matmul, launcher=launch.matmul, writes=["out"])
_grouped_matmul = Operator("grouped_matmul", reference=reference.grouped_matmul, launcher=launch.matmul, writes=["out"])


@public
def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized | Prepared,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Return `y = x @ weight.T + bias`, for `x` shaped `[.., K]` and a weight shaped `[N, K]`.

    With `activation`, which is "silu", "gelu" or "gelu_tanh", return `activation(y[..., :N/2]) * y[..., N/2:]`.
    """
    weight, data, shape = _check_operands(x, "weight", weight, 2)
    width, dtype = _check_finish(x, weight, activation, out, out_dtype)
    if len(shape) == 2:
        out = check_or_allocate("out", out, dtype, (shape[0], width), data)
        return run_product(x, weight, out, bias, batch_invariant, activation)

    *outer, _ = shape
    out = check_or_allocate("out", out, dtype, (*outer, width), data)
    rows, is_dense = math.prod(outer), out.is_contiguous()
    flat = out.view(rows, width) if is_dense else allocate(out, (rows, width), dtype)
    run_product(_as_rows(x), weight, flat, bias, batch_invariant, activation)
    return out if is_dense else out.copy_(flat.view(out.shape))


@public
def grouped_linear(
    x: Tensor | Quantized,
    weights: Tensor | Quantized | Prepared,
    bias: Tensor | None = None,
    *,
    indptr: Tensor | None = None,
    counts: Tensor | None = None,
    weight_ids: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`linear` for groups of rows. Group `g` uses `weights[weight_ids[g]]`, or else `weights[g]`, and that bias.

    It owns `x[indptr[g]:indptr[g + 1]]` of a 2-D `x`, or `x[g, :counts[g]]` of a 3-D one. Other rows of `out` are kept.
    """
    weights, data, shape = _check_operands(x, "weights", weights, 3)
    width, dtype = _check_finish(x, weights, activation, out, out_dtype)
    groups = _count_groups(shape, indptr, counts)
    if weight_ids is not None:
        check_shape("weight_ids", weight_ids, INDICES, (groups,))
    elif weights.shape[0] != groups:
        raise ValueError(f"weights has shape {tuple(weights.shape)}, but without weight_ids needs {groups} matrices")
    *outer, _ = shape
    out = check_or_allocate("out", out, dtype, (*outer, width), data)
    return run_product(x, weights, out, bias, batch_invariant, activation, indptr, counts, weight_ids)


def run_product(
    x: Tensor | Quantized | Prepared,
    weight: Prepared,
    out: Tensor,
    bias: Tensor | None = None,
    batch_invariant: bool = False,
    activation: str | None = None,
    indptr: Tensor | None = None,
    counts: Tensor | None = None,
    weight_ids: Tensor | None = None,
) -> Tensor:
    """Fill and return `out`. The caller has checked all but the bias. A `Prepared` x has factors `[1 or G]`."""
    w, w_shape, w_format, w_scales, w_layout, w_factor, w_order, is_constant, fits_fp16 = weight
    if bias is not None:
        check_shape("bias", bias, FLOATS, w_shape[:-1])
    scales = factor = format = layout = None
    if isinstance(x, (Prepared, Quantized)):
        if x.layout == "128x4_groups":
            _check_scales_of_groups(x, indptr)
        scales, factor, format, layout, x = x.scales, x.factor, x.format, x.layout, x.data
        if factor is not None and factor.ndim != 1:
            factor = factor.view(1)
    operator = _matmul if indptr is None and counts is None and weight_ids is None else _grouped_matmul
    dtype = out.dtype
    operator(
        x, w, out, scales, w_scales, factor, w_factor, bias, indptr, counts, weight_ids, format, w_format,
        None if layout == "linear" else layout, w_layout, w_order, activation, None if dtype is x.dtype else dtype,
        is_constant, fits_fp16, batch_invariant,
    )  # fmt: skip
    return out


def _check_operands(
    x: Tensor | Quantized, name: str, weight: Tensor | Quantized | Prepared, rank: int
) -> tuple[Prepared, Tensor, torch.Size]:
    """Returns the weight as the operator takes it, and the data and shape of `x`."""
    if not isinstance(weight, Prepared):
        weight = as_given(weight, name)
    if len(weight.shape) != rank:
        raise ValueError(f"{name} has shape {tuple(weight.shape)}, but needs {rank} dimensions")
    if isinstance(x, Quantized):
        data, shape = x.data, x.shape
        formats = MULTIPLIED_AS_FP8 if x.format in ("fp8_1x128", "fp8_128x128") else FORMATS
        if weight.format not in formats:
            found = weight.format or "not quantised"
            raise ValueError(f"{name} is {found}, but an x in {x.format} needs {' or '.join(formats)}")
        if x.factor is not None and x.factor.ndim != 1 and x.factor.numel() != 1:
            raise ValueError(f"x has a factor of shape {tuple(x.factor.shape)}, but needs one, or one for each group")
    else:
        data, shape = x, check_tensor("x", x, FLOATS)
        if weight.format is None and weight.data.dtype is not x.dtype:
            raise ValueError(f"{name} has dtype {weight.data.dtype}, but needs that of x, {x.dtype}")
    if not shape or shape[-1] != weight.shape[-1]:
        raise ValueError(f"x has shape {tuple(shape)}, but needs rows of {weight.shape[-1]} elements, as {name} has")
    return weight, data, shape


def _check_finish(
    x: Tensor | Quantized, weight: Prepared, activation: str | None, out: Tensor | None, dtype: torch.dtype | None
) -> tuple[int, torch.dtype]:
    """Returns the width and dtype of the output."""
    width = weight.shape[-2]
    if weight.order == "shuffled" and (width % 32 or activation is not None):
        raise ValueError(
            f"a shuffled weight needs a multiple of 32 rows and no activation, not {width} and {activation}"
        )
    if activation is not None:
        if activation not in GATED:
            raise ValueError(f"activation is {activation!r}, but must be None or one of {', '.join(GATED)}")
        if width % 2:
            raise ValueError(f"activation needs a weight with an even number of rows, but it has {width}")
        width //= 2
    if dtype is not None:
        check_float_dtype("out_dtype", dtype)
        return width, dtype
    if out is not None:
        check_tensor("out", out, FLOATS)
        return width, out.dtype
    return width, torch.bfloat16 if isinstance(x, Quantized) else x.dtype


def _count_groups(shape: torch.Size, indptr: Tensor | None, counts: Tensor | None) -> int:
    if len(shape) != (3 if indptr is None else 2):
        raise ValueError(f"x has shape {tuple(shape)}, but needs 2 dimensions with indptr, and 3 without")
    if indptr is None:
        if counts is not None:
            check_shape("counts", counts, INDICES, (shape[0],))
        return shape[0]
    if counts is not None:
        raise ValueError("counts was given, but must be None with indptr")
    [entries] = check_tensor("indptr", indptr, INDICES, 1)
    if entries == 0:
        raise ValueError("indptr is empty, but needs one more entry than there are groups")
    return entries - 1


def _check_scales_of_groups(x: Quantized | Prepared, indptr: Tensor | None) -> None:
    if indptr is None:
        raise ValueError("x has the layout 128x4_groups, which needs grouped_linear with indptr")
    assert x.scales is not None
    needed = (x.data.shape[0] + 127 * (indptr.shape[0] - 1)) // 128 * 128
    if x.scales.shape[0] < needed:
        raise ValueError(f"x has {x.scales.shape[0]} rows of scales, but its groups need {needed} in 128x4_groups")


def _as_rows(x: Tensor | Quantized) -> Tensor | Quantized:
    if not isinstance(x, Quantized):
        return x.flatten(0, -2) if x.ndim > 1 else x[None]
    if x.factor is not None and x.factor.numel() != 1:
        raise ValueError(f"x has {x.factor.numel()} factors, but needs one, unless it goes to grouped_linear")
    format, scales, layout = x.format, x.scales, x.layout
    if scales is not None and scales.ndim > 2:
        # Scales that were padded or shared within each matrix do not fold as they are.
        scales, layout = linear_scales(scales, x.shape, format, layout), "linear"
        if format == "fp8_128x128":
            format, scales = "fp8_1x128", scales.repeat_interleave(128, -2)[..., : x.shape[-2], :]
        scales = scales.flatten(0, -2)
    return Quantized(format, x.data.flatten(0, -2), scales, x.factor, layout)
