"""FlashInfer's names for RoPE with computed angles, and with FP8 output."""

import torch
from torch import Tensor

from fi_attention.kv_cache import check_page_lookup
from fi_attention.kv_cache.layout import PagedCache, check_layout, checked_cache
from fi_attention.rope import check_positive, rope_from_theta, rope_quantize, rope_quantize_append
from fi_core import public
from fi_core.checks import FLOATS, FP8S, INDICES, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate

_Llama = tuple[float, float, int]  # the low factor, the high factor and the old context length


@public
def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Return the `[tokens, heads, size]` queries and keys, rotated.

    Request `b` has the tokens `indptr[b]:indptr[b + 1]`, and the first is at position `offsets[b]`. Pair `i` of the
    first `rotary_dim` features turns by `position * rope_theta ** (-2 * i / rotary_dim) / rope_scale`.
    """
    return _rotate(q, k, (indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta)


@public
def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, written over `q` and `k`."""
    _rotate(q, k, (indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta, in_place=True)


@public
def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope`, with a position for each token."""
    return _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


@public
def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, written over `q` and `k`."""
    _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, in_place=True)


@public
def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_rope`, but `rope_scale` slows only the slow pairs.

    It acts in full on those that make under `low_freq_factor` turns in `old_context_len` positions, and fades out up
    to `high_freq_factor` turns.
    """
    llama = low_freq_factor, high_freq_factor, old_context_len
    return _rotate(q, k, (indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta, llama)


@public
def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, written over `q` and `k`."""
    llama = low_freq_factor, high_freq_factor, old_context_len
    _rotate(q, k, (indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta, llama, in_place=True)


@public
def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_llama31_rope`, with a position for each token."""
    llama = low_freq_factor, high_freq_factor, old_context_len
    return _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama)


@public
def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, written over `q` and `k`."""
    llama = low_freq_factor, high_freq_factor, old_context_len
    _rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama, in_place=True)


def _rotate(
    q: Tensor,
    k: Tensor,
    where: Tensor | tuple[Tensor, Tensor],
    rotary_dim: int | None,
    interleave: bool,
    rope_scale: float,
    rope_theta: float,
    llama: _Llama | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    tokens, _, size = q_shape = check_tensor("q", q, FLOATS, 3)
    k_tokens, k_heads, k_size = k_shape = check_tensor("k", k, FLOATS, 3)
    if k_tokens != tokens or k_size != size:
        check_shape("k", k, FLOATS, (tokens, k_heads, size))
    if isinstance(where, tuple):
        indptr, positions = where
        (requests,) = check_tensor("offsets", positions, INDICES, 1)
        check_shape("indptr", indptr, INDICES, (requests + 1,))
    else:
        indptr, positions = None, where
        check_shape("pos_ids", positions, INDICES, (tokens,))
    rotary_dim = size if rotary_dim is None else check_integer("rotary_dim", rotary_dim)
    if rotary_dim % 2 or not 0 < rotary_dim <= size:
        raise ValueError(f"rotary_dim is {rotary_dim}, but must be an even 2 to the head size, {size}")
    check_positive("rope_scale", rope_scale)
    check_positive("rope_theta", rope_theta)
    low, high, old_context_len = llama or (None, None, None)
    if llama:
        if not llama[0] <= llama[1]:
            raise ValueError(f"high_freq_factor is {high}, but must be at least low_freq_factor, {low}")
        check_positive("old_context_len", llama[2])
    q_out, k_out = (q, k) if in_place else (allocate(q, q_shape, q.dtype), allocate(k, k_shape, k.dtype))
    rope_from_theta(
        q, k, positions, indptr, rotary_dim, not interleave, rope_theta, rope_scale, low, high, old_context_len,
        q_out, k_out,
    )  # fmt: skip
    return q_out, k_out


@public
def rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rotate the `rope` parts, multiply all four by their scales, and return them in FP8, in the order given.

    Queries are `[tokens, heads, size]`. So are keys, or `[tokens, size]` for MLA. The `nope` parts may both be None.
    """
    parts, shapes = _checked_parts(q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids)
    dtype = _fp8_dtype(quantize_dtype, q_rope_out, k_rope_out, q_nope_out, k_nope_out)
    outs = (
        check_or_allocate("q_rope_out", q_rope_out, dtype, shapes[0], q_rope),
        check_or_allocate("k_rope_out", k_rope_out, dtype, shapes[1], q_rope),
        check_or_allocate("q_nope_out", q_nope_out, dtype, shapes[2], q_rope),
        check_or_allocate("k_nope_out", k_nope_out, dtype, shapes[3], q_rope),
    )
    rope_quantize(*parts, cos_sin_cache, pos_ids, is_neox, dtype, quant_scale_q, quant_scale_kv, *outs)
    return outs


@public
def mla_rope_quantize_fp8(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    q_rope_out: Tensor | None = None,
    k_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    k_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Another name for `rope_quantize_fp8`."""
    options = is_neox, quantize_dtype, quant_scale_q, quant_scale_kv
    outs = q_rope_out, k_rope_out, q_nope_out, k_nope_out
    return rope_quantize_fp8(q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids, *options, *outs)


@public
def rope_quantize_fp8_append_paged_kv_cache(
    q_rope: Tensor,
    k_rope: Tensor,
    q_nope: Tensor | None,
    k_nope: Tensor | None,
    v: Tensor | None,
    cos_sin_cache: Tensor,
    pos_ids: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    is_neox: bool = True,
    quantize_dtype: torch.dtype | None = None,
    quant_scale_q: float = 1.0,
    quant_scale_kv: float = 1.0,
    page_size: int = 16,
    kv_layout: str = "NHD",
    q_rope_out: Tensor | None = None,
    q_nope_out: Tensor | None = None,
    enable_pdl: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope_quantize_fp8`, which returns the two parts of the queries, and then `append_paged_kv_cache`.

    A cached key is its `rope` part, then its `nope` part, and `v` is scaled like the keys. For MLA, `v` is None and the
    cache is a pair of `[pages, page_size, size]` tensors, for `k_nope` and for `k_rope`.
    """
    parts, shapes = _checked_parts(q_rope, k_rope, q_nope, k_nope, cos_sin_cache, pos_ids)
    dtype = _fp8_dtype(quantize_dtype, q_rope_out, q_nope_out)
    caches = _caches(paged_kv_cache, kv_layout, dtype, shapes[1], shapes[3][-1], v)
    if caches[0].shape[1] != page_size or page_size < 1:
        raise ValueError(
            f"page_size is {page_size}, but must be that of paged_kv_cache, {caches[0].shape[1]}, and not 0"
        )
    lookup = batch_indices, positions, kv_indices, kv_indptr
    check_page_lookup(shapes[0][0], *lookup)
    outs = (
        check_or_allocate("q_rope_out", q_rope_out, dtype, shapes[0], q_rope),
        check_or_allocate("q_nope_out", q_nope_out, dtype, shapes[2], q_rope),
    )
    scales = quant_scale_q, quant_scale_kv
    rope_quantize_append(*parts, v, cos_sin_cache, pos_ids, *lookup, is_neox, *scales, *outs, *caches)
    return outs


def _checked_parts(
    q_rope: Tensor, k_rope: Tensor, q_nope: Tensor | None, k_nope: Tensor | None, cos_sin_cache: Tensor, pos_ids: Tensor
) -> tuple[tuple[Tensor, ...], tuple[tuple[int, ...], ...]]:
    """The four parts, and their shapes. Absent ones have no features."""
    tokens, heads, size = q_shape = check_tensor("q_rope", q_rope, FLOATS, 3)
    k_tokens, *k_heads, k_size = k_shape = check_tensor("k_rope", k_rope, FLOATS, 2, 3)
    if k_tokens != tokens or k_size != size:
        check_shape("k_rope", k_rope, FLOATS, (tokens, *k_heads, size))
    check_shape("pos_ids", pos_ids, INDICES, (tokens,))
    _, columns = check_tensor("cos_sin_cache", cos_sin_cache, FLOATS, 2)
    if size % 2 or size == 0:
        raise ValueError(f"q_rope has shape {tuple(q_shape)}, but its last size must be even and not 0")
    if columns != size:
        raise ValueError(f"cos_sin_cache has {columns} columns, but needs q_rope's {size}")
    q_nope = allocate(q_rope, (tokens, heads, 0), q_rope.dtype) if q_nope is None else q_nope
    k_nope = allocate(k_rope, (tokens, *k_heads, 0), k_rope.dtype) if k_nope is None else k_nope
    found = check_tensor("q_nope", q_nope, FLOATS, 3)
    q_nope_shape, k_nope_shape = (tokens, heads, found[2]), (tokens, *k_heads, found[2])
    if found != q_nope_shape:
        check_shape("q_nope", q_nope, FLOATS, q_nope_shape)
    check_shape("k_nope", k_nope, FLOATS, k_nope_shape)
    return (q_rope, k_rope, q_nope, k_nope), (q_shape, k_shape, q_nope_shape, k_nope_shape)


def _fp8_dtype(dtype: torch.dtype | None, *outs: Tensor | None) -> torch.dtype:
    for out in outs:
        if dtype is None and out is not None and isinstance(out, Tensor):
            dtype = out.dtype
    if dtype is not None and dtype not in FP8S:
        raise ValueError(f"quantize_dtype, or else the outputs' dtype, is {dtype}, but must be {FP8S[0]} or {FP8S[1]}")
    return dtype or torch.float8_e4m3fn


def _caches(
    paged_kv_cache: PagedCache,
    kv_layout: str,
    dtype: torch.dtype,
    k_rope_shape: tuple[int, ...],
    nope_size: int,
    v: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, *k_heads, rope_size = k_rope_shape
    if k_heads:
        k_cache, v_cache, heads, k_size, v_size = checked_cache(paged_kv_cache, kv_layout, (dtype,))
        if heads != k_heads[0] or k_size != rope_size + nope_size:
            raise ValueError(
                f"paged_kv_cache has {heads} key heads of size {k_size}, "
                f"but k_rope and k_nope need {k_heads[0]} of size {rope_size + nope_size}"
            )
        check_shape("v", v, FLOATS, (tokens, heads, v_size))
        return k_cache, v_cache

    check_layout(kv_layout)  # with one head, both are the same
    if v is not None:
        raise ValueError("v is given, but must be None for MLA, whose k_rope has 2 dimensions")
    if not isinstance(paged_kv_cache, (tuple, list)) or len(paged_kv_cache) != 2:
        raise TypeError(f"paged_kv_cache is a {type(paged_kv_cache).__name__}, but MLA needs a (ckv, kpe) pair")
    ckv, kpe = paged_kv_cache
    pages, page_size, latent = check_tensor("paged_kv_cache's ckv", ckv, (dtype,), 3)
    if latent != nope_size:
        check_shape("paged_kv_cache's ckv", ckv, (dtype,), (pages, page_size, nope_size))
    check_shape("paged_kv_cache's kpe", kpe, (dtype,), (pages, page_size, rope_size))
    return ckv, kpe
