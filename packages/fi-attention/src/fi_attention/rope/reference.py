import math

import torch

from fi_attention.kv_cache.reference import append, locate_tokens, require, write_slots


def _require_rows(name: str, positions: torch.Tensor, table: torch.Tensor) -> None:
    is_valid = (positions >= 0) & (positions < len(table))
    require(name, positions, is_valid, f"one of the {len(table)} rows of cos_sin_cache")


def _scaled(values: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """FP8 saturates."""
    most = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    return (values.float() * scale).clamp(-most, most).to(dtype)


def rope(
    query: torch.Tensor,
    key: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    head_size: int,
    is_neox: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    rotary_size = cos_sin_cache.shape[1]
    _require_rows("positions", positions, cos_sin_cache)
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    half = rotary_size // 2
    first = slice(0, half) if is_neox else slice(0, rotary_size, 2)
    second = slice(half, rotary_size) if is_neox else slice(1, rotary_size, 2)

    def rotate(tensor: torch.Tensor) -> torch.Tensor:
        heads = torch.unflatten(tensor.flatten(1), 1, (-1, head_size)).to(torch.float32, copy=True)
        x, y = heads[..., first], heads[..., second]
        heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin
        return heads.reshape(tensor.shape).to(tensor.dtype)

    return rotate(query), rotate(key)


def rope_from_theta(
    q: torch.Tensor,
    k: torch.Tensor,
    positions: torch.Tensor,
    indptr: torch.Tensor | None,
    rotary_size: int,
    is_neox: bool,
    theta: float,
    scale: float,
    low_freq_factor: float | None,
    high_freq_factor: float | None,
    old_context_len: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.arange(len(q), device=q.device)
    if indptr is not None:  # `positions` has those of the requests' first tokens
        _, positions = locate_tokens(indptr, positions.long() + indptr.diff(), tokens)
    frequencies = theta ** -(torch.arange(0, rotary_size, 2, dtype=torch.float64, device=q.device) / rotary_size)
    kept = torch.zeros_like(frequencies)
    if low_freq_factor is not None and high_freq_factor is not None and old_context_len is not None:
        turns = frequencies * old_context_len / math.tau
        kept = ((turns - low_freq_factor) / max(high_freq_factor - low_freq_factor, 1e-9)).clamp(0, 1)
    angles = positions[:, None] * frequencies * (kept + (1 - kept) / scale)
    return rope(q, k, tokens, torch.cat([angles.cos(), angles.sin()], 1), q.shape[2], is_neox)


def rope_quantize(
    q_rope: torch.Tensor,
    k_rope: torch.Tensor,
    q_nope: torch.Tensor,
    k_nope: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    pos_ids: torch.Tensor,
    is_neox: bool,
    dtype: torch.dtype,
    q_scale: float,
    kv_scale: float,
) -> tuple[torch.Tensor, ...]:
    _require_rows("pos_ids", pos_ids, cos_sin_cache)
    q_rope, k_rope = rope(q_rope.float(), k_rope.float(), pos_ids, cos_sin_cache, q_rope.shape[2], is_neox)
    parts = (q_rope, q_scale), (k_rope, kv_scale), (q_nope, q_scale), (k_nope, kv_scale)
    return tuple(_scaled(part, scale, dtype) for part, scale in parts)


def rope_quantize_append(
    q_rope: torch.Tensor,
    k_rope: torch.Tensor,
    q_nope: torch.Tensor,
    k_nope: torch.Tensor,
    v: torch.Tensor | None,
    cos_sin_cache: torch.Tensor,
    pos_ids: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    is_neox: bool,
    q_scale: float,
    kv_scale: float,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    q_rope, k_rope, q_nope, k_nope = rope_quantize(
        q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids, is_neox, k_cache.dtype, q_scale, kv_scale
    )
    rows = (k_nope, k_rope) if v is None else (torch.cat([k_rope, k_nope], 2), _scaled(v, kv_scale, v_cache.dtype))
    return q_rope, q_nope, *append(*rows, batch_indices, positions, kv_indices, kv_indptr, k_cache, v_cache)


def rope_and_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    slots: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    is_neox: bool,
    k_scale: float,
    v_scale: float,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    def norm(x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is None:
            return x
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.float() + weight_offset)

    query, key = rope(norm(q.float(), q_norm), norm(k.float(), k_norm), positions, cos_sin_cache, q.shape[2], is_neox)
    rows = _scaled(key, 1 / k_scale, k_cache.dtype), _scaled(v, 1 / v_scale, v_cache.dtype)
    return query.to(q.dtype), key.to(k.dtype), *write_slots(*rows, slots, k_cache, v_cache)
