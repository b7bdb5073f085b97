"""How FlashInfer's further names are asked to solve an attention problem."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import fi_attention
import fi_dllm
from fi_bench.attention import Attention, indptr, int32
from fi_bench.attention_calls import workspace
from fi_bench.latent import Latent
from fi_bench.row import Call, Staged


def _tables(problem: Attention, device: torch.device) -> tuple[Tensor, Tensor, int]:
    return problem.block_table(device), int32(problem.kv_lens, device), max(problem.kv_lens)


def _bounds(problem: Attention, device: torch.device) -> dict[str, Any]:
    """What the trtllm family's prefills share."""
    return dict(
        workspace_buffer=workspace(device), seq_lens=int32(problem.kv_lens, device), max_q_len=max(problem.q_lens),
        max_kv_len=max(problem.kv_lens), bmm1_scale=problem.qk_dim**-0.5, bmm2_scale=1.0,
        batch_size=len(problem.q_lens), cum_seq_lens_q=indptr(problem.q_lens, device),
        cum_seq_lens_kv=indptr(problem.kv_lens, device),
    )  # fmt: skip


def _decode(decode: Call, problem: Attention, device: torch.device) -> Call:
    arguments = workspace(device), *_tables(problem, device), problem.qk_dim**-0.5
    return lambda q, k, v: decode(q, (k, v), *arguments, kv_layout="NHD")


def trtllm_batch_decode_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    return _decode(fi_attention.trtllm_batch_decode_with_kv_cache, problem, device)


def xqa_batch_decode_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    return _decode(fi_attention.xqa_batch_decode_with_kv_cache, problem, device)


def cudnn_batch_decode_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    """Its cache is HND. Making that view is not timed."""
    table, lengths, longest = _tables(problem, device)
    decode = partial(
        fi_attention.cudnn_batch_decode_with_kv_cache, scale=problem.qk_dim**-0.5, workspace_buffer=workspace(device),
        max_sequence_kv=longest, actual_seq_lens_kv=lengths, block_tables=table,
    )  # fmt: skip
    return Staged(lambda q, k, v: partial(decode, q, k.transpose(1, 2), v.transpose(1, 2)))


def trtllm_batch_context_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    options = _bounds(problem, device)
    options.update(block_tables=problem.block_table(device), kv_layout="NHD")
    return lambda q, k, v: fi_attention.trtllm_batch_context_with_kv_cache(q, (k, v), **options)


def batch_attention(problem: Attention, device: torch.device) -> Call:
    tables = indptr(problem.q_lens, device), *problem.page_tables(device)[:2], int32(problem.kv_lens, device)
    sizes = problem.heads, problem.kv_heads, problem.qk_dim, problem.v_dim, problem.page_size
    wrapper = fi_attention.BatchAttention("NHD", device)
    wrapper.plan(*tables, *sizes, causal=True, q_data_type=problem.dtype, kv_data_type=problem.kv_dtype)
    return lambda q, k, v: wrapper.run(q, (k, v))[0]


def trtllm_ragged_attention_deepseek(problem: Attention, device: torch.device) -> Call:
    options: dict[str, Any] = dict(o_sf_scale=-1, window_left=-1, enable_pdl=None, is_causal=True, return_lse=False)
    return partial(fi_attention.trtllm_ragged_attention_deepseek, **_bounds(problem, device), **options)


def cudnn_batch_prefill_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    options: dict[str, Any] = dict(
        scale=problem.qk_dim**-0.5, workspace_buffer=workspace(device), max_token_per_sequence=max(problem.q_lens),
        max_sequence_kv=max(problem.kv_lens), causal=True, return_lse=False, batch_offsets_units="tokens",
        batch_offsets_q=indptr(problem.q_lens, device), batch_offsets_k=indptr(problem.kv_lens, device),
    )  # fmt: skip
    return lambda q, k, v: fi_attention.cudnn_batch_prefill_with_kv_cache(q, k, v, **options)[0]


def single_prefill_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    return partial(fi_attention.single_prefill_with_kv_cache, causal=True)


def single_decode_with_kv_cache(problem: Attention, device: torch.device) -> Call:
    return Staged(lambda q, k, v: partial(fi_attention.single_decode_with_kv_cache, q[0], k, v))


def block_extend_attention_with_offset(problem: Attention, device: torch.device) -> Call:
    """Needs one whole prompt."""
    return partial(fi_dllm.block_extend_attention_with_offset, dllm_block_size=problem.block)


def xqa_batch_decode_with_kv_cache_mla(problem: Latent, device: torch.device) -> Call:
    arguments = workspace(device), 128, problem.v_dim, problem.qk_dim - problem.v_dim, *_tables(problem, device)
    decode = partial(fi_attention.xqa_batch_decode_with_kv_cache_mla, bmm1_scale=problem.scale)
    return Staged(lambda q, cache: partial(decode, q[:, None], cache, *arguments))
