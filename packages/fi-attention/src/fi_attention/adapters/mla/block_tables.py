"""FlashInfer's MLA calls over block tables. Parameters that appear in no body are hints, or bounds."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from fi_attention.adapters.base import Result
from fi_attention.adapters.functions.arguments import check_restated, counts, output_rows, table_batch
from fi_attention.adapters.mla.layer import Layer, check_planned, planned_layer, result_dtype
from fi_attention.adapters.options import DType, Scale, as_dtype, check_choice, product, refuse_unimplemented
from fi_attention.gqa.arguments import CACHE_DTYPES, ROW_DTYPES
from fi_attention.gqa.batch import Batch
from fi_attention.mla import latent_attention
from fi_attention.mla.dimensions import LATENT_SIZES, SIZES_BY_WIDTH, check_latent_sizes
from fi_core import flashinfer_api, public
from fi_core.callers import with_origin
from fi_core.checks import INDICES, check_integer, check_shape, check_tensor

Sinks = Tensor | Sequence[Tensor] | None
_TABLE_NAMES = ("block_tables", "seq_lens", "cum_seq_lens_q")


def _checked_inputs(query: Tensor, rank: int, kv_cache: Tensor, latent: int, rope: int) -> tuple[torch.Size, Tensor]:
    """The query's shape, and the cache without the axis of its one head."""
    check_latent_sizes("kv_lora_rank and qk_rope_head_dim", latent, rope)
    shape = check_tensor("query", query, ROW_DTYPES, rank)
    cache_shape = check_tensor("kv_cache", kv_cache, CACHE_DTYPES[query.dtype], 3, 4)
    if not shape[-1] == cache_shape[-1] == latent + rope:
        raise ValueError(
            f"query has shape {tuple(shape)} and kv_cache {tuple(cache_shape)}, "
            f"but both must end in kv_lora_rank + qk_rope_head_dim, {latent + rope}"
        )
    return shape, _pages(kv_cache)


def _pages(kv_cache: Tensor) -> Tensor:
    if kv_cache.ndim == 3:
        return kv_cache
    if kv_cache.shape[1] != 1:
        raise ValueError(f"kv_cache has shape {tuple(kv_cache.shape)}, but with 4 dimensions needs size 1 on axis 1")
    return kv_cache.squeeze(1)


def _slots(block_tables: Tensor, rows: Sequence[int], top_k: int, lengths: Tensor | None) -> Tensor:
    check_shape("block_tables", block_tables, INDICES, (*rows, check_integer("sparse_mla_top_k", top_k, 1)))
    slots = block_tables.flatten(0, -2)
    if lengths is None:
        return slots
    lengths = counts("sparse_mla_top_k_lens", lengths, slots.shape[0])
    if lengths.device != slots.device:
        raise ValueError(f"sparse_mla_top_k_lens is on {lengths.device}, but must be on {slots.device} with the tables")
    return slots.where(torch.arange(top_k, device=slots.device) < lengths[:, None], -1)


def _one_tensor(sinks: Sequence[Tensor]) -> Tensor:
    if len(sinks) != 1:
        raise ValueError(f"sinks holds {len(sinks)} tensors, but must be a tensor or hold one")
    return sinks[0]


