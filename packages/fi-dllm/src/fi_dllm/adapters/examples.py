"""Example calls of block attention."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import fi_dllm
from fi_core.examples import Bound, Example, Inputs

_HEADS, _KV_HEADS, _SIZE, _PAGE_SIZE, _BLOCK = 8, 2, 128, 16, 32


def _rows(make: Inputs, heads: int, *counts: int) -> list[Tensor]:
    return [make.normal(count, heads, _SIZE, dtype=torch.float16) for count in counts]


def _chunks(make: Inputs) -> tuple[Tensor, ...]:
    """q, k and v of two requests, then the indptr of the queries and that of the keys."""
    indptr = make.indices([0, 96, 128])
    return *_rows(make, _HEADS, 128), *_rows(make, _KV_HEADS, 128, 128), indptr, indptr.clone()


def _pages(make: Inputs) -> tuple[Tensor, ...]:
    """A cache with 600 and 39 keys, and its tables."""
    cache = make.normal(41, 2, _PAGE_SIZE, _KV_HEADS, _SIZE, dtype=torch.float16)
    return cache, make.indices([0, 38, 41]), make.permutation(41), make.indices([8, 7])


def _single(make: Inputs) -> Bound:
    (q,), (k, v) = _rows(make, _HEADS, 70), _rows(make, _KV_HEADS, 200, 200)
    return partial(fi_dllm.block_extend_attention_with_offset, q, k, v, _BLOCK, 150, 20, return_lse=True)


def _single_cascade(make: Inputs) -> Bound:
    (q,), (k, v, k_prefix, v_prefix) = _rows(make, _HEADS, 70), _rows(make, _KV_HEADS, 70, 70, 150, 150)
    return partial(fi_dllm.block_extend_cascade, q, k, v, k_prefix, v_prefix, _BLOCK)


def _batch_cascade(make: Inputs, attend: Callable[..., object], **options: int) -> Bound:
    return partial(attend, *_chunks(make), *_pages(make), **options)


def _paged_wrapper(make: Inputs) -> Bound:
    (q, _, _, q_indptr, _), (cache, kv_indptr, page_ids, last_page_len) = _chunks(make), _pages(make)
    wrapper = fi_dllm.BatchBlockExtendPagedOffsetWrapper(make.indices([]), dllm_block_size=_BLOCK)
    wrapper.plan(q_indptr, kv_indptr, page_ids, last_page_len, _HEADS, _KV_HEADS, _SIZE, _PAGE_SIZE)
    return partial(wrapper.run, q, cache, return_lse=True)


def _ragged_wrapper(make: Inputs) -> Bound:
    q, k, v, q_indptr, kv_indptr = _chunks(make)
    wrapper = fi_dllm.BatchBlockExtendRaggedOffsetWrapper(make.indices([]), dllm_block_size=_BLOCK)
    q_offsets, kv_offsets = make.indices([40, 64]), make.indices([7, 70])
    wrapper.plan(q_indptr, kv_indptr, _HEADS, _KV_HEADS, _SIZE, q_offsets=q_offsets, kv_offsets=kv_offsets)
    return partial(wrapper.run, q, k, v, return_lse=True)


EXAMPLES: dict[str, Example] = {
    "block extend": _single,
    "block extend, paged wrapper": _paged_wrapper,
    "block extend, ragged wrapper": _ragged_wrapper,
    "block cascade": _single_cascade,
    "block cascade, batch": partial(_batch_cascade, attend=fi_dllm.batch_block_extend_cascade, dllm_block_size=_BLOCK),
    "one-block cascade": partial(_batch_cascade, attend=fi_dllm.sglang_style_cascade_attention),
}
