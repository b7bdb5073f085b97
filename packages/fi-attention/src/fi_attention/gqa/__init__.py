"""Grouped-query attention: one operator for prefill and decode, over ragged or paged keys."""

import math
from numbers import Real
from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fi_attention.gqa import launch, reference
from fi_attention.gqa.arguments import CACHE_DTYPES, ROW_DTYPES, check_rows
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.kernels.work import MAX_KEYS
from fi_attention.gqa.mask import Mask, check_mask
from fi_core import Operator, public
from fi_core.callers import with_origin
from fi_core.checks import check_integer, check_tensor

MAX_HEAD_SIZE = 512
_ONE_REQUEST, _NO_MASK = Batch(), Mask()
_attention = Operator("attention", reference=reference.attention, launcher=launch.attention, writes=["out", "lse"])


class Options(TypedDict, total=False):
    causal: bool
    window: int | None
    mask: Mask | None
    soft_cap: float | None
    sinks: Tensor | None
    scale: float | Tensor | None
    out_scale: float | Tensor
    batch_invariant: bool
    out: Tensor | None
    out_dtype: torch.dtype | None
    lse: Tensor | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch | None = None, *, return_lse: bool, **options: Unpack[Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
@public
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    mask: Mask | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `out_scale * softmax(scale * q @ k.T) @ v` for each request and head, shaped `[tokens, heads, v size]`.

    `q` is `[tokens, heads, size]`. `k` and `v` are `[keys, kv_heads, size]`, or `[pages, page_size, kv_heads, size]`
    for a paged batch; pass a transposed view of a head-major cache. They may be FP8: multiply `scale`, which defaults
    to `size ** -0.5`, by the scales of `q` and `k`, and `out_scale` by that of `v`.

    A request's last query sits at its last key. `causal` hides the keys after a query, `window` those more than that
    many before it, and `mask` any others. `soft_cap` bounds scores by `tanh`. `sinks` holds one more score for each
    head, which has no value. `lse` is the fp32 `[tokens, heads]` log-sum-exp of the scores, in base 2. A row that sees
    no key gives 0. With `batch_invariant`, a request's bits do not depend on the other requests.
    """
    if batch is None:
        batch = _ONE_REQUEST
    elif not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}, but must be a Batch or None")
    requests, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens = batch
    tokens, heads, size = check_tensor("q", q, ROW_DTYPES, 3)
    k_shape = check_tensor("k", k, CACHE_DTYPES[q.dtype], 3 if page_ids is None else 4)
    v_shape = check_tensor("v", v, (k.dtype,), len(k_shape))
    kv_heads, v_size = k_shape[-2], v_shape[-1]

    if k_shape[-1] != size or kv_heads == 0 or heads % kv_heads or k_shape[1] == 0:
        raise ValueError(
            f"{with_origin('k', k)} has shape {tuple(k_shape)}, but for {with_origin('q', q)} of shape "
            f"{tuple(q.shape)} it needs head size {size}, a head count that divides {heads}, and no empty pages"
        )
    if v_shape != k_shape and v_shape[:-1] != k_shape[:-1]:
        raise ValueError(
            f"{with_origin('v', v)} has shape {tuple(v_shape)}, but must match {with_origin('k', k)}, "
            f"{tuple(k_shape)}, up to the head size"
        )
    if not (0 < size <= MAX_HEAD_SIZE and 0 < v_size <= MAX_HEAD_SIZE):
        names = f"{with_origin('q', q)} and {with_origin('v', v)}"
        raise ValueError(f"{names} have head sizes {size} and {v_size}, but need sizes from 1 to {MAX_HEAD_SIZE}")

    if mask is None:
        mask = _NO_MASK
    else:
        check_mask(mask, requests, tokens, causal)
    if window is not None:
        window = min(check_integer("window", window, 0), MAX_KEYS)
    # Testing for Real is slow, and the operator refuses other types.
    if soft_cap is not None and isinstance(soft_cap, Real) and not 0 < float(soft_cap) < math.inf:
        raise ValueError(f"soft_cap is {soft_cap}, but must be positive and finite, or None")
    scale, out_scale, device_scale, device_out_scale, out, out_dtype, lse = check_rows(
        q, (tokens, heads, v_size), requests if q_indptr is None else None, sinks,
        size**-0.5 if scale is None else scale, out_scale, out, out_dtype, lse, return_lse,
    )  # fmt: skip
    _attention(
        q, k, v, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, causal, scale, out_scale, out, lse, window,
        *mask, soft_cap, sinks, device_scale, device_out_scale, out_dtype, batch_invariant,
    )  # fmt: skip
    return (out, lse) if return_lse and lse is not None else out
