"""Each operator's arguments, under the kernel's names."""

import torch
from torch import Tensor

from fi_attention.rope.specs import frequencies, run
from fi_core import Gpu


def rope(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    query_out: Tensor,
    key_out: Tensor,
) -> None:
    tensors = dict(query=query, key=key, query_out=query_out, key_out=key_out, table=cos_sin_cache, positions=positions)
    run(gpu, "rope", is_neox, head_size, cos_sin_cache.shape[1], tensors, {})


def rope_from_theta(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    indptr: Tensor | None,
    rotary_size: int,
    is_neox: bool,
    theta: float,
    scale: float,
    low_freq_factor: float | None,
    high_freq_factor: float | None,
    old_context_len: int | None,
    q_out: Tensor,
    k_out: Tensor,
) -> None:
    tensors = dict(query=q, key=k, query_out=q_out, key_out=k_out, positions=positions, indptr=indptr)
    numbers = frequencies(rotary_size, theta, scale, low_freq_factor, high_freq_factor, old_context_len)
    run(gpu, "rope_from_theta", is_neox, q.shape[2], rotary_size, tensors, numbers)


def rope_quantize(
    gpu: Gpu,
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool,
    dtype: torch.dtype,
    q_scale: float,
    kv_scale: float,
    q_rope_out: Tensor,
    k_rope_out: Tensor,
    q_nope_out: Tensor,
    k_nope_out: Tensor,
) -> None:
    tensors = dict(
        query=q_rope,
        key=k_rope,
        query_nope=q_nope,
        key_nope=k_nope,
        query_out=q_rope_out,
        key_out=k_rope_out,
        query_nope_out=q_nope_out,
        key_nope_out=k_nope_out,
        table=cos_sin_cache,
        positions=pos_ids,
    )
    size = cos_sin_cache.shape[1]
    run(gpu, "rope_quantize", is_neox, size, size, tensors, dict(query_scale=q_scale, key_scale=kv_scale), "pos_ids")


def rope_quantize_append(
    gpu: Gpu,
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor,
    k_nope: Tensor,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    is_neox: bool,
    q_scale: float,
    kv_scale: float,
    q_rope_out: Tensor,
    q_nope_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
) -> None:
    """With no `v`, this is MLA: `k_cache` takes `k_nope`, and `v_cache` takes `k_rope`."""
    tensors = dict(
        query=q_rope,
        key=k_rope,
        query_nope=q_nope,
        key_nope=k_nope,
        value=v,
        query_out=q_rope_out,
        query_nope_out=q_nope_out,
        key_cache=v_cache if v is None else k_cache,
        key_nope_cache=k_cache,
        value_cache=None if v is None else v_cache,
        table=cos_sin_cache,
        positions=pos_ids,
        batch_indices=batch_indices,
        cache_positions=positions,
        kv_indices=kv_indices,
        kv_indptr=kv_indptr,
    )
    size, scales = cos_sin_cache.shape[1], dict(query_scale=q_scale, key_scale=kv_scale, value_scale=kv_scale)
    run(gpu, "rope_quantize_append", is_neox, size, size, tensors, scales, "pos_ids")


def rope_and_cache(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin_cache: Tensor,
    slots: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    weight_offset: float,
    is_neox: bool,
    k_scale: float,
    v_scale: float,
    out: Tensor,
    k_out: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
) -> None:
    tensors = dict(
        query=q,
        key=k,
        value=v,
        query_out=out,
        key_out=k_out,
        key_cache=k_cache,
        value_cache=v_cache,
        table=cos_sin_cache,
        query_weight=q_norm,
        key_weight=k_norm,
        positions=positions,
        slots=slots,
    )
    numbers = dict(key_scale=1 / k_scale, value_scale=1 / v_scale, eps=eps, weight_offset=weight_offset)
    run(gpu, "rope_and_cache", is_neox, q.shape[2], cos_sin_cache.shape[1], tensors, numbers)
