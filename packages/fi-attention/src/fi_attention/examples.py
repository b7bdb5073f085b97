"""Example calls of attention, RoPE and cache writes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

import fi_attention
from fi_attention import Batch, attention
from fi_attention.adapters.mla.examples import EXAMPLES as _MLA_ADAPTERS
from fi_attention.delta_prefill.examples import EXAMPLES as _DELTA_PREFILL
from fi_attention.delta_step.examples import EXAMPLES as _DELTA_STEP
from fi_attention.indexer.examples import EXAMPLES as _INDEXER
from fi_attention.mamba.examples import EXAMPLES as _MAMBA
from fi_attention.mla.examples import EXAMPLES as _MLA
from fi_core.examples import Bound, Example, Inputs

_Q_HEADS, _KV_HEADS, _PAGE_SIZE = 8, 2, 16
_Q_LENS, _KV_LENS = (200, 1, 70), (200, 33, 900)


def _indptr(make: Inputs, lengths: Sequence[int]) -> torch.Tensor:
    return make.indices(accumulate(lengths, initial=0))


def _pages(make: Inputs, kv_lens: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """A cache of shuffled pages, then its `kv_indptr`, page ids and last page lengths."""
    counts = [-(-length // _PAGE_SIZE) for length in kv_lens]
    cache = make.normal(sum(counts), 2, _PAGE_SIZE, _KV_HEADS, 128)
    last_page_len = make.indices((length - 1) % _PAGE_SIZE + 1 for length in kv_lens)
    return cache, _indptr(make, counts), make.permutation(sum(counts)), last_page_len


def _paged_decode(make: Inputs) -> Bound:
    skewed = (4000, 1, 17, 300, 64)
    cache, kv_indptr, page_ids, last_page_len = _pages(make, skewed)
    batch = Batch.paged(kv_indptr, page_ids, last_page_len)
    return partial(attention, make.normal(len(skewed), _Q_HEADS, 128), cache[:, 0], cache[:, 1], batch)


def _paged_prefill(make: Inputs) -> Bound:
    cache, kv_indptr, page_ids, last_page_len = _pages(make, _KV_LENS)
    batch = Batch.paged(kv_indptr, page_ids, last_page_len, _indptr(make, _Q_LENS))
    return partial(attention, make.normal(sum(_Q_LENS), _Q_HEADS, 128), cache[:, 0], cache[:, 1], batch, causal=True)


def _fp8_cache(make: Inputs, example: Example) -> Bound:
    call = example(make)
    q, k, v, batch = call.args
    k, v = ((4 * x).to(torch.float8_e4m3fn) for x in (k, v))
    return partial(attention, q, k, v, batch, scale=128**-0.5 / 4, out_scale=1 / 4, **call.keywords)


def _masked_prefill(make: Inputs) -> Bound:
    sizes = [-(-q_len * kv_len // 8) for q_len, kv_len in zip(_Q_LENS, _KV_LENS, strict=True)]
    mask = fi_attention.Mask.packed(make.permutation(sum(sizes)).to(torch.uint8), _indptr(make, sizes))
    sinks = make.normal(_Q_HEADS, dtype=torch.float32)
    return partial(attention, *_paged_prefill(make).args, window=500, mask=mask, soft_cap=30.0, sinks=sinks)


def _ragged_prefill(make: Inputs, size: int, dtype: torch.dtype) -> Bound:
    q = make.normal(sum(_Q_LENS), _Q_HEADS, size, dtype=dtype)
    k, v = (make.normal(sum(_KV_LENS), _KV_HEADS, size, dtype=dtype) for _ in range(2))
    batch = Batch.ragged(_indptr(make, _KV_LENS), _indptr(make, _Q_LENS))
    return partial(attention, q, k, v, batch, causal=True, return_lse=True)


def _decode_wrapper(make: Inputs) -> Bound:
    cache, kv_indptr, page_ids, last_page_len = _pages(make, _KV_LENS)
    wrapper = fi_attention.BatchDecodeWithPagedKVCacheWrapper(make.indices([]), "HND")
    wrapper.plan(kv_indptr, page_ids, last_page_len, _Q_HEADS, _KV_HEADS, 128, _PAGE_SIZE, q_data_type=cache.dtype)
    return partial(wrapper.run, make.normal(len(_KV_LENS), _Q_HEADS, 128), cache.transpose(2, 3).contiguous())


def _paged_prefill_wrapper(make: Inputs) -> Bound:
    cache, kv_indptr, page_ids, last_page_len = _pages(make, _KV_LENS)
    tables = _indptr(make, _Q_LENS), kv_indptr, page_ids, last_page_len
    wrapper = fi_attention.BatchPrefillWithPagedKVCacheWrapper(make.indices([]))
    wrapper.plan(*tables, _Q_HEADS, _KV_HEADS, 128, _PAGE_SIZE, causal=True, q_data_type=cache.dtype)
    return partial(wrapper.run, make.normal(sum(_Q_LENS), _Q_HEADS, 128), cache)


def _bidirectional_wrapper(make: Inputs) -> Bound:
    cache, _, page_ids, _ = _pages(make, _KV_LENS)
    wrapper = fi_attention.BatchPrefillWithCausalBidirectionalRangesWrapper(make.indices([]))
    # The mask's size follows the lengths, so they come from the host.
    on_host = Inputs("cpu")
    _, kv_indptr, _, last_page_len = _pages(on_host, _KV_LENS)
    wrapper.plan(_indptr(on_host, _Q_LENS), kv_indptr, page_ids, last_page_len, _Q_HEADS, _KV_HEADS, 128, _PAGE_SIZE)
    ranges = make.indices([8, 30] * sum(_Q_LENS)).view(-1, 2)
    return partial(wrapper.run, make.normal(sum(_Q_LENS), _Q_HEADS, 128), cache, ranges)


def _ragged_prefill_wrapper(make: Inputs) -> Bound:
    q, k, v, *_ = _ragged_prefill(make, 64, torch.bfloat16).args
    wrapper = fi_attention.BatchPrefillWithRaggedKVCacheWrapper(make.indices([]))
    wrapper.plan(_indptr(make, _Q_LENS), _indptr(make, _KV_LENS), _Q_HEADS, _KV_HEADS, 64, q_data_type=q.dtype)
    return partial(wrapper.run, q, k, v, return_lse=True)


def _cute_dsl_wrapper(make: Inputs) -> Bound:
    q, k, v, batch = _ragged_prefill(make, 64, torch.bfloat16).args
    wrapper = fi_attention.BatchPrefillCuteDSLWrapper(make.indices([]))
    wrapper.plan(batch.q_indptr, batch.kv_indptr, _Q_HEADS, _KV_HEADS, 64, q_data_type=q.dtype)
    return partial(wrapper.run, q, k, v, return_lse=True)


def _mixed_wrapper(make: Inputs) -> Bound:
    cache, kv_indptr, page_ids, _ = _pages(make, _KV_LENS)
    tables = _indptr(make, _Q_LENS), kv_indptr, page_ids, make.indices(_KV_LENS)
    wrapper = fi_attention.BatchAttention(device=make.device)
    wrapper.plan(*tables, _Q_HEADS, _KV_HEADS, 128, 128, _PAGE_SIZE, causal=True)
    return partial(wrapper.run, make.normal(sum(_Q_LENS), _Q_HEADS, 128), cache)


def _cascade_wrapper(make: Inputs) -> Bound:
    cache, kv_indptr, page_ids, last_page_len = _pages(make, (64, *_KV_LENS))  # the shared prefix comes first
    q_indptrs = _indptr(make, [sum(_Q_LENS)]), _indptr(make, _Q_LENS)
    tables = q_indptrs, (kv_indptr[:2], kv_indptr[1:]), (page_ids, page_ids), (last_page_len[:1], last_page_len[1:])
    wrapper = fi_attention.MultiLevelCascadeAttentionWrapper(2, make.indices([]))
    wrapper.plan(*tables, _Q_HEADS, _KV_HEADS, 128, _PAGE_SIZE, causal=True, q_data_type=cache.dtype)
    return partial(wrapper.run, make.normal(sum(_Q_LENS), _Q_HEADS, 128), cache)


def _block_sparse_wrapper(make: Inputs) -> Bound:
    q, k, v = make.normal(70, _Q_HEADS, 128), *make.normal(2, 8 * _PAGE_SIZE, _KV_HEADS, 128)
    blocks = _indptr(make, (3, 0, 2)), make.indices([0, 2, 7, 2, 5]), len(q), len(k), 32, _PAGE_SIZE
    wrapper = fi_attention.BlockSparseAttentionWrapper(make.indices([]))
    wrapper.plan(*blocks, _Q_HEADS, _KV_HEADS, 128, q_data_type=q.dtype, o_data_type=q.dtype)
    return partial(wrapper.run, q, k, v)


def _pod_wrapper(make: Inputs) -> Bound:
    q_p, k_p, v_p = _single(make, fi_attention.single_prefill_with_kv_cache, (70,)).args
    cache, kv_indptr, page_ids, last_page_len = _pages(make, _KV_LENS)
    wrapper = fi_attention.PODWithPagedKVCacheWrapper(make.indices([]))
    wrapper.plan(kv_indptr, page_ids, last_page_len, _Q_HEADS, _KV_HEADS, 128, _PAGE_SIZE, q_data_type=cache.dtype)
    q = make.normal(len(_KV_LENS), _Q_HEADS, 128)
    return partial(wrapper.run, q_p, k_p, v_p, q, cache, causal_p=True, return_lse_p=True)


def _projected(make: Inputs, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    heads = make.normal(tokens, _Q_HEADS + 2 * _KV_HEADS, 128)
    return heads[:, :_Q_HEADS], heads[:, _Q_HEADS:-_KV_HEADS], heads[:, -_KV_HEADS:]


def _cos_sin(make: Inputs, rotary_size: int) -> torch.Tensor:
    angles = make.normal(64, rotary_size // 2, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _rope(make: Inputs, rotate: Callable[..., object]) -> Bound:
    query, key, _ = _projected(make, 7)
    return partial(rotate, make.permutation(7), query, key, 128, _cos_sin(make, 128))


def _rope_by_request(make: Inputs, rotate: Callable[..., object]) -> Bound:
    return partial(rotate, *_projected(make, 7)[:2], _indptr(make, (5, 0, 2)), make.indices([0, 9, 120_000]))


def _rope_by_token(make: Inputs, rotate: Callable[..., object]) -> Bound:
    return partial(rotate, *_projected(make, 7)[:2], 20_000 * make.permutation(7), 64, interleave=True)


def _rope_parts(make: Inputs, is_mla: bool) -> tuple[torch.Tensor, ...]:
    size, k_heads = (576, ()) if is_mla else (128, (_KV_HEADS,))
    q, k = make.normal(5, _Q_HEADS, size), make.normal(5, *k_heads, size)
    return q[..., :64], k[..., :64], q[..., 64:], k[..., 64:]


def _rope_quantize(make: Inputs, quantize: Callable[..., object], is_mla: bool) -> Bound:
    parts = _rope_parts(make, is_mla)
    return partial(quantize, *parts, _cos_sin(make, 64), make.permutation(5), not is_mla, quant_scale_kv=4.0)


def _rope_quantize_append(make: Inputs, is_mla: bool) -> Bound:
    _, value, requests, positions, pages, page_ids, kv_indptr, _ = _append(make).args
    shapes = [(len(pages), _PAGE_SIZE, size) for size in (512, 64)] if is_mla else [pages[:, 0].shape] * 2
    cache = tuple(make.normal(*shape, dtype=torch.float8_e4m3fn) for shape in shapes)
    inputs: list[Any] = [*_rope_parts(make, is_mla), None if is_mla else value, _cos_sin(make, 64), positions]
    append: Callable[..., object] = fi_attention.rope_quantize_fp8_append_paged_kv_cache
    return partial(append, *inputs, cache, page_ids, kv_indptr, requests, positions, not is_mla, quant_scale_kv=4.0)


def _rope_and_cache(make: Inputs, rotary_size: int, dtype: torch.dtype) -> Bound:
    cache = tuple(make.normal(3, _PAGE_SIZE, _KV_HEADS, 128, dtype=dtype) for _ in range(2))
    arguments = *_projected(make, 5), make.permutation(5), _cos_sin(make, rotary_size), cache
    return partial(fi_attention.rope_and_cache, *arguments, make.indices([15, 16, 47, 4, -1]))


def _norm_rope_and_cache(make: Inputs) -> Bound:
    call = _rope_and_cache(make, 128, torch.bfloat16)
    q, k, *_ = call.args
    return partial(call, q_norm=make.normal(128), k_norm=make.normal(128), out=q, k_out=k)


def _cache_slots(make: Inputs) -> Bound:
    _, _, requests, positions, _, page_ids, kv_indptr, _ = _append(make).args
    return partial(fi_attention.get_cache_slots, requests, positions, page_ids, kv_indptr, _PAGE_SIZE)


def _locate_tokens(make: Inputs) -> Bound:
    locate = fi_attention.get_batch_indices_positions
    return partial(locate, _indptr(make, _Q_LENS), make.indices(_KV_LENS), sum(_Q_LENS))


def _append(make: Inputs) -> Bound:
    cache, kv_indptr, page_ids, last_page_len = _pages(make, (20, 5))
    key, value = (make.normal(5, _KV_HEADS, 128) for _ in range(2))
    requests, positions = make.indices([0, 0, 0, 1, -1]), make.indices([15, 16, 19, 4, 0])
    append = fi_attention.append_paged_kv_cache
    return partial(append, key, value, requests, positions, cache, page_ids, kv_indptr, last_page_len)


def _table(make: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """An HND cache with keys and values on axis 0, a workspace, and the block tables and lengths of its requests."""
    pages = len(_KV_LENS) * 60
    tables = make.permutation(pages).view(len(_KV_LENS), -1)
    return make.normal(2, pages, _KV_HEADS, _PAGE_SIZE, 128), make.indices([]), tables, make.indices(_KV_LENS)


def _table_decode(make: Inputs, decode: Callable[..., object]) -> Bound:
    cache, *tables = _table(make)
    q = make.normal(len(_KV_LENS), _Q_HEADS, 128)
    return partial(decode, q, cache.transpose(0, 1), *tables, max(_KV_LENS), 0.09, kv_layout="HND")


def _xqa(make: Inputs) -> Bound:
    (k, v), workspace, tables, lengths = _table(make)
    q, out = (make.normal(len(_KV_LENS), 1, _Q_HEADS, 128) for _ in range(2))
    arguments = q, k, v, tables, lengths[:, None], out, workspace, workspace, _KV_HEADS, _PAGE_SIZE
    return partial(fi_attention.xqa, *arguments, kv_layout="HND")


def _cudnn(make: Inputs, attend: Callable[..., object], rows: int, **options: object) -> Bound:
    (k, v), workspace, tables, lengths = _table(make)
    options |= dict(max_sequence_kv=max(_KV_LENS), actual_seq_lens_kv=lengths, block_tables=tables)
    return partial(attend, make.normal(rows, _Q_HEADS, 128), k, v, 0.09, workspace, **options)


def _cudnn_prefill(make: Inputs) -> Bound:
    options = dict(max_token_per_sequence=max(_Q_LENS), actual_seq_lens_q=make.indices(_Q_LENS), return_lse=False)
    return _cudnn(make, fi_attention.cudnn_batch_prefill_with_kv_cache, sum(_Q_LENS), causal=True, **options)


def _context(make: Inputs) -> Bound:
    (k, v), workspace, tables, lengths = _table(make)
    sizes = max(_Q_LENS), max(_KV_LENS), 0.09, 1.0, len(_Q_LENS), _indptr(make, _Q_LENS), _indptr(make, _KV_LENS)
    q = make.normal(sum(_Q_LENS), _Q_HEADS, 128)
    return partial(fi_attention.trtllm_batch_context_with_kv_cache, q, (k, v), workspace, tables, lengths, *sizes)


def _fmha_v2(make: Inputs) -> Bound:
    q, (k, v), workspace, tables, *rest = _context(make).args
    pairs = torch.stack([tables, tables + len(k)], 1)
    arguments: list[Any] = [(q, (k, v)), "Q_PAGED_KV_HND", workspace, *rest, pairs]
    return partial(fi_attention.trtllm_fmha_v2_prefill, *arguments)


def _ragged_deepseek(make: Inputs) -> Bound:
    q, k, v, batch = _ragged_prefill(make, 64, torch.bfloat16).args
    sizes = make.indices(_KV_LENS), max(_Q_LENS), max(_KV_LENS), 0.125, 1.0, 1.0, batch.requests, -1
    arguments = q, k, v, make.indices([]), *sizes, batch.q_indptr, batch.kv_indptr
    return partial(fi_attention.trtllm_ragged_attention_deepseek, *arguments, None, True, True)


def _fmha_v2_deepseek(make: Inputs) -> Bound:
    q, k, v, out = (make.normal(2, 70, heads, 64) for heads in (_Q_HEADS, _KV_HEADS, _KV_HEADS, _Q_HEADS))
    return partial(fi_attention.fmha_v2_prefill_deepseek, q, k, v, out, _Q_HEADS, 64, 70, 0.0, 0.125, return_lse=True)


def _single(make: Inputs, attend: Callable[..., object], rows: tuple[int, ...]) -> Bound:
    k, v = (make.normal(200, _KV_HEADS, 64) for _ in range(2))
    return partial(attend, make.normal(*rows, _Q_HEADS, 64), k, v, window_left=150, return_lse=True)


def _state(make: Inputs, *rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return make.normal(*rows, _Q_HEADS, 128), make.normal(*rows, _Q_HEADS, dtype=torch.float32)


def _merge_in_place(make: Inputs) -> Bound:
    return partial(fi_attention.merge_state_in_place, *_state(make, 7), *_state(make, 7), make.normal(7) > 0)


def _pack_segments(make: Inputs) -> Bound:
    return partial(fi_attention.pack_segments, make.normal(20_000) > 0, _indptr(make, (13, 0, 19_000)), "little")


EXAMPLES: dict[str, Example] = {
    "paged decode, skewed": _paged_decode,
    "paged prefill, size 128": _paged_prefill,
    "paged decode, FP8 cache": partial(_fp8_cache, example=_paged_decode),
    "paged prefill, FP8 cache": partial(_fp8_cache, example=_paged_prefill),
    "paged prefill, mask, cap and sinks": _masked_prefill,
    "ragged prefill, size 64": partial(_ragged_prefill, size=64, dtype=torch.bfloat16),
    "ragged prefill, size 96, fp16": partial(_ragged_prefill, size=96, dtype=torch.float16),
    "decode wrapper, HND": _decode_wrapper,
    "paged prefill wrapper": _paged_prefill_wrapper,
    "ragged prefill wrapper, no mask": _ragged_prefill_wrapper,
    "CuteDSL wrapper": _cute_dsl_wrapper,
    "mixed wrapper": _mixed_wrapper,
    "cascade wrapper": _cascade_wrapper,
    "block-sparse wrapper": _block_sparse_wrapper,
    "POD wrapper": _pod_wrapper,
    "bidirectional wrapper": _bidirectional_wrapper,
    "RoPE": partial(_rope, rotate=fi_attention.apply_rope_with_cos_sin_cache),
    "RoPE in place": partial(_rope, rotate=fi_attention.apply_rope_with_cos_sin_cache_inplace),
    "RoPE by request": partial(_rope_by_request, rotate=fi_attention.apply_rope),
    "RoPE by request, in place": partial(_rope_by_request, rotate=fi_attention.apply_rope_inplace),
    "RoPE by token": partial(_rope_by_token, rotate=fi_attention.apply_rope_pos_ids),
    "RoPE by token, in place": partial(_rope_by_token, rotate=fi_attention.apply_rope_pos_ids_inplace),
    "Llama 3.1 RoPE by request": partial(_rope_by_request, rotate=fi_attention.apply_llama31_rope),
    "Llama 3.1 RoPE by request, in place": partial(_rope_by_request, rotate=fi_attention.apply_llama31_rope_inplace),
    "Llama 3.1 RoPE by token": partial(_rope_by_token, rotate=fi_attention.apply_llama31_rope_pos_ids),
    "Llama 3.1 RoPE by token, in place": partial(
        _rope_by_token, rotate=fi_attention.apply_llama31_rope_pos_ids_inplace
    ),
    "RoPE to FP8": partial(_rope_quantize, quantize=fi_attention.rope_quantize_fp8, is_mla=False),
    "RoPE to FP8, MLA": partial(_rope_quantize, quantize=fi_attention.mla_rope_quantize_fp8, is_mla=True),
    "RoPE to an FP8 cache": partial(_rope_quantize_append, is_mla=False),
    "RoPE to an FP8 cache, MLA": partial(_rope_quantize_append, is_mla=True),
    "norm, RoPE and cache write": _norm_rope_and_cache,
    "partial RoPE and FP8 cache write": partial(_rope_and_cache, rotary_size=64, dtype=torch.float8_e4m3fn),
    "cache slots": _cache_slots,
    "token positions": _locate_tokens,
    "cache append": _append,
    "single prefill": partial(_single, attend=fi_attention.single_prefill_with_kv_cache, rows=(70,)),
    "single decode": partial(_single, attend=fi_attention.single_decode_with_kv_cache, rows=()),
    "trtllm decode": partial(_table_decode, decode=fi_attention.trtllm_batch_decode_with_kv_cache),
    "xqa batch decode": partial(_table_decode, decode=fi_attention.xqa_batch_decode_with_kv_cache),
    "xqa": _xqa,
    "cudnn decode": partial(_cudnn, attend=fi_attention.cudnn_batch_decode_with_kv_cache, rows=len(_KV_LENS)),
    "cudnn prefill": _cudnn_prefill,
    "trtllm context": _context,
    "fmha v2, ids for K and V": _fmha_v2,
    "ragged deepseek": _ragged_deepseek,
    "fmha v2 deepseek": _fmha_v2_deepseek,
    "merge two states": lambda make: partial(fi_attention.merge_state, *_state(make, 7), *_state(make, 7)),
    "merge in place": _merge_in_place,
    "merge many states": lambda make: partial(fi_attention.merge_states, *_state(make, 7, 20)),
    "pack bits": lambda make: partial(fi_attention.packbits, make.normal(20_000) > 0),
    "pack segments": _pack_segments,
    **_MLA_ADAPTERS,
    **_INDEXER,
    **_MAMBA,
    **_MLA,
    **_DELTA_PREFILL,
    **_DELTA_STEP,
}
