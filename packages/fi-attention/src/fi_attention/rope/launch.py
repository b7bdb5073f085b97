"""Each operator's arguments, under the kernel's names."""

import torch
from torch import Tensor

from fi_attention.rope.specs import Form, frequencies
from fi_core import Gpu

_PARTS, _PAGE_LOOKUP = "query key query_nope key_nope table", "batch_indices cache_positions kv_indices kv_indptr"
_ROPE = Form("rope", "query key table", "positions query_out key_out")
_FROM_THETA = Form("rope_from_theta", "query key", "positions indptr query_out key_out", "ratio base gain slope bias")
_QUANTIZE = Form(
    "rope_quantize",
    _PARTS,
    "positions query_out key_out query_nope_out key_nope_out",
    "query_scale key_scale",
    positions="pos_ids",
)
_APPEND, _APPEND_LATENT = (
    Form(
        "rope_quantize_append",
        f"{_PARTS} key_nope_cache key_cache {values}",
        f"positions {_PAGE_LOOKUP} query_out query_nope_out",
        "query_scale key_scale value_scale",
        positions="pos_ids",
    )
    for values in ("value value_cache", "")
)
_AND_CACHE = Form(
    "rope_and_cache",
    "query key value table key_cache value_cache",
    "positions slots query_weight key_weight query_out key_out",
    "key_scale value_scale eps weight_offset",
)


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
    _ROPE.launch(gpu, is_neox, (query, key, cos_sin_cache), (positions, query_out, key_out), size=head_size)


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
    numbers = frequencies(rotary_size, theta, scale, low_freq_factor, high_freq_factor, old_context_len)
    _FROM_THETA.launch(gpu, is_neox, (q, k), (positions, indptr, q_out, k_out), numbers, rotary=rotary_size)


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
    others = pos_ids, q_rope_out, k_rope_out, q_nope_out, k_nope_out
    _QUANTIZE.launch(gpu, is_neox, (q_rope, k_rope, q_nope, k_nope, cos_sin_cache), others, (q_scale, kv_scale))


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
    form, written = (_APPEND_LATENT, (v_cache,)) if v is None else (_APPEND, (k_cache, v, v_cache))
    rows = q_rope, k_rope, q_nope, k_nope, cos_sin_cache, k_cache, *written
    others = pos_ids, batch_indices, positions, kv_indices, kv_indptr, q_rope_out, q_nope_out
    form.launch(gpu, is_neox, rows, others, (q_scale, kv_scale, kv_scale))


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
    rows, others = (q, k, v, cos_sin_cache, k_cache, v_cache), (positions, slots, q_norm, k_norm, out, k_out)
    _AND_CACHE.launch(gpu, is_neox, rows, others, (1 / k_scale, 1 / v_scale, eps, weight_offset))
