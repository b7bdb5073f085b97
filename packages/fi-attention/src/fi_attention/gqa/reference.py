import itertools
import math

import torch
from torch import Tensor


def _spans(name: str, indptr: Tensor, limit: int) -> list[tuple[int, int]]:
    spans = list(itertools.pairwise(indptr.tolist()))
    for request, (start, end) in enumerate(spans):
        if not 0 <= start <= end <= limit:
            raise ValueError(f"{name} gives request {request} the range {start}:{end}, which must lie in 0:{limit}")
    return spans


def owned_keys(
    k: Tensor, kv_indptr: Tensor | None, page_ids: Tensor | None, last_page_len: Tensor | None, kv_lens: Tensor | None
) -> list[tuple[Tensor, int]]:
    """Each request's pages and its number of keys. Ragged keys count as pages of one."""
    if page_ids is None:
        spans = [(0, len(k))] if kv_indptr is None else _spans("kv_indptr", kv_indptr, len(k))
        return [(torch.arange(start, end, device=k.device), end - start) for start, end in spans]
    page_size = k.shape[1]
    if kv_indptr is None:
        owned = list(page_ids)
    else:
        owned = [page_ids[start:end] for start, end in _spans("kv_indptr", kv_indptr, len(page_ids))]
    if kv_lens is not None:
        name, counts, limits = "kv_lens", kv_lens.tolist(), [len(pages) * page_size for pages in owned]
        lengths = counts
    else:
        assert last_page_len is not None
        counts = [last if len(pages) else 0 for pages, last in zip(owned, last_page_len.tolist(), strict=True)]
        lengths = [max(len(pages) - 1, 0) * page_size + last for pages, last in zip(owned, counts, strict=True)]
        name, limits = "last_page_len", [page_size] * len(owned)
    for request, (count, limit) in enumerate(zip(counts, limits, strict=True)):
        if not 0 <= count <= limit:
            raise ValueError(f"{name}[{request}] is {count}, but must be from 0 to {limit}")
    return list(zip(owned, lengths, strict=True))


