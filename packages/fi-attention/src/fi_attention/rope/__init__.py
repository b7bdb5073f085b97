"""Rotary position embedding of queries and keys, alone or between their norm and the cache write."""

from numbers import Real

import torch

from fi_attention.kv_cache.layout import PagedCache, checked_cache
from fi_attention.rope import launch, reference
from fi_core import Operator, public
from fi_core.checks import FLOATS, FP8S, INDICES, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate

_rope = Operator("rope", reference=reference.rope, launcher=launch.rope, writes=["query_out", "key_out"])
_rope_and_cache = Operator(
    "rope_and_cache",
    reference=reference.rope_and_cache,
    launcher=launch.rope_and_cache,
    writes=["out", "k_out", "k_cache", "v_cache"],
)
# The names for these three are in adapters/rope.py.
rope_from_theta = Operator(
    "rope_from_theta", reference=reference.rope_from_theta, launcher=launch.rope_from_theta, writes=["q_out", "k_out"]
)
rope_quantize = Operator(
    "rope_quantize",
    reference=reference.rope_quantize,
    launcher=launch.rope_quantize,
    writes=["q_rope_out", "k_rope_out", "q_nope_out", "k_nope_out"],
)
rope_quantize_append = Operator(
    "rope_quantize_append",
    reference=reference.rope_quantize_append,
    launcher=launch.rope_quantize_append,
    writes=["q_rope_out", "q_nope_out", "k_cache", "v_cache"],
)
_CACHE_DTYPES = (*FLOATS, *FP8S)


@public
def rope_and_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    paged_kv_cache: PagedCache,
    slots: torch.Tensor,
    *,
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    is_neox: bool = True,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    kv_layout: str = "NHD",
    out: torch.Tensor | None = None,
    k_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Normalise and rotate the `[tokens, heads, size]` queries and keys, cache keys and values, and return the queries.

    With a weight in `q_norm` or `k_norm`, a head first gets an RMS norm, times `weight + weight_offset`. The rotation
    is that of `apply_rope_with_cos_sin_cache`. Token `t` goes to `slots[t]`, which is `page * page_size + place`, or
    -1 for padding. The cache may be FP8, and gets `k / k_scale` and `v / v_scale`.

    `out` may be `q`. If given, `k_out` gets the rotated keys too, unscaled, and may be `k`.
    """
    k_cache, v_cache, heads, size, v_size = checked_cache(paged_kv_cache, kv_layout, _CACHE_DTYPES)
    tokens, q_heads, q_size = check_tensor("q", q, FLOATS, 3)
    if q_size != size:
        check_shape("q", q, FLOATS, (tokens, q_heads, size))
    check_shape("k", k, FLOATS, (tokens, heads, size))
    check_shape("v", v, FLOATS, (tokens, heads, v_size))
    check_shape("positions", positions, INDICES, (tokens,))
    check_shape("slots", slots, INDICES, (tokens,))
    _check_table(cos_sin_cache, size)
    if q_norm is not None:
        check_shape("q_norm", q_norm, FLOATS, (size,))
    if k_norm is not None:
        check_shape("k_norm", k_norm, FLOATS, (size,))
    if k_out is not None:
        check_shape("k_out", k_out, (k.dtype,), (tokens, heads, size))
    check_positive("k_scale", k_scale)
    check_positive("v_scale", v_scale)
    out = check_or_allocate("out", out, q.dtype, (tokens, q_heads, size), q)
    options = q_norm, k_norm, eps, weight_offset, is_neox, k_scale, v_scale
    _rope_and_cache(q, k, v, positions, cos_sin_cache, slots, *options, out, k_out, k_cache, v_cache)
    return out


@public
def apply_rope_with_cos_sin_cache(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `query` and `key`, each `[tokens, heads * head_size]` or `[tokens, heads, head_size]`, rotated.

    Row `p` of the `[max_position, R]` cache holds the cosines, then the sines, of position `p`. The first `R` features
    of a head rotate, in pairs `(i, i + R / 2)` if `is_neox`, else `(2 * i, 2 * i + 1)`.
    """
    _check(positions, query, key, head_size, cos_sin_cache)
    query_out, key_out = allocate(query, query.shape, query.dtype), allocate(key, key.shape, key.dtype)
    _rope(query, key, positions, cos_sin_cache, head_size, is_neox, query_out, key_out)
    return query_out, key_out


@public
def apply_rope_with_cos_sin_cache_inplace(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> None:
    """`apply_rope_with_cos_sin_cache`, written over `query` and `key`."""
    _check(positions, query, key, head_size, cos_sin_cache)
    _rope(query, key, positions, cos_sin_cache, head_size, is_neox, query, key)


def _check(
    positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor, head_size: int, cos_sin_cache: torch.Tensor
) -> None:
    (tokens,) = check_tensor("positions", positions, INDICES, 1)
    _check_table(cos_sin_cache, head_size)
    for name, tensor in (("query", query), ("key", key)):
        shape = check_tensor(name, tensor, FLOATS, 2, 3)
        if shape[0] != tokens or (shape[1] % head_size if len(shape) == 2 else shape[2] != head_size):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but needs a row for each of {tokens} positions, "
                f"and whole heads of head_size {head_size}"
            )


def _check_table(cos_sin_cache: torch.Tensor, head_size: int) -> None:
    _, rotary_size = check_tensor("cos_sin_cache", cos_sin_cache, FLOATS, 2)
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise ValueError(f"cos_sin_cache has {rotary_size} columns, but needs an even 2 to the head size, {head_size}")


def check_positive(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)):  # Real last: it is slow to test
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a float")
    if not value > 0:
        raise ValueError(f"{name} is {value}, but must be above 0")
