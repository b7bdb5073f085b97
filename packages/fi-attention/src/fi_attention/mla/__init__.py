"""Latent attention (MLA): every head reads one cached vector for each token, as both its key and its value."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from fi_attention.gqa.arguments import CACHE_DTYPES, ROW_DTYPES, check_rows
from fi_attention.gqa.batch import Batch
from fi_attention.mla import launch, reference
from fi_attention.mla.dimensions import LATENT_SIZES, SIZES_BY_WIDTH
from fi_core import Operator, public
from fi_core.callers import with_origin
from fi_core.checks import FP8S, INDICES, check_tensor

__all__ = ["latent_attention"]

Parts = Tensor | tuple[Tensor, Tensor]
_NO_BATCH = Batch()
_latent_attention = Operator(
    "latent_attention", reference=reference.latent_attention, launcher=launch.latent_attention, writes=["out", "lse"]
)


class Options(TypedDict, total=False):
    slots: Tensor | None
    causal: bool
    sinks: Tensor | None
    out_scale: float | Tensor
    rope_scale: float
    out: Tensor | None
    out_dtype: torch.dtype | None
    lse: Tensor | None


def _split(
    name: str, value: Parts, dtypes: Sequence[torch.dtype]
) -> tuple[Tensor, Tensor | None, torch.Size, tuple[int, int]]:
    """Its latent and rope parts, a shape that has their leading sizes, and their widths, which may be unsupported."""
    if not isinstance(value, (tuple, list)):
        shape = check_tensor(name, value, dtypes, 3)
        sizes = SIZES_BY_WIDTH.get(shape[2]) or (shape[2], 0)
        latent, rope = value.split_with_sizes(sizes, 2) if sizes[1] else (value, None)
        return latent, rope, shape, sizes
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} parts, but must be one tensor, or its latent and rope parts")
    latent, rope = value
    shape = check_tensor(name, latent, dtypes, 3)
    first, second, rope_size = check_tensor(name + "'s rope part", rope, (latent.dtype,), 3)
    if first != shape[0] or second != shape[1]:
        raise ValueError(f"{_described(name, value)}, but they must agree in their first two sizes")
    return latent, rope if rope_size else None, shape, (shape[2], rope_size)


def _described(name: str, value: Parts) -> str:
    if isinstance(value, Tensor):
        return f"{with_origin(name, value)} has shape {tuple(value.shape)}"
    # With the argument's own name in the text, only another name is added.
    parts = (with_origin(f"{name} shape {tuple(part.shape)}", part).removeprefix(f"{name} ") for part in value)
    return f"{name} has parts of {' and '.join(parts)}"


def _size_error(q: Parts, cache: Parts, agree: bool) -> ValueError:
    supported = ", ".join(f"{latent + rope} = {latent} + {rope}" for latent, rope in LATENT_SIZES)
    need = "a supported size" if agree else "the same size"
    return ValueError(
        f"{_described('q', q)} and {_described('cache', cache)}, but they need {need}. "
        f"The supported sizes, as latent + rope, are {supported}"
    )


@overload
def latent_attention(
    q: Parts,
    cache: Parts,
    batch: Batch | None = None,
    *,
    scale: float | Tensor,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def latent_attention(
    q: Parts,
    cache: Parts,
    batch: Batch | None = None,
    *,
    scale: float | Tensor,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def latent_attention(
    q: Parts,
    cache: Parts,
    batch: Batch | None = None,
    *,
    scale: float | Tensor,
    return_lse: bool,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
@public
def latent_attention(
    q: Parts,
    cache: Parts,
    batch: Batch | None = None,
    *,
    scale: float | Tensor,
    slots: Tensor | None = None,
    causal: bool = False,
    sinks: Tensor | None = None,
    out_scale: float | Tensor = 1.0,
    rope_scale: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `out_scale * softmax(scores) @ latent` for each request and head, shaped `[tokens, heads, latent]`.

    `q` is `[tokens, heads, latent + rope]` and `cache` is `[pages, page_size, latent + rope]`; either may be a pair of
    its two parts. The sizes are 512 + 64, 256 + 64 or 512 + 0. A score is
    `scale * (q_latent @ latent + rope_scale * q_rope @ rope)`. `scale` has no default, since it follows from the
    model's head size before absorption. `rope_scale` serves FP8 caches whose parts have different scales.

    Give a paged `batch`, or else `slots`: `[tokens, n]`, each query's own keys as `page * page_size + offset`, with -1
    for padding. The other options are those of `attention`.
    """
    q_latent, q_rope, (tokens, heads, _), sizes = _split("q", q, ROW_DTYPES)
    k, k_rope, cache_shape, cache_sizes = _split("cache", cache, CACHE_DTYPES[q_latent.dtype])
    if sizes != cache_sizes or sizes not in LATENT_SIZES:
        raise _size_error(q, cache, sizes == cache_sizes or sum(sizes) == sum(cache_sizes))
    if cache_shape[1] == 0:
        raise ValueError(f"{_described('cache', cache)}, but needs a page size of 1 or more")
    if rope_scale != 1 and k.dtype not in FP8S:
        raise ValueError(f"rope_scale is {rope_scale}, but must be 1 for a cache of {k.dtype}, which is not FP8")

    if slots is None:
        if not isinstance(batch, Batch):
            raise TypeError(f"batch is a {type(batch).__name__}, but must be a Batch unless slots is given")
        if batch.page_ids is None:
            raise ValueError("batch has no pages, but must come from Batch.paged or Batch.from_table")
    elif batch is not None:
        raise ValueError("batch and slots are both given, but a call needs only one of them")
    elif check_tensor("slots", slots, INDICES, 2)[0] != tokens:
        raise ValueError(f"slots has shape {tuple(slots.shape)}, but needs a row for each of the {tokens} queries")
    elif causal:
        raise ValueError("causal is set, but must not be with slots: list only the keys that each query may see")
    else:
        batch = _NO_BATCH
    requests, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens = batch

    scale, out_scale, device_scale, device_out_scale, out, out_dtype, lse = check_rows(
        q_latent, (tokens, heads, sizes[0]), requests if q_indptr is None else None, sinks, scale, out_scale,
        out, out_dtype, lse, return_lse,
    )  # fmt: skip
    _latent_attention(
        q_latent, q_rope, k, k_rope, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, slots, causal, scale,
        out_scale, rope_scale, out, lse, sinks, device_scale, device_out_scale, out_dtype,
    )  # fmt: skip
    return (out, lse) if return_lse and lse is not None else out
