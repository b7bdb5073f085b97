"""Products on the GPU: the operator's arguments become pieces, and each piece takes a route."""

import math

import torch
from torch import Tensor

from fi_core import Gpu
from fi_core.formats import FP4_FORMATS
from fi_gemm.matmul.piece import MULTIPLIED_AS_FP8, Piece
from fi_gemm.matmul.routes import multiply
from fi_gemm.matmul.schedule import rows_of_a_piece
from fi_gemm.quantize.launch import widen

_WIDENED_BYTES = 62 * 10**6


def matmul(
    gpu: Gpu,
    x: Tensor,
    w: Tensor,
    out: Tensor,
    x_scales: Tensor | None,
    w_scales: Tensor | None,
    x_factor: Tensor | None,
    w_factor: Tensor | None,
    bias: Tensor | None,
    indptr: Tensor | None,
    counts: Tensor | None,
    weight_ids: Tensor | None,
    x_format: str | None,
    w_format: str | None,
    x_layout: str | None,
    w_layout: str | None,
    w_order: str | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    w_constant: bool,
    w_fits_fp16: bool,
    batch_invariant: bool,
) -> None:
    if x.dtype is torch.float32:
        raise ValueError("x has dtype torch.float32, but on a GPU needs torch.bfloat16 or torch.float16")
    shape = out.shape
    if 0 in shape or (indptr is not None and indptr.shape[0] == 1):
        return
    # Checked here, and not with the other arguments, because torch.compile only settles what shares memory at the end.
    is_in_place = _overlaps(out, x, w, x_scales, w_scales, x_factor, w_factor, bias, indptr, counts, weight_ids)
    whole = Piece(
        x, w, out.clone() if is_in_place else out, x_scales, w_scales, x_factor, w_factor, bias, indptr, counts,
        weight_ids, x_format, w_format, w_layout, w_order, activation, w_constant, w_fits_fp16, batch_invariant,
        0, shape[-2],
    )  # fmt: skip
    if x_format is None or (x_format in MULTIPLIED_AS_FP8 and w_format in MULTIPLIED_AS_FP8):
        multiply(gpu, whole)
    else:
        _widen_in_pieces(gpu, whole, x_format, x_layout)
    if is_in_place:
        out.copy_(whole.out)


def _widen_in_pieces(gpu: Gpu, whole: Piece, format: str, layout: str | None) -> None:
    *groups, rows, stored = whole.x.shape
    depth = 2 * stored if format in FP4_FORMATS else stored
    step = max(_WIDENED_BYTES // max(2 * depth * (groups[0] if groups else 1), 1), 1)
    if rows > step:
        step = rows_of_a_piece(gpu.card, rows, step, whole.out.shape[-1] * math.prod(groups) << whole.is_gated)
    scratch = gpu.scratch(whole.x, *groups, min(rows, step), depth, dtype=torch.bfloat16)
    for first in range(0, rows, step):
        x, out = scratch, whole.out
        if rows > step:
            x, out = x[..., : rows - first, :], out[..., first : first + step, :]
        widen(gpu, whole.x, whole.x_scales, format, layout, whole.indptr, first, x)
        multiply(gpu, whole._replace(x=x, out=out, x_scales=None, x_format=None, first_row=first))


def _overlaps(out: Tensor, *inputs: Tensor | None) -> bool:
    storage = out.untyped_storage()
    for input in inputs:
        if input is not None and input.untyped_storage() is storage and input.numel():
            (start, end), (other_start, other_end) = _span(out), _span(input)
            if start < other_end and other_start < end:
                return True
    return False


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that it uses, and the byte after the last."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
