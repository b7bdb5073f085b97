"""Decoding over block tables. With equal query counts, these launch attention's kernels and nothing else."""

from typing import cast

from torch import Tensor

from fi_attention.adapters.base import Result
from fi_attention.adapters.functions.arguments import (
    beside,
    check_equal_queries,
    check_restated,
    out_dtype_of,
    output_rows,
    paged_cache,
    table_batch,
    tree_mask,
)
from fi_attention.adapters.options import DType, Scale, product, refuse_unimplemented, window_of
from fi_attention.gqa import attention
from fi_attention.gqa.arguments import ROW_DTYPES
from fi_attention.gqa.batch import Batch
from fi_attention.kv_cache.layout import PagedCache
from fi_core import public
from fi_core.checks import FP8S, check_integer, check_shape, check_tensor


def _decode(
    q: Tensor,
    cache: tuple[Tensor, Tensor],
    batch: Batch,
    q_len_per_req: int | None,
    scale: Scale,
    out_scale: Scale,
    window_left: int,
    sinks: Tensor | None,
    mask: Tensor | None,
    out: Tensor | None,
    out_dtype: DType = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    if batch.q_indptr is None:
        check_equal_queries("query", q, batch.requests, q_len_per_req)
    return attention(
        q,
        cache[0],
        cache[1],
        batch,
        causal=mask is None,
        window=None if window_left == -1 else window_of(window_left),
        mask=None if mask is None else tree_mask(mask),
        sinks=sinks,
        scale=scale,
        out_scale=out_scale,
        out=out,
        out_dtype=None if out_dtype is None else out_dtype_of("out_dtype", out_dtype),
        lse=lse,
        return_lse=return_lse,
    )


@public
def trtllm_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    out_dtype: DType = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: object = None,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    bmm1_scale_log2: Tensor | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    enable_block_sparse_attention: bool = False,
    bf16q_fp8kv_transform_mode: str | None = None,
) -> Result:
    """Return `bmm2_scale * softmax(bmm1_scale * query @ k.T) @ v` over the first `seq_lens` keys of each request.

    A request has `q_len_per_req` queries, or those that `cum_seq_lens_q` gives it. They are causal, unless `mask` says
    which of them see each other.
    """
    if not (  # spares the usual call a microsecond
        (o_sf_scale, o_sf_vec_size, kv_cache_sf, bmm1_scale_log2, bf16q_fp8kv_transform_mode) == (None,) * 5
        and not (skip_softmax_threshold_scale_factor or enable_block_sparse_attention)
        and uses_shared_paged_kv_idx
    ):
        refuse_unimplemented(
            uses_shared_paged_kv_idx=uses_shared_paged_kv_idx,
            o_sf_scale=o_sf_scale,
            o_sf_vec_size=o_sf_vec_size,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            kv_cache_sf=kv_cache_sf,
            bmm1_scale_log2=bmm1_scale_log2,
            enable_block_sparse_attention=enable_block_sparse_attention,
            bf16q_fp8kv_transform_mode=bf16q_fp8kv_transform_mode,
        )
    batch = table_batch(("block_tables", "seq_lens", "cum_seq_lens_q"), block_tables, seq_lens, cum_seq_lens_q)
    return _decode(
        query, paged_cache(kv_cache, kv_layout), batch, q_len_per_req, bmm1_scale, bmm2_scale, window_left, sinks, mask,
        out, out_dtype, lse, return_lse,
    )  # fmt: skip


@public
def xqa_batch_decode_with_kv_cache(
    query: Tensor,
    kv_cache: PagedCache,
    workspace_buffer: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    window_left: int = -1,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_layout: str = "NHD",
    enable_pdl: bool | None = None,
    q_len_per_req: int | None = 1,
    o_scale: float | None = 1.0,
    mask: Tensor | None = None,
    kv_cache_sf: object = None,
    q_cu_seq_lens: Tensor | None = None,
) -> Tensor:
    """`trtllm_batch_decode_with_kv_cache`, with fewer options and another default layout."""
    if kv_cache_sf is not None:
        refuse_unimplemented(kv_cache_sf=kv_cache_sf)
    cache = paged_cache(kv_cache, kv_layout)
    batch = table_batch(("block_tables", "seq_lens", "q_cu_seq_lens"), block_tables, seq_lens, q_cu_seq_lens)
    result = _decode(query, cache, batch, q_len_per_req, bmm1_scale, bmm2_scale, window_left, _flat(sinks), mask, out)
    return cast(Tensor, result)


