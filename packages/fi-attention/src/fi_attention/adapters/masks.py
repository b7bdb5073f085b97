"""FlashInfer's custom masks: where each request's bits lie, found without waiting for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention.adapters.tables import (
    KV_INDPTR,
    LAST_PAGE_LEN,
    Q_INDPTR,
    Tables,
    fill_buffer,
    offsets_of,
    on_device,
    upload,
)
from fi_attention.bits import pack_segments
from fi_attention.gqa.mask import Mask
from fi_attention.kv_cache import get_seq_lens
from fi_core.checks import check_tensor

_MAX_ELEMENTS = 2**40  # of one request; keeps the sums of bad lengths from wrapping


class GivenMask(NamedTuple):
    name: str
    flat: Tensor  # bool, or uint8 if it is packed


def given_mask(name: str, mask: Tensor | None, packed_name: str, packed: Tensor | None) -> GivenMask | None:
    """The packed mask wins if there are both."""
    if packed is not None:
        check_tensor(packed_name, packed, (torch.uint8,))
        return GivenMask(packed_name, packed.contiguous().view(-1))
    if mask is not None:
        check_tensor(name, mask, (torch.bool,))
        return GivenMask(name, mask.reshape(-1))
    return None


def mask_sizes(tables: Tables, page_size: int) -> Tensor:
    """Each request's queries times its keys. Without `q_indptr` it has one query."""
    q_indptr, kv_indptr, last_page_len = tables[Q_INDPTR], tables[KV_INDPTR], tables[LAST_PAGE_LEN]
    assert kv_indptr is not None
    starts = kv_indptr.long()
    keys = starts.diff() if last_page_len is None else get_seq_lens(starts, last_page_len, page_size)
    return (keys if q_indptr is None else keys * q_indptr.diff()).clamp(0, _MAX_ELEMENTS)


def _bytes(sizes: Tensor) -> Tensor:
    return (sizes + 7) // 8


def pack_mask(flat: Tensor, sizes: Tensor) -> Mask:
    """A request that runs past the end of `flat` gets a bad offset, which the kernel reports."""
    if flat.dtype == torch.bool:
        return Mask.packed(*pack_segments(flat, offsets_of(sizes), "little"))
    starts = offsets_of(_bytes(sizes))
    return Mask.packed(flat, torch.where(starts.roll(-1) <= flat.numel(), starts, -1))


def load_mask(given: GivenMask, sizes: Tensor, device: torch.device, buffers: Mask | None) -> Mask:
    """The mask, packed and on `device`. If `sizes` is on the host, it must cover them and fit any buffers."""
    name, flat = given
    if sizes.is_cpu:
        packed_size = int(_bytes(sizes).sum())
        needed = int(sizes.sum()) if flat.dtype == torch.bool else packed_size
        if flat.numel() < needed:
            raise ValueError(f"{name} has {flat.numel()} elements, but the requests' queries and keys need {needed}")
        if buffers is not None and buffers.bits is not None and packed_size > (room := buffers.bits.numel()):
            raise ValueError(f"{name} takes {packed_size} bytes when packed, but custom_mask_buf holds {room}")
        given, sizes = GivenMask(name, flat[:needed]), upload([sizes.numpy()], device)[0]
    return pack_mask(on_device(*given, device), sizes)


def fill_mask_buffers(buffers: Mask, mask: Mask) -> None:
    """Bits that do not fit are left out. The kernel reports a request that needs them."""
    assert buffers.bits is not None and buffers.indptr is not None and mask.bits is not None and mask.indptr is not None
    count = min(buffers.bits.numel(), mask.bits.numel())
    buffers.bits[:count].copy_(mask.bits[:count])
    fill_buffer(buffers.indptr, mask.indptr)
