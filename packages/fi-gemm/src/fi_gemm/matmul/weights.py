"""Weights as the product takes them: as they were given, or repacked once for speed."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import flashinfer_api
from fi_core.cards import is_capturing
from fi_core.checks import FLOATS, check_tensor
from fi_core.formats import BYTE_SCALE_FORMATS, FP4_FORMATS, linear_scales, pack_fp4, tile_scales, unpack_fp4
from fi_gemm.quantize import Quantized

_LARGEST_PACKED_CODE = 128  # so that a kernel can fold 2^126 into the scale, and widen a code with one multiply
_LEAST_FP16_CODE = 127 - 23  # which makes FP4's least value fp16's


class Prepared(NamedTuple):
    """What `prepare` returns. Only `shape` and `format` are public: the rest may differ between releases."""

    data: Tensor  # [.., N, K], or [.., K / kb, N, kb] in blocks of 128 bytes
    shape: tuple[int, ...]  # [N, K] or [W, N, K], in elements
    format: str | None = None
    scales: Tensor | None = None
    layout: str | None = None  # None for "linear"
    factor: Tensor | None = None  # [1 or W, 1 or N]
    # "shuffled": the rows of data, scales, factor and bias are in the order of `shuffled_rows`.
    # "packed": in each run of 32 FP4 codes, position 4 j + q holds element 8 q + j.
    order: str | None = None
    is_constant: bool = False  # no kernel in flight can be writing data or scales
    fits_fp16: bool = False  # MX weights, of which fp16 holds every one exactly


def as_given(weight: Tensor | Quantized, name: str = "weight") -> Prepared:
    """Copies nothing, and promises nothing. For FlashInfer's arrangements, `_replace` its `data` and `order`."""
    if not isinstance(weight, Quantized):
        return Prepared(weight, check_tensor(name, weight, FLOATS))
    shape, factor, layout = weight.shape, weight.factor, weight.layout
    if layout == "128x4_groups":
        raise ValueError(f"{name} has the layout 128x4_groups, but needs linear, 128x4 or 8x4")
    if factor is not None:
        is_by_row = factor.ndim > 1 and factor.numel() != 1
        factor = _by_row(factor) if is_by_row else factor.view(factor.numel(), 1)
    return Prepared(weight.data, shape, weight.format, weight.scales, None if layout == "linear" else layout, factor)


@flashinfer_api
def prepare(weight: Tensor | Quantized | Prepared) -> Prepared:
    """Repack a weight shaped `[N, K]` or `[W, N, K]` for `linear` or `grouped_linear`.

    The result may share memory with `weight`, which must never be written again.
    """
    if isinstance(weight, Prepared):
        return weight
    data, shape, format, scales, layout, factor, order, _, fits_fp16 = as_given(weight)
    if len(shape) not in (2, 3):
        raise ValueError(f"weight has shape {tuple(shape)}, but needs 2 or 3 dimensions")
    data = data.detach()
    if format in FP4_FORMATS and shape[-1] % 32 == 0:
        runs = unpack_fp4(data).view(*shape[:-1], shape[-1] // 32, 4, 8)
        data, order = pack_fp4(runs.mT.reshape(shape)), "packed"
    if scales is not None and format in BYTE_SCALE_FORMATS:
        scales = linear_scales(scales, shape, format, layout or "linear")
        if format == "mxfp4" and shape[-1]:
            scales, by_row = _rebase(scales)
            factor = by_row if factor is None else by_row * factor
            fits_fp16 = order == "packed" and _fits_fp16(data, scales)
        scales, layout = tile_scales(scales, "128x4"), "128x4"
    data, scales = _compact(data), None if scales is None else _compact(scales)
    # A product may start before the kernel ahead of it ends. This ordinary kernel waits for the writes above.
    data.new_ones(1, dtype=torch.uint8)
    is_constant = not torch.compiler.is_compiling()  # a compiler would drop that kernel
    return Prepared(data, tuple(shape), format, scales, layout, factor, order, is_constant, fits_fp16)


def _by_row(factor: Tensor) -> Tensor:
    """`[N, 1]` or `[W, N, 1]` as `[1 or W, N]`."""
    return factor.mT if factor.ndim == 2 else factor[..., 0]


def _rebase(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Move what a row's largest scale has over the limit into a factor for that row."""
    largest = scales.amax(-1, keepdim=True)
    excess = largest.clamp(min=_LARGEST_PACKED_CODE) - _LARGEST_PACKED_CODE
    factor = ((excess.int() + 127) << 23).view(torch.float32).where(largest != 255, torch.nan)
    return scales.maximum(excess) - excess, _by_row(factor)


def _fits_fp16(data: Tensor, scales: Tensor) -> bool:
    """After `_rebase` none is too large. The answer waits for the device, which a tracer or a capture cannot."""
    is_traced = torch.compiler.is_compiling() or type(data) is not Tensor  # such as a fake tensor
    if is_traced or (data.is_cuda and is_capturing()):
        return False
    has_values = torch.unflatten(data & 0x77, -1, (-1, 16)).amax(-1) > 0
    return data.is_meta or not (has_values & (scales < _LEAST_FP16_CODE)).any()


def _compact(tensor: Tensor) -> Tensor:
    """Contiguous, from an address that wide loads can use."""
    is_compact = tensor.is_contiguous() and not torch.compiler.is_compiling() and tensor.data_ptr() % 16 == 0
    return tensor if is_compact else tensor.clone(memory_format=torch.contiguous_format)
