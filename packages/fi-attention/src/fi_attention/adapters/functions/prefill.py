"""Prefill of a batch, over block tables or ragged keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fi_attention.adapters.base import Result
from fi_attention.adapters.functions.arguments import (
    beside,
    check_restated,
    counts,
    out_dtype_of,
    output_rows,
    paged_cache,
    table_batch,
)
from fi_attention.adapters.functions.page_pairs import shared_page_ids
from fi_attention.adapters.options import DType, Scale, as_cap, check_choice, product, refuse_unimplemented, window_of
from fi_attention.gqa import attention
from fi_attention.gqa.arguments import ROW_DTYPES
from fi_attention.gqa.batch import Batch
from fi_attention.kv_cache.layout import PagedCache
from fi_core import public
from fi_core.checks import FP8S, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate

_FP32 = torch.float32


def _paged_batch(block_tables: Tensor | None, seq_lens: Tensor, cum_seq_lens_q: Tensor, batch_size: int) -> Batch:
    names = "block_tables", "seq_lens", "cum_seq_lens_q"
    batch = table_batch(names, block_tables, seq_lens, counts(names[2], cum_seq_lens_q))
    check_restated("batch_size", batch_size, batch.requests, "block_tables")
    return batch


@public
def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: DType = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    kv_cache_sf: object = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
) -> Result:
    """Return `bmm2_scale * softmax(bmm1_scale * query @ k.T) @ v` over the first `seq_lens` keys of each request."""
    refuse_unimplemented(
        uses_shared_paged_kv_idx=uses_shared_paged_kv_idx,
        o_sf_scale=o_sf_scale,
        o_sf_vec_size=o_sf_vec_size,
        kv_cache_sf=kv_cache_sf,
        skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
        use_fp16_softmax=use_fp16_softmax,
        uses_spcompress=uses_spcompress,
    )
    return attention(
        query,
        *paged_cache(kv_cache, kv_layout),
        _paged_batch(block_tables, seq_lens, cum_seq_lens_q, batch_size),
        causal=causal,
        window=window_of(window_left),
        sinks=sinks,
        scale=bmm1_scale,
        out_scale=bmm2_scale,
        out=out,
        out_dtype=out_dtype_of("out_dtype", out_dtype),
        lse=lse,
        return_lse=return_lse,
    )


@public
def trtllm_fmha_v2_prefill(
    qkv: tuple[Tensor, PagedCache],
    input_layout: str,
    workspace_buffer: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    block_tables: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType = None,
    sinks: Tensor | None = None,
    pos_encoding_mode: str | None = None,
    logits_soft_cap_scale: float | None = None,
    mask_mode: str = "causal",
    window_left: int = -1,
    chunked_attention_size: int = 0,
    save_softmax_stats: bool = False,
    skip_softmax_threshold_scale_factor: float = 0,
) -> Tensor:
    """`trtllm_batch_context_with_kv_cache` for `qkv = (query, kv_cache)`, with a soft cap.

    `window_left` counts only with `mask_mode="sliding_window"`. In `[requests, 2, max_pages]` tables, each V entry must
    name the same page of V as its K entry does of K.
    """
    if input_layout in ("PACKED_QKV", "CONTIGUOUS_Q_KV", "SEPARATE_Q_K_V"):
        raise NotImplementedError(f"input_layout is {input_layout!r}, but only the paged layouts are implemented")
    if (mask_mode := str(mask_mode).lower()) == "chunked":
        raise NotImplementedError("mask_mode is 'chunked', which is not implemented")
    refuse_unimplemented(
        pos_encoding_mode=pos_encoding_mode,
        chunked_attention_size=chunked_attention_size,
        save_softmax_stats=save_softmax_stats,
        skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
    )
    check_choice("input_layout", input_layout, ("Q_PAGED_KV_NHD", "Q_PAGED_KV_HND"))
    check_choice("mask_mode", mask_mode, ("causal", "sliding_window", "padding"))
    if not isinstance(qkv, Sequence) or len(qkv) != 2:
        raise TypeError(f"qkv is a {type(qkv).__name__}, but must be a (query, kv_cache) pair")
    query, kv_cache = qkv
    k, v = paged_cache(kv_cache, input_layout[-3:])
    if isinstance(block_tables, Tensor) and block_tables.ndim == 3 and not isinstance(kv_cache, Tensor):
        block_tables = shared_page_ids(block_tables, *kv_cache)
    return attention(
        query,
        k,
        v,
        _paged_batch(block_tables, seq_lens, cum_seq_lens_q, batch_size),
        causal=mask_mode != "padding",
        window=window_of(window_left) if mask_mode == "sliding_window" else None,
        soft_cap=as_cap(logits_soft_cap_scale) or None,
        sinks=sinks,
        scale=bmm1_scale,
        out_scale=bmm2_scale,
        out=out,
        out_dtype=out_dtype_of("out_dtype", out_dtype),
    )


@public
def trtllm_ragged_attention_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    workspace_buffer: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: Scale,
    bmm2_scale: Scale,
    o_sf_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    enable_pdl: bool | None,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    *,
    backend: str = "trtllm-gen",
    q_seq_lens_cpu: Tensor | None = None,
    kv_seq_lens_cpu: Tensor | None = None,
) -> Result:
    """`trtllm_batch_context_with_kv_cache` over ragged keys. For FP8 queries, the output defaults to bf16."""
    refuse_unimplemented(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
    check_tensor("query", query, ROW_DTYPES, 3)
    requests = check_integer("batch_size", batch_size, 0)
    kv_indptr = counts("cum_seq_lens_kv", cum_seq_lens_kv, requests + 1)
    return attention(
        query,
        key,
        value,
        Batch(requests, counts("cum_seq_lens_q", cum_seq_lens_q, requests + 1), kv_indptr),
        causal=is_causal,
        window=window_of(window_left),
        sinks=attention_sinks,
        scale=bmm1_scale,
        out_scale=bmm2_scale,
        out=out,
        out_dtype=torch.bfloat16 if out is None and query.dtype in FP8S else None,
        lse=lse,
        return_lse=return_lse,
    )


@public
def fmha_v2_prefill_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    num_heads: int,
    head_dim: int,
    seq_len: int,
    scale_softmax: float | None,
    scale_bmm1: Scale | None = None,
    scale_bmm2: Scale | None = None,
    return_lse: bool = False,
    lse: Tensor | None = None,
) -> Result:
    """Causal self-attention over `[requests, seq_len, heads, size]`. `scale_bmm1` is the whole scale, by default 1.

    `lse` is `[requests, seq_len, heads, 2]`: a shift of a row's scores, and the sum of their exponentials after it.
    """
    if scale_softmax not in (None, 0, 1):
        raise NotImplementedError(
            f"scale_softmax is {scale_softmax}, but only 0 and 1, which both mean 1, are implemented"
        )
    requests, *sizes = check_tensor("query", query, ROW_DTYPES, 4)
    check_restated("(seq_len, num_heads, head_dim)", (seq_len, num_heads, head_dim), tuple(sizes), "query")
    for name, tensor in ("key", key), ("value", value):
        leading = check_tensor(name, tensor, (*ROW_DTYPES, *FP8S), 4)[:2]
        check_restated(f"the size of {name}'s first two axes", tuple(leading), (requests, seq_len), "query")
    rows = output_rows("out", out, (requests, seq_len, num_heads, value.shape[3]))
    if return_lse or lse is not None:
        lse = check_or_allocate("lse", lse, _FP32, (requests, seq_len, num_heads, 2), query)
    log_sums = None if lse is None else allocate(query, (requests * seq_len, num_heads), _FP32)
    result = attention(
        query.flatten(0, 1),
        key.flatten(0, 1),
        value.flatten(0, 1),
        Batch.ragged(torch.arange(requests + 1, dtype=torch.int32, device=query.device) * seq_len),
        causal=True,
        scale=product(scale_bmm1=scale_bmm1),
        out_scale=product(scale_bmm2=scale_bmm2),
        out=rows,
        out_dtype=out.dtype,
        lse=log_sums,
    )
    if rows is None:
        out.copy_(result.view(out.shape))
    if lse is None or log_sums is None:
        return out
    # Shifted by the natural LSE, the sum is 1. FlashInfer's FP8 kernel leaves a factor of 256 in it.
    lse[..., 0], lse[..., 1] = log_sums.view(lse.shape[:3]) * math.log(2), 256.0 if query.dtype in FP8S else 1.0
    return (out, lse) if return_lse else out


@public
def cudnn_batch_prefill_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: Scale,
    workspace_buffer: Tensor,
    *,
    max_token_per_sequence: int,
    max_sequence_kv: int,
    actual_seq_lens_q: Tensor | None = None,
    actual_seq_lens_kv: Tensor | None = None,
    block_tables: Tensor | None = None,
    causal: bool,
    return_lse: bool,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    batch_offsets_q: Tensor | None = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    batch_offsets_stats: Tensor | None = None,
    batch_offsets_units: str = "elements",
    out: Tensor | None = None,
    lse: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    backend: str | None = None,
    o_data_type: DType = None,
    lse_base: str = "log2",
    window_left: int | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the output of packed queries, and their LSE or None. The cache is HND with `block_tables`, else ragged.

    Offsets in `"tokens"` take the place of the lengths, and spare the launches that sum them.
    """
    check_choice("batch_offsets_units", batch_offsets_units, ("elements", "tokens"))
    check_choice("lse_base", lse_base, ("log2", "ln"))
    tokens, heads, _ = check_tensor("q", q, ROW_DTYPES, 3)
    actual_seq_lens_q, actual_seq_lens_kv = beside(q, actual_seq_lens_q), beside(q, actual_seq_lens_kv)
    in_tokens = batch_offsets_units == "tokens"
    q_indptr = _indptr(
        "batch_offsets_q", batch_offsets_q if in_tokens else None, "actual_seq_lens_q", actual_seq_lens_q
    )
    if block_tables is None:
        offsets = batch_offsets_k if in_tokens else None
        batch = Batch.ragged(_indptr("batch_offsets_k", offsets, "actual_seq_lens_kv", actual_seq_lens_kv), q_indptr)
    else:
        k_cache, v_cache = paged_cache((k_cache, v_cache), "HND")
        names = "block_tables", "actual_seq_lens_kv", "the indptr of actual_seq_lens_q"
        batch = table_batch(names, block_tables, actual_seq_lens_kv, q_indptr)

    padded = lse if isinstance(lse, Tensor) and lse.ndim == 3 else None
    if padded is not None:
        check_shape("lse", padded, (_FP32,), (batch.requests, max_token_per_sequence, heads))
    if return_lse or lse is not None:
        lse = check_or_allocate("lse", lse if padded is None else None, _FP32, (tokens, heads), q)
    out = attention(
        q,
        k_cache,
        v_cache,
        batch,
        causal=causal,
        window=window_of(window_left),
        sinks=sinks,
        scale=product(scale=scale, q_scale=q_scale, k_scale=k_scale),
        out_scale=product(v_scale=v_scale),
        out=out,
        out_dtype=out_dtype_of("o_data_type", o_data_type),
        lse=lse,
    )
    if lse is not None and lse_base == "ln":
        lse.mul_(math.log(2))
    if lse is not None and padded is not None:
        rows = q_indptr[:-1, None] + torch.arange(max_token_per_sequence, device=q.device)
        rows = rows.where(rows < q_indptr[1:, None], tokens).clamp(0, tokens)
        lse = padded.copy_(pad(lse, (0, 0, 0, 1), value=-math.inf)[rows])
    return out, lse if return_lse else None


def _indptr(offsets_name: str, offsets: Tensor | None, lengths_name: str, lengths: Tensor | None) -> Tensor:
    if offsets is not None:
        return counts(offsets_name, offsets)
    lengths = counts(lengths_name, lengths)
    return pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
