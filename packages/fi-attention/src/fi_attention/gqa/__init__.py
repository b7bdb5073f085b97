"""Grouped-query attention: one operator for prefill and decode, over ragged or paged keys."""

from typing import Literal, overload

import torch

from fi_attention.gqa import launch, reference
from fi_attention.gqa.batch import Batch
from fi_core import Operator, public
from fi_core.checks import FLOATS, check_or_allocate, check_shape, check_tensor

MAX_HEAD_SIZE = 512
_ONE_REQUEST = Batch()
_attention = Operator("attention", reference=reference.attention, launcher=launch.attention, writes=["out", "lse"])


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: Literal[False] = False,
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
@public
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batch: Batch | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Return `out_scale * softmax(scale * q @ k.T) @ v` for each request and head, shaped `[tokens, heads, v size]`.

    `q` is `[tokens, heads, size]`. `k` and `v` are `[keys, kv_heads, size]`, or `[pages, page_size, kv_heads, size]`
    for a paged batch; pass a transposed view of a head-major cache. `scale` defaults to `size ** -0.5`. The causal mask
    puts a request's last query at its last key. `lse` is the fp32 `[tokens, heads]` log-sum-exp of the scores, in base
    2. A row that sees no key gives 0 and `-inf`.
    """
    if batch is None:
        batch = _ONE_REQUEST
    elif not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}, but must be a Batch or None")
    requests, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens = batch
    tokens, heads, size = check_tensor("q", q, FLOATS, 3)
    dtypes = (q.dtype,)
    k_shape = check_tensor("k", k, dtypes, 3 if page_ids is None else 4)
    v_shape = check_tensor("v", v, dtypes, len(k_shape))
    kv_heads, v_size = k_shape[-2], v_shape[-1]

    if k_shape[-1] != size or kv_heads == 0 or heads % kv_heads or k_shape[1] == 0:
        raise ValueError(
            f"k has shape {tuple(k_shape)}, but for q of shape {tuple(q.shape)} it needs head size {size}, "
            f"a head count that divides {heads}, and no empty pages"
        )
    if v_shape != k_shape and v_shape[:-1] != k_shape[:-1]:
        raise ValueError(f"v has shape {tuple(v_shape)}, but must match k, {tuple(k_shape)}, up to the head size")
    if not (0 < size <= MAX_HEAD_SIZE and 0 < v_size <= MAX_HEAD_SIZE):
        raise ValueError(f"q and v have head sizes {size} and {v_size}, but need sizes from 1 to {MAX_HEAD_SIZE}")
    if q_indptr is None and (tokens % requests if requests else tokens):
        raise ValueError(f"q has {tokens} rows, but with no q_indptr it needs the same number for each of {requests}")

    out = check_or_allocate("out", out, dtypes[0], (tokens, heads, v_size), q)
    if lse is not None:
        check_shape("lse", lse, (torch.float32,), (tokens, heads))
    elif return_lse:
        lse = q.new_empty((tokens, heads), dtype=torch.float32)
    scale = size**-0.5 if scale is None else scale
    _attention(q, k, v, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, causal, scale, out_scale, out, lse)
    return (out, lse) if return_lse and lse is not None else out
