"""The functions that need no plan. `backend` and `workspace_buffer` are hints."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention import Batch, Mask, attention, get_seq_lens, merge_state_in_place
from fi_attention.adapters import MAX_POSITION, PagedCache, Result, as_cap, check_restated, product, split_cache
from fi_core import public
from fi_core.checks import FLOATS, FP8S, INDICES, check_integer, check_shape, check_tensor
from fi_dllm.adapters.offsets import checked_block_size, mask_of_one


class _Keys(NamedTuple):
    """What one call of `attention` reads."""

    k: Tensor
    v: Tensor
    batch: Batch | None = None
    mask: Mask | None = None


@public
def block_extend_attention_with_offset(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dllm_block_size: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    sm_scale: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    *,
    logits_soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    out: Tensor | None = None,
) -> Result:
    """Return the attention of one request, in which a query sees its own block of positions and every earlier one.

    `q` is `[queries, heads, size]` and starts at position `q_offset`. `k` and `v` start at `kv_offset`.
    """
    _check_ragged(q, "k", k, "v", v)
    q_offset = check_integer("q_offset", q_offset, 0, MAX_POSITION)
    kv_offset = check_integer("kv_offset", kv_offset, 0, MAX_POSITION)
    keys = _Keys(k, v, mask=mask_of_one(checked_block_size(dllm_block_size), q_offset, kv_offset, q))
    return _attend(q, keys, None, sm_scale, logits_soft_cap, (k_scale, v_scale), (None, None), out, return_lse)


@public
def block_extend_cascade(
    q: Tensor,
    k_current: Tensor,
    v_current: Tensor,
    k_prefix: Tensor | None = None,
    v_prefix: Tensor | None = None,
    dllm_block_size: int = 64,
    sm_scale: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    *,
    logits_soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    prefix_k_scale: float | None = None,
    prefix_v_scale: float | None = None,
    out: Tensor | None = None,
) -> Result:
    """Return the block attention of one request whose queries and current keys start where its prefix ends."""
    _check_ragged(q, "k_current", k_current, "v_current", v_current)
    prefix, start = None, 0
    if _all_or_none(k_prefix=k_prefix, v_prefix=v_prefix):
        assert k_prefix is not None and v_prefix is not None
        _check_ragged(q, "k_prefix", k_prefix, "v_prefix", v_prefix)
        start = k_prefix.shape[0]
        if start:
            # No query precedes a key of the prefix, so it needs no mask, even if it ends inside a block.
            prefix = _Keys(k_prefix, v_prefix)
    mask = mask_of_one(checked_block_size(dllm_block_size), start, start, q)
    current, scales = _Keys(k_current, v_current, mask=mask), ((k_scale, v_scale), (prefix_k_scale, prefix_v_scale))
    return _attend(q, current, prefix, sm_scale, logits_soft_cap, *scales, out, return_lse)


@public
def batch_block_extend_cascade(
    q: Tensor,
    k_current: Tensor,
    v_current: Tensor,
    qo_indptr: Tensor,
    kv_curr_indptr: Tensor,
    paged_kv_cache: PagedCache | None = None,
    paged_kv_indptr: Tensor | None = None,
    paged_kv_indices: Tensor | None = None,
    paged_kv_last_page_len: Tensor | None = None,
    page_size: int = 16,
    dllm_block_size: int = 256,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
    sm_scale: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
    *,
    logits_soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    prefix_k_scale: float | None = None,
    prefix_v_scale: float | None = None,
    out: Tensor | None = None,
) -> Result:
    """Return the block attention of requests with a paged NHD prefix from position 0, and ragged current keys.

    Queries start at `q_offsets`, by default the end of the prefix. Current keys start at `kv_offsets`, by default
    with the queries.
    """
    block = checked_block_size(dllm_block_size)
    current = _current(q, k_current, v_current, qo_indptr, kv_curr_indptr)
    prefix = _prefix(qo_indptr, paged_kv_cache, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
    if prefix is None:
        q_offsets = torch.zeros_like(qo_indptr[1:]) if q_offsets is None else q_offsets
    elif q_offsets is None:
        assert paged_kv_indptr is not None and paged_kv_last_page_len is not None
        q_offsets = get_seq_lens(paged_kv_indptr, paged_kv_last_page_len, page_size)
    else:
        prefix = prefix._replace(mask=Mask(block, q_offsets))  # these queries may lie inside the prefix
    current = current._replace(mask=Mask(block, q_offsets, q_offsets if kv_offsets is None else kv_offsets))
    scales = (k_scale, v_scale), (prefix_k_scale, prefix_v_scale)
    return _attend(q, current, prefix, sm_scale, logits_soft_cap, *scales, out, return_lse)


@public
def sglang_style_cascade_attention(
    q: Tensor,
    k_current: Tensor,
    v_current: Tensor,
    qo_indptr: Tensor,
    kv_curr_indptr: Tensor,
    paged_kv_cache: PagedCache | None = None,
    paged_kv_indptr: Tensor | None = None,
    paged_kv_indices: Tensor | None = None,
    paged_kv_last_page_len: Tensor | None = None,
    page_size: int = 16,
    workspace_buffer: Tensor | None = None,
    sm_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    return_lse: bool = False,
    backend: str = "fa2",
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
    prefix_k_scale: float | None = None,
    prefix_v_scale: float | None = None,
    out: Tensor | None = None,
) -> Result:
    """Return attention over each request's whole prefix and all its current keys: right for a chunk of one block."""
    current = _current(q, k_current, v_current, qo_indptr, kv_curr_indptr)
    prefix = _prefix(qo_indptr, paged_kv_cache, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
    scales = (k_scale, v_scale), (prefix_k_scale, prefix_v_scale)
    return _attend(q, current, prefix, sm_scale, logits_soft_cap, *scales, out, return_lse)


def _check_ragged(q: Tensor, k_name: str, k: Tensor, v_name: str, v: Tensor) -> None:
    check_tensor("q", q, FLOATS, 3)
    dtypes = q.dtype, *FP8S
    k_shape, v_shape = check_tensor(k_name, k, dtypes, 3), check_tensor(v_name, v, dtypes, 3)
    if k_shape[0] != v_shape[0] or k_shape[1] != v_shape[1]:
        raise ValueError(f"{v_name} has shape {tuple(v_shape)}, but must start as {k_name} does, {tuple(k_shape[:2])}")


def _all_or_none(**parts: object) -> bool:
    missing = [name for name, part in parts.items() if part is None]
    if 0 < len(missing) < len(parts):
        raise ValueError(f"{missing[0]} is None, but a prefix needs all of {', '.join(parts)}")
    return not missing


def _current(q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor) -> _Keys:
    _check_ragged(q, "k_current", k, "v_current", v)
    check_shape("kv_curr_indptr", kv_indptr, INDICES, check_tensor("qo_indptr", qo_indptr, INDICES, 1))
    return _Keys(k, v, Batch.ragged(kv_indptr, qo_indptr))


def _prefix(
    qo_indptr: Tensor,
    cache: PagedCache | None,
    indptr: Tensor | None,
    indices: Tensor | None,
    last_page_len: Tensor | None,
    page_size: int,
) -> _Keys | None:
    if not _all_or_none(
        paged_kv_cache=cache, paged_kv_indptr=indptr, paged_kv_indices=indices, paged_kv_last_page_len=last_page_len
    ):
        return None
    assert cache is not None and indptr is not None and indices is not None and last_page_len is not None
    k, v = split_cache(cache, "NHD")
    check_restated("page_size", page_size, k.shape[1], "paged_kv_cache")
    check_shape("paged_kv_indptr", indptr, INDICES, qo_indptr.shape)
    return _Keys(k, v, Batch.paged(indptr, indices, last_page_len, qo_indptr))


def _attend(
    q: Tensor,
    current: _Keys,
    prefix: _Keys | None,
    sm_scale: float | None,
    logits_soft_cap: float | None,
    scales: tuple[float | None, float | None],
    prefix_scales: tuple[float | None, float | None],
    out: Tensor | None,
    return_lse: bool,
) -> Result:
    """Each pair of scales is that of k and of v. The prefix has the current keys' unless it is given its own."""
    soft_cap = as_cap(logits_soft_cap) or None
    if sm_scale is None:
        sm_scale = (q.shape[2] or 1) ** -0.5  # `attention` refuses size 0

    def attend(keys: _Keys, k_scale: float | None, v_scale: float | None, out: Tensor | None, with_lse: bool) -> Result:
        k, v, batch, mask = keys
        return attention(
            q, k, v, batch, mask=mask, soft_cap=soft_cap, scale=product(sm_scale=sm_scale, k_scale=k_scale),
            out_scale=product(v_scale=v_scale), out=out, out_dtype=q.dtype, return_lse=with_lse,
        )  # fmt: skip

    if prefix is None:
        return attend(current, *scales, out, return_lse)
    if prefix.v.shape[-2:] != current.v.shape[-2:]:
        name = "v_prefix" if prefix.batch is None else "paged_kv_cache's v"
        raise ValueError(
            f"{name} has shape {tuple(prefix.v.shape)}, "
            f"but needs the heads and head size of v_current, {tuple(current.v.shape)}"
        )
    k_scale = scales[0] if prefix_scales[0] is None else prefix_scales[0]
    v_scale = scales[1] if prefix_scales[1] is None else prefix_scales[1]
    # First, so that a bad prefix leaves `out` as it was.
    prefix_out, prefix_lse = attend(prefix, k_scale, v_scale, None, True)
    out, lse = attend(current, *scales, out, True)
    merge_state_in_place(out, lse, prefix_out, prefix_lse)
    return (out, lse) if return_lse else out