def owned_queries(q_indptr: Tensor | None, tokens: int, requests: int) -> list[tuple[int, int]]:
    """Each request's first row and the end of its rows."""
    if q_indptr is None:
        q_indptr = torch.arange(requests + 1, device="cpu") * (tokens // max(requests, 1))
    elif q_indptr[0] != 0:
        raise ValueError(f"q_indptr starts at {int(q_indptr[0])}, but must start at 0")
    return _spans("q_indptr", q_indptr, tokens)


def _gather(cache: Tensor, pages: Tensor, keys: Tensor, request: int) -> Tensor:
    cache = cache if cache.ndim == 4 else cache[:, None]
    page = pages[keys // cache.shape[1]]
    if len(outside := page[(page < 0) | (page >= len(cache))]):
        raise ValueError(f"page_ids gives request {request} page {int(outside[0])}, but there are {len(cache)}")
    return cache[page, keys % cache.shape[1]].float()


def _offset(name: str, offsets: Tensor | None, request: int, default: int) -> int:
    if offsets is None:
        return default
    if not 0 <= offsets[request] <= 2**29:
        raise ValueError(f"{name}[{request}] is {int(offsets[request])}, but must be from 0 to 2^29")
    return int(offsets[request])


def _own_bits(bits: Tensor, indptr: Tensor | None, request: int, first: int, q_len: int, kv_len: int) -> Tensor:
    if bits.ndim == 2:
        if q_len > 8 * bits.shape[1]:
            raise ValueError(f"mask_bits has {8 * bits.shape[1]} bits a row, but request {request} needs {q_len}")
        return bits[first : first + q_len]
    name, start = ("mask_bits", 0) if indptr is None else ("mask_indptr", int(indptr[request]))
    end = start + math.ceil(q_len * kv_len / 8)
    if start < 0 or end > len(bits):
        raise ValueError(f"{name} gives request {request} the bytes {start}:{end}, which must lie in 0:{len(bits)}")
    return bits[start:end]


def _allowed(bits: Tensor, query: Tensor, key: Tensor, q_len: int, kv_len: int) -> Tensor:
    if bits.ndim == 1:
        index = query * kv_len + key
        return (bits[index // 8] >> index % 8) & 1 == 1
    draft = key - (kv_len - q_len)
    return (draft < 0) | ((bits[query, draft.clamp(min=0) // 8] >> draft % 8) & 1 == 1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_indptr: Tensor | None,
    kv_indptr: Tensor | None,
    page_ids: Tensor | None,
    last_page_len: Tensor | None,
    kv_lens: Tensor | None,
    causal: bool,
    scale: float,
    out_scale: float,
    window: int | None = None,
    block: int | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    mask_bits: Tensor | None = None,
    mask_indptr: Tensor | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    device_scale: Tensor | None = None,
    device_out_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), kv_heads = q.shape, k.shape[-2]
    out = q.new_zeros(tokens, heads, v.shape[-1], dtype=torch.float32)
    lse = q.new_full((tokens, heads), -math.inf, dtype=torch.float32)
    scale *= 1.0 if device_scale is None else device_scale.item()
    out_scale *= 1.0 if device_out_scale is None else device_out_scale.item()
    block = 1 if causal else block
    sink = (lse.new_full((heads,), -math.inf) if sinks is None else sinks).reshape(kv_heads, -1, 1, 1)
    owned = owned_keys(k, kv_indptr, page_ids, last_page_len, kv_lens)

    for request, (first, end) in enumerate(owned_queries(q_indptr, tokens, len(owned))):
        (pages, kv_len), q_len = owned[request], end - first
        kv_offset = _offset("kv_offsets", kv_offsets, request, 0)
        q_offset = _offset("q_offsets", q_offsets, request, kv_offset + kv_len - q_len)
        bits = None if mask_bits is None else _own_bits(mask_bits, mask_indptr, request, first, q_len, kv_len)
        # Engines free the pages that the window has left behind.
        oldest = 0 if window is None else max(q_offset - kv_offset - window, 0)
        key = torch.arange(kv_len, device=q.device)[oldest:]
        keys, values = _gather(k, pages, key, request), _gather(v, pages, key, request)
        if k.shape[-1] < q.shape[-1]:  # a latent key is its value, and then the part that k holds
            keys = torch.cat([values, keys], -1)
        # A few queries at a time, so that the scores of a long prompt fit in memory.
        step = max(2**24 // max(heads * len(key), 1), 1)
        for start in range(first, end, step):
            rows = slice(start, min(start + step, end))
            query = torch.arange(rows.start, rows.stop, device=q.device)[:, None] - first
            scores = scale * torch.einsum("qhgd,khd->hgqk", torch.unflatten(q[rows].float(), 1, (kv_heads, -1)), keys)
            if soft_cap is not None:
                scores = soft_cap * (scores / soft_cap).tanh()
            if block is not None:
                scores.masked_fill_((kv_offset + key) // block > (q_offset + query) // block, -math.inf)
            if window is not None:
                scores.masked_fill_(kv_offset + key < q_offset + query - window, -math.inf)
            if bits is not None:
                scores.masked_fill_(~_allowed(bits, query, key, q_len, kv_len), -math.inf)
            scores = torch.cat([scores, sink.expand(-1, -1, len(query), 1)], -1)
            total = scores.logsumexp(-1, keepdim=True)
            weights = scores.softmax(-1).masked_fill(total == -math.inf, 0)[..., :-1]
            out[rows] = out_scale * torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
            lse[rows] = total.reshape(heads, -1).T / math.log(2)
    out_dtype = out_dtype or q.dtype
    return (out.clamp(-448, 448) if out_dtype is torch.float8_e4m3fn else out).to(out_dtype), lse
