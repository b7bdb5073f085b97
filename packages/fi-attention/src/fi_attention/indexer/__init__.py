"""The FP8 indexer of DeepSeek-V3.2, which chooses the keys of sparse attention, and the write to its cache."""

import torch
from torch import Tensor

from fi_attention.gqa.batch import Batch
from fi_attention.indexer import launch, reference
from fi_attention.indexer.reference import MAX_KV_LEN, SCALE_BYTES
from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_integer, check_or_allocate, check_shape, check_tensor

__all__ = ["append_index_keys", "select_slots"]

_SIZES, _MAX_HEADS = (32, 64, 128), 128
_select = Operator("select_slots", reference=reference.select_slots, launcher=launch.select_slots, writes=["out"])
_append = Operator("append_index_keys", reference=reference.append, launcher=launch.append, writes=["cache"])


@public
def select_slots(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    batch: Batch,
    top_k: int,
    *,
    max_kv_len: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the slots of each query's `top_k` best keys, as int32 `[tokens, top_k]` for `latent_attention`.

    `q` is e4m3 `[tokens, heads, size]` and `weights` fp32 `[tokens, heads]`; multiply any scale of `q` into `weights`.
    `cache` is that of `append_index_keys`. A key's score is its scale times the sum over heads of
    `weight * relu(q . key)`. A request's last query sits at its last key, and a query sees the keys up to its own.
    Slots come in the order of their keys, padded with -1.

    `max_kv_len` promises that no request is longer. Give it where the batch's tables have room for much more.
    """
    tokens, heads, size = check_tensor("q", q, (torch.float8_e4m3fn,), 3)
    if not 0 < heads <= _MAX_HEADS:
        raise ValueError(f"q has shape {tuple(q.shape)}, but needs 1 to {_MAX_HEADS} heads")
    cache = _checked_cache(cache, size, "q", q)
    check_shape("weights", weights, (torch.float32,), (tokens, heads))
    if not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}, but must be a Batch")
    requests, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens = batch
    if page_ids is None:
        raise ValueError("batch has no pages, but must come from Batch.paged or Batch.from_table")
    if q_indptr is None and (tokens % requests if requests else tokens):
        raise ValueError(f"q has {tokens} rows, but with no q_indptr it needs the same number for each of {requests}")
    top_k = check_integer("top_k", top_k, 0, MAX_KV_LEN)
    if max_kv_len is not None:
        max_kv_len = check_integer("max_kv_len", max_kv_len, 0, MAX_KV_LEN)
    out = check_or_allocate("out", out, torch.int32, (tokens, top_k), q)
    _select(q, cache, weights, q_indptr, kv_indptr, page_ids, last_page_len, kv_lens, top_k, max_kv_len, out)
    return out


@public
def append_index_keys(keys: Tensor, slots: Tensor, cache: Tensor) -> None:
    """Quantise each of the `[tokens, size]` keys to e4m3 with a scale of its own, and store it in its slot.

    `cache` is int8 or uint8, `[pages, page_size, size + 4]` or `[pages, page_size, 1, size + 4]`. Despite that shape,
    a page holds the bytes of all its keys, and then their fp32 scales. A slot of -1 is padding, and is skipped.
    """
    tokens, size = check_tensor("keys", keys, FLOATS, 2)
    check_shape("slots", slots, INDICES, (tokens,))
    _append(keys, slots, _checked_cache(cache, size, "keys", keys))


def _checked_cache(cache: Tensor, size: int, name: str, rows: Tensor) -> Tensor:
    """The cache with its axis of one head."""
    if size not in _SIZES:
        raise ValueError(f"{name} has shape {tuple(rows.shape)}, but needs a last size in {_SIZES}")
    shape, width = check_tensor("cache", cache, (torch.int8, torch.uint8), 3, 4), size + SCALE_BYTES
    if shape[2:] not in ((width,), (1, width)) or shape[1] == 0:
        raise ValueError(
            f"cache has shape {tuple(shape)}, but for {name} of shape {tuple(rows.shape)} it needs "
            f"[pages, page_size, {width}] or [pages, page_size, 1, {width}], and no empty pages"
        )
    strides = cache.stride()
    if strides[-1] != 1 or (shape[1] > 1 and strides[1] != width):
        raise ValueError(f"cache has strides {strides}, but each of its pages must be contiguous")
    return cache if len(shape) == 4 else cache.unsqueeze(2)
