"""Packing masks, eight elements to a byte."""

import torch
from torch import Tensor

from fi_attention.bits import launch, reference
from fi_core import Operator, check_errors, flashinfer_api, public
from fi_core.checks import INDICES, check_tensor
from fi_core.memory import allocate

_ELEMENTS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INDICES)
_packbits = Operator("packbits", reference=reference.packbits, launcher=launch.packbits, writes=["out"])
_pack_segments = Operator(
    "pack_segments", reference=reference.pack_segments, launcher=launch.pack_segments, writes=["out", "byte_indptr"]
)


@public
def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    """Return NumPy's `packbits` of a bool or integer tensor: flattened, with a set bit for each nonzero element."""
    x = _as_flags(x)
    out = allocate(x, ((x.numel() + 7) // 8,), torch.uint8)
    _packbits(x, _is_little(bitorder), out)
    return out


@public
def pack_segments(x: Tensor, indptr: Tensor, bitorder: str = "big", out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Pack each segment `x[indptr[b]:indptr[b + 1]]` from a new byte on. Returns the bytes, and where each starts.

    This never waits for the GPU, so the bytes are `out`, or a tensor with room for any `indptr`. On the GPU, a segment
    that leaves `x` or `out` is a bad index: it and all later ones are skipped, and start at byte -1.
    """
    x, segments = _as_flags(x), _count_segments(indptr)
    most = (x.numel() + 7 * segments) // 8
    if out is None:
        out = used = allocate(x, (most,), torch.uint8)
    else:
        check_tensor("out", out, (torch.uint8,), 1)
        used = out[:most]
    byte_indptr = allocate(indptr, (segments + 1,), indptr.dtype)
    _pack_segments(x, indptr, _is_little(bitorder), used, byte_indptr)
    return out, byte_indptr


@flashinfer_api
def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """`pack_segments` with no spare bytes. To learn their count, it waits for the GPU unless `indptr` is on the CPU."""
    x, _ = _as_flags(x), _count_segments(indptr)
    if indptr.is_cpu:
        out = x.new_empty(int(reference.byte_offsets(indptr, len(x))[-1]), dtype=torch.uint8)
        if x.is_cuda:  # a copy of our own, so that the caller may overwrite theirs at once
            indptr = indptr.new_empty(indptr.shape, pin_memory=True).copy_(indptr)
        return pack_segments(x, indptr.to(x.device, non_blocking=True), bitorder, out)
    packed, byte_indptr = pack_segments(x, indptr, bitorder)
    if (count := int(byte_indptr[-1])) < 0:
        check_errors()
    return packed[:count], byte_indptr


def _as_flags(x: Tensor) -> Tensor:
    shape = check_tensor("x", x, _ELEMENTS)
    flags = x if x.dtype in (torch.bool, torch.uint8) else x != 0
    return flags if len(shape) == 1 else flags.reshape(-1)


def _count_segments(indptr: Tensor) -> int:
    (entries,) = check_tensor("indptr", indptr, INDICES, 1)
    if entries == 0:
        raise ValueError("indptr is empty, but needs one entry more than there are segments")
    return entries - 1


def _is_little(bitorder: str) -> bool:
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder is {bitorder!r}, but must be 'big' or 'little'")
    return bitorder == "little"