@public
def xqa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    output: Tensor,
    workspace_buffer: Tensor,
    semaphores: Tensor,
    num_kv_heads: int,
    page_size: int,
    sinks: Tensor | None = None,
    q_scale: Scale = 1.0,
    kv_scale: Scale = 1.0,
    sliding_win_size: int = 0,
    kv_layout: str = "NHD",
    sm_count: int | None = None,
    enable_pdl: bool | None = None,
    rcp_out_scale: float = 1.0,
    q_seq_len: int = 1,
    mask: Tensor | None = None,
    *,
    q_cu_seq_lens: Tensor | None = None,
    k_sf_cache: Tensor | None = None,
    v_sf_cache: Tensor | None = None,
) -> None:
    """Decode `q`, `[requests, 1, heads, size]` or `[requests, 1, q_seq_len, heads, size]`, into `output`.

    Scores are scaled by `q_scale / sqrt(size)`. Only an FP8 cache takes `kv_scale`, and only an FP8 output
    `rcp_out_scale`.
    """
    if k_sf_cache is not None or v_sf_cache is not None:
        refuse_unimplemented(k_sf_cache=k_sf_cache, v_sf_cache=v_sf_cache)
    k, v = paged_cache((k_cache, v_cache), kv_layout)
    check_restated("page_size", page_size, k.shape[1], "k_cache")
    check_restated("num_kv_heads", num_kv_heads, k.shape[2], "k_cache")
    batch = table_batch(("page_table", "seq_lens", "q_cu_seq_lens"), page_table, seq_lens, q_cu_seq_lens)
    *rows, heads, size = check_tensor("q", q, ROW_DTYPES, *((4, 5) if q_cu_seq_lens is None else (3,)))
    if q_cu_seq_lens is None:
        drafts = () if len(rows) == 2 and q_seq_len == 1 else (q_seq_len,)
        check_shape("q", q, ROW_DTYPES, (batch.requests, 1, *drafts, heads, size))
    out = output_rows("output", output, (*rows, heads, v.shape[3]))

    cache_scale = kv_scale if k.dtype in FP8S else None
    result = _decode(
        q.flatten(0, -3), (k, v), batch, q_seq_len,
        product(q_scale=q_scale, kv_scale=cache_scale, size=(size or 1) ** -0.5),
        product(kv_scale=cache_scale, rcp_out_scale=rcp_out_scale if output.dtype in FP8S else None),
        check_integer("sliding_win_size", sliding_win_size, 0) - 1, _flat(sinks), mask, out,
        output.dtype if out is None else None,
    )  # fmt: skip
    if out is None:
        output.copy_(cast(Tensor, result).view(output.shape))


@public
def cudnn_batch_decode_with_kv_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    scale: Scale,
    workspace_buffer: Tensor,
    *,
    max_sequence_kv: int,
    actual_seq_lens_kv: Tensor | None = None,
    block_tables: Tensor | None = None,
    is_cuda_graph_compatible: bool = False,
    batch_offsets_q: Tensor | None = None,
    batch_offsets_o: Tensor | None = None,
    batch_offsets_k: Tensor | None = None,
    batch_offsets_v: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    lse: Tensor | None = None,
    q_len_per_req: int = 1,
    window_left: int = -1,
    sinks: Tensor | None = None,
) -> Result:
    """`trtllm_batch_decode_with_kv_cache` over an HND cache, with `scale` for its `bmm1_scale`."""
    if (batch_offsets_q, batch_offsets_o, batch_offsets_k, batch_offsets_v) != (None,) * 4:
        refuse_unimplemented(
            batch_offsets_q=batch_offsets_q,
            batch_offsets_o=batch_offsets_o,
            batch_offsets_k=batch_offsets_k,
            batch_offsets_v=batch_offsets_v,
        )
    cache = paged_cache((k_cache, v_cache), "HND")
    batch = table_batch(("block_tables", "actual_seq_lens_kv", ""), block_tables, beside(q, actual_seq_lens_kv))
    return _decode(q, cache, batch, q_len_per_req, scale, 1.0, window_left, sinks, None, out, None, lse, return_lse)


def _flat(sinks: Tensor | None) -> Tensor | None:
    """XQA takes them as `[kv_heads, group]` too."""
    return sinks.flatten() if isinstance(sinks, Tensor) else sinks
