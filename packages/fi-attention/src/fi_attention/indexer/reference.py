import math

import torch
from torch import Tensor

from fi_attention.gqa.reference import owned_keys, owned_queries
from fi_attention.kv_cache.reference import require
from fi_core.formats import quantize_blocks

SCALE_BYTES = 4
MAX_KV_LEN = 2**24  # one query's scores must fit in scratch


def keys_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of their bytes, each `[pages, page_size, bytes]`."""
    pages, page_size, _, width = cache.shape
    sizes = width - SCALE_BYTES, SCALE_BYTES
    keys, scales = torch.split(cache.view(torch.uint8).flatten(1), [page_size * size for size in sizes], 1)
    return keys.view(pages, page_size, sizes[0]), scales.view(pages, page_size, sizes[1])


def select_slots(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    page_ids: Tensor,
    last_page_len: Tensor | None,
    kv_lens: Tensor | None,
    top_k: int,
    max_kv_len: int | None,
) -> Tensor:
    tokens, (pages, page_size) = len(q), cache.shape[:2]
    key_bytes, scale_bytes = keys_and_scales(cache)
    longest = MAX_KV_LEN if max_kv_len is None else max_kv_len
    out = q.new_full((tokens, top_k), -1, dtype=torch.int32)
    owned = owned_keys(cache, kv_indptr, page_ids, last_page_len, kv_lens)

    for request, (first, end) in enumerate(owned_queries(q_indptr, tokens, len(owned))):
        own_pages, kv_len = owned[request]
        if kv_len > longest:
            raise ValueError(f"request {request} has {kv_len} keys, but max_kv_len allows {longest}")
        key = torch.arange(kv_len, device=q.device)
        page, place = own_pages[key // page_size].long(), key % page_size
        require("page_ids", page, (page >= 0) & (page < pages), f"one of {pages} pages")
        keys = key_bytes[page, place].view(torch.float8_e4m3fn).float()
        scales, slots = scale_bytes[page, place].view(torch.float32)[:, 0], page * page_size + place
        for token in range(first, end):
            seen = max(kv_len - (end - 1 - token), 0)
            scores = weights[token] @ (q[token].float() @ keys[:seen].T).relu() * scales[:seen]
            ranked = scores.nan_to_num(-math.inf, math.inf, -math.inf) + 0.0  # the sum turns -0.0 into 0.0
            best = ranked.argsort(descending=True, stable=True)[:top_k]
            out[token, : len(best)] = slots[best.sort().values]
    return out


def append(keys: Tensor, slots: Tensor, cache: Tensor) -> Tensor:
    pages, page_size = cache.shape[:2]
    require("slots", slots, (slots >= -1) & (slots // page_size < pages), f"-1 or one of {pages * page_size} slots")
    tokens = slots != -1
    page, place = slots[tokens] // page_size, slots[tokens] % page_size
    data, scales = quantize_blocks(keys[tokens], "fp8_1x128")
    assert scales is not None
    key_bytes, scale_bytes = keys_and_scales(cache)
    key_bytes[page, place], scale_bytes[page, place] = data.view(torch.uint8), scales.view(torch.uint8)
    return cache