def _attend(
    query: Tensor,
    shape: torch.Size,
    cache: Tensor,
    keys: Batch | Tensor,
    scale: Scale,
    out_scale: Scale,
    out: Tensor | None,
    out_dtype: torch.dtype | None = None,
    sinks: Sinks = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """`query`, of `shape`, and `out` have an axis for the requests unless they are ragged. `keys` may be slots."""
    batch, slots = (keys, None) if isinstance(keys, Batch) else (None, keys)
    if batch is not None and len(shape) == 4 and shape[0] != batch.requests:
        found = f"{with_origin('the query', query)} has shape {tuple(shape)}"
        raise ValueError(f"{found}, but its table has {batch.requests} requests")
    *outer, width = shape
    out_shape = (*outer, SIZES_BY_WIDTH[width][0])
    rows = None if out is None else output_rows("out", out, out_shape)
    result = latent_attention(
        query.flatten(0, -3),
        cache,
        batch,
        scale=scale,
        slots=slots,
        causal=batch is not None and (len(shape) == 3 or shape[1] > 1),  # a lone query sees every key anyway
        sinks=_one_tensor(sinks) if isinstance(sinks, (list, tuple)) else cast("Tensor | None", sinks),
        out_scale=out_scale,
        out=rows,
        out_dtype=(out_dtype or result_dtype(query.dtype)) if out is None else out.dtype,
        lse=lse,
        return_lse=return_lse,
    )
    written = result[0] if isinstance(result, tuple) else result
    if out is None:
        out = written.view(*out_shape)
    elif rows is None:
        out.copy_(written.view(*out_shape))
    return (out, result[1]) if return_lse else out


@public
def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    sinks: Sinks = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> Result:
    """Return `bmm2_scale * softmax(bmm1_scale * query @ cache.T) @ latent`, causal over each request's `seq_lens` keys.

    `query` is `[requests, queries, heads, latent + rope]`, or `[tokens, heads, latent + rope]` with `cum_seq_lens_q`.
    With `sparse_mla_top_k`, `block_tables` instead holds that many token slots for each query, padded with -1, and a
    query sees exactly those. `lse` is `[tokens, heads]`, in base 2 unless `return_lse_base` is "basee".
    """
    if not (  # spares the usual call a microsecond
        (kv_scale_format, cp_world, cp_rank) == ("auto", 1, 0)
        and not (skip_softmax_threshold_scale_factor or enable_dcp or use_fp16_softmax or batch_invariant)
        and causal_seqlens_kv_global is None
        and uses_shared_paged_kv_idx
    ):
        refuse_unimplemented(
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            uses_shared_paged_kv_idx=uses_shared_paged_kv_idx,
            kv_scale_format=kv_scale_format,
            enable_dcp=enable_dcp,
            cp_world=cp_world,
            cp_rank=cp_rank,
            causal_seqlens_kv_global=causal_seqlens_kv_global,
            use_fp16_softmax=use_fp16_softmax,
            batch_invariant=batch_invariant,
        )
    if return_lse_base is not None:
        check_choice("return_lse_base", return_lse_base, ("base2", "basee"))
    shape, cache = _checked_inputs(query, 4 if cum_seq_lens_q is None else 3, kv_cache, kv_lora_rank, qk_rope_head_dim)
    keys: Batch | Tensor
    if sparse_mla_top_k:
        keys = _slots(block_tables, shape[:-2], sparse_mla_top_k, sparse_mla_top_k_lens)
    elif sparse_mla_top_k_lens is not None:
        raise ValueError("sparse_mla_top_k_lens is given, but needs a sparse_mla_top_k above 0")
    else:
        keys = table_batch(_TABLE_NAMES, block_tables, seq_lens, cum_seq_lens_q)
    result = _attend(query, shape, cache, keys, bmm1_scale, bmm2_scale, out, None, sinks, lse, return_lse)
    if return_lse_base == "basee" and (written := result[1] if return_lse else lse) is not None:
        written.mul_(math.log(2))
    return result


@public
def xqa_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    out: Tensor | None = None,
    bmm1_scale: Scale = 1.0,
    bmm2_scale: Scale = 1.0,
    sinks: Sinks = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """The dense form of `trtllm_batch_decode_with_kv_cache_mla`. For one query a request, `out` may lack that axis."""
    shape, cache = _checked_inputs(query, 4, kv_cache, kv_lora_rank, qk_rope_head_dim)
    batch = table_batch(_TABLE_NAMES, block_tables, seq_lens)
    full_out = out.unsqueeze(1) if isinstance(out, Tensor) and out.ndim == 3 and shape[1] == 1 else out
    result = _attend(query, shape, cache, batch, bmm1_scale, bmm2_scale, full_out, None, sinks)
    return cast(Tensor, result) if out is None else out


@public
def xqa_mla(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    output: Tensor,
    workspace_buffer: Tensor,
    semaphores: Tensor,
    page_size: int,
    q_scale: Scale = 1.0,
    kv_scale: Scale = 1.0,
    sm_count: int | None = None,
    enable_pdl: bool | None = None,
) -> None:
    """Decode `q`, `[requests, 1, heads, latent + rope]`, into `output`. `v_cache` is `k_cache`, or its latent columns.

    Scores are scaled by `q_scale * kv_scale`, with no `1 / sqrt(size)`, and the output by `kv_scale`.
    """
    shape = check_tensor("q", q, ROW_DTYPES, 4)
    cache_shape = check_tensor("k_cache", k_cache, CACHE_DTYPES[q.dtype], 2, 3, 4)
    width = shape[3]
    if shape[1] != 1 or width not in SIZES_BY_WIDTH or cache_shape[-1] != width:
        raise ValueError(
            f"q has shape {tuple(shape)} and k_cache {tuple(cache_shape)}, but q needs size 1 on axis 1, and both must "
            f"end in the sum of the (latent, rope) sizes {' or '.join(map(str, LATENT_SIZES))}"
        )
    latent, _ = SIZES_BY_WIDTH[width]
    if v_cache is not k_cache:
        _check_same_memory(k_cache, v_cache, latent)
    check_shape("output", output, ROW_DTYPES, (*shape[:3], latent))
    cache = _xqa_pages(k_cache, check_integer("page_size", page_size, 1))
    batch = table_batch(("page_table", "seq_lens", ""), page_table, seq_lens)
    _attend(q, shape, cache, batch, product(q_scale=q_scale, kv_scale=kv_scale), kv_scale, output)


def _check_same_memory(k_cache: Tensor, v_cache: Tensor, latent: int) -> None:
    shape = check_tensor("v_cache", v_cache, (k_cache.dtype,), k_cache.ndim)
    if (
        shape[:-1] != k_cache.shape[:-1]
        or shape[-1] not in (latent, k_cache.shape[-1])
        or (v_cache.data_ptr(), v_cache.stride()) != (k_cache.data_ptr(), k_cache.stride())
    ):
        raise ValueError(f"v_cache is another tensor, but must be k_cache or a view of its first {latent} columns")


def _xqa_pages(k_cache: Tensor, page_size: int) -> Tensor:
    """XQA's cache is a list of tokens, or of pages with or without an axis for the one head."""
    if k_cache.ndim == 2:
        slots, width = k_cache.shape
        if slots % page_size:
            raise ValueError(f"k_cache has {slots} rows, but needs a multiple of page_size, {page_size}")
        return k_cache.view(slots // page_size, page_size, width)
    if k_cache.ndim == 4:
        if 1 not in k_cache.shape[1:3]:
            raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}, but needs one head, on axis 1 or 2")
        k_cache = k_cache.flatten(1, 2)
    check_restated("page_size", page_size, k_cache.shape[1], "k_cache")
    return k_cache


class BatchMLADecodeCuteDSLWrapper:
    """The dense form of `trtllm_batch_decode_with_kv_cache_mla`, with its sizes and dtypes fixed by `plan`."""

    def __init__(self, workspace_buffer: Tensor) -> None:
        self._planned: tuple[Layer, torch.dtype] | None = None

    @flashinfer_api
    def plan(
        self,
        kv_lora_rank: int = 512,
        qk_rope_head_dim: int = 64,
        num_heads: int = 128,
        page_size: int = 1,
        q_dtype: DType = torch.bfloat16,
        out_dtype: DType = None,
        is_var_seq: bool = True,
        enable_pdl: bool | None = None,
        variant: object = None,
    ) -> None:
        """The cache has `q_dtype` too. So has the output by default, or bf16 if that is FP8."""
        refuse_unimplemented(variant=variant)
        sizes = dict(kv_lora_rank=kv_lora_rank, qk_rope_head_dim=qk_rope_head_dim)
        layer = planned_layer(num_heads, page_size, "q_dtype", q_dtype, **sizes)
        self._planned = layer, as_dtype("out_dtype", out_dtype, result_dtype(layer.q_dtype), ROW_DTYPES)

    @public
    def run(
        self,
        q: Tensor,
        kv_cache: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_seq_len: int,
        softmax_scale: Scale,
        output_scale: Scale = 1.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return `[requests, queries, heads, latent]` for `q` of shape `[requests, queries, heads, latent + rope]`."""
        if self._planned is None:
            raise RuntimeError("run needs a plan: call plan first")
        (dtype, _, heads, page_size, latent, rope), out_dtype = self._planned
        check_planned("q", q, dtype, (heads, latent + rope), 4)
        check_planned("kv_cache", kv_cache, dtype, (page_size, latent + rope), 3, 4)
        if out is not None:
            check_tensor("out", out, (out_dtype,))
        batch = table_batch(_TABLE_NAMES, block_tables, seq_lens)
        return cast(Tensor, _attend(q, q.shape, _pages(kv_cache), batch, softmax_scale, output_scale, out, out_dtype))
