"""The positions of each request's first query and first key, from a caller's arguments to a `Mask`."""

import torch
from torch import Tensor

from fi_attention import Mask, get_seq_lens
from fi_attention.adapters import MAX_POSITION, Tables, fill_buffer, on_device
from fi_core.checks import INDICES, check_integer, check_shape
from fi_core.memory import constant


def checked_block_size(dllm_block_size: int) -> int:
    return check_integer("dllm_block_size", dllm_block_size, 1, MAX_POSITION)


def mask_of_one(block: int, q_offset: int, kv_offset: int, q: Tensor) -> Mask:
    """Even offsets that change nothing are passed: a call without them takes another kernel."""
    first_query = constant(q, q_offset)
    return Mask(block, first_query, first_query if kv_offset == q_offset else constant(q, kv_offset))


def load(name: str, offsets: Tensor | None, requests: int, device: torch.device) -> Tensor | None:
    """Check offsets and bring them to `device`. Values that are already there are left to the kernel."""
    if offsets is None:
        return None
    check_shape(name, offsets, INDICES, (requests,))
    if offsets.is_cpu:
        values = offsets.numpy()
        if len(wrong := ((values < 0) | (values > MAX_POSITION)).nonzero()[0]):
            raise ValueError(f"{name}[{wrong[0]}] is {values[wrong[0]]}, but must be from 0 to {MAX_POSITION}")
        offsets = offsets.int()
    return on_device(name, offsets, device)


def _keys_before_queries(tables: Tables, page_size: int) -> Tensor:
    q_indptr, kv_indptr, _, last_page_len = tables
    assert q_indptr is not None and kv_indptr is not None
    keys = kv_indptr.diff() if last_page_len is None else get_seq_lens(kv_indptr, last_page_len, page_size)
    return keys - q_indptr.diff()


def fill_buffers(
    buffers: Mask, q_offsets: Tensor | None, kv_offsets: Tensor | None, tables: Tables, page_size: int
) -> None:
    """A graph reads its buffers whatever a later plan leaves out, so the defaults are written there too."""
    block, q_buffer, kv_buffer, *_ = buffers
    if block is None or kv_buffer is None:
        return
    if kv_offsets is None:
        kv_offsets = torch.zeros_like(kv_buffer)
    if q_buffer is not None:
        if q_offsets is None:
            q_offsets = kv_offsets + _keys_before_queries(tables, page_size)
            # More queries than keys can start before position 0, which kernels refuse: move those by whole blocks.
            shortfall = (q_offsets.clamp(max=0) // block * block).masked_fill(kv_offsets < 0, 0)
            q_offsets, kv_offsets = q_offsets - shortfall, kv_offsets - shortfall
        fill_buffer(q_buffer, q_offsets)
    fill_buffer(kv_buffer, kv_offsets)
