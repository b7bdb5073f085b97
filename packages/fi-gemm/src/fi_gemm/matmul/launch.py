"""Products on the GPU: the operator's arguments become pieces, and each piece takes a route."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fi_core import Gpu
from fi_core.formats import FP4_FORMATS
from fi_gemm.matmul.piece import GATED, MULTIPLIED_AS_FP8, Piece
from fi_gemm.matmul.routes import multiply
from fi_gemm.matmul.schedule import rows_of_a_piece
from fi_gemm.quantize.launch import widen

_WIDENED_BYTES = 62 * 10**6
_Window = tuple[Tensor, Tensor, int]  # some rows of x, those of out, and the number of the first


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
    results = out.clone() if is_in_place else out
    if x_format is None or (x_format in MULTIPLIED_AS_FP8 and w_format in MULTIPLIED_AS_FP8):
        windows: Iterable[_Window] = ((x, results, 0),)
    else:
        windows = _widened(gpu, x, x_scales, x_format, x_layout, indptr, results, activation in GATED)
        x_scales = x_format = None
    for rows, their_results, first in windows:
        piece = Piece(
            rows, w, their_results, x_scales, w_scales, x_factor, w_factor, bias, indptr, counts, weight_ids, x_format,
            w_format, w_layout, w_order, activation, w_constant, w_fits_fp16, batch_invariant, first, shape[-2],
        )  # fmt: skip
        multiply(gpu, piece)
    if is_in_place:
        out.copy_(results)


def _widened(
    gpu: Gpu,
    x: Tensor,
    scales: Tensor | None,
    format: str,
    layout: str | None,
    indptr: Tensor | None,
    out: Tensor,
    is_gated: bool,
) -> Iterator[_Window]:
    """`x` in bf16. Each window overwrites the one before it."""
    *groups, rows, stored = x.shape
    depth = 2 * stored if format in FP4_FORMATS else stored
    step = _WIDENED_BYTES // (2 * depth * math.prod(groups) or 1) or 1
    if rows > step:
        step = rows_of_a_piece(gpu.card, rows, step, out.shape[-1] * math.prod(groups) << is_gated)
    scratch = gpu.scratch(x, *groups, min(rows, step), depth, dtype=torch.bfloat16)
    for first in range(0, rows, step):
        wide, results = scratch, out
        if rows > step:
            wide, results = scratch[..., : rows - first, :], out[..., first : first + step, :]
        widen(gpu, x, scales, format, layout, indptr, first, wide)
        yield wide, results, first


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
