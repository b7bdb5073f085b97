import itertools
import math

import torch


def _spans(name: str, indptr: torch.Tensor, limit: int) -> list[tuple[int, int]]:
    spans = list(itertools.pairwise(indptr.tolist()))
    for request, (start, end) in enumerate(spans):
        if not 0 <= start <= end <= limit:
            raise ValueError(f"{name} gives request {request} the range {start}:{end}, which must lie in 0:{limit}")
    return spans


def _key_indices(
    k: torch.Tensor,
    kv_indptr: torch.Tensor | None,
    page_ids: torch.Tensor | None,
    last_page_len: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
) -> list[tuple[slice | torch.Tensor, ...]]:
    """For each request, the index that takes its `[keys, heads, size]` out of `k` or `v`."""
    if page_ids is None:
        spans = [(0, len(k))] if kv_indptr is None else _spans("kv_indptr", kv_indptr, len(k))
        return [(slice(*span),) for span in spans]
    page_count, page_size = k.shape[:2]
    if kv_lens is not None:
        name, lengths, owned = "kv_lens", kv_lens.tolist(), list(page_ids)
        counts, limit = lengths, page_ids.shape[1] * page_size
    else:
        assert kv_indptr is not None and last_page_len is not None
        owned = [page_ids[start:end] for start, end in _spans("kv_indptr", kv_indptr, len(page_ids))]
        counts = [last if len(pages) else 0 for pages, last in zip(owned, last_page_len.tolist(), strict=True)]
        lengths = [max(len(pages) - 1, 0) * page_size + last for pages, last in zip(owned, counts, strict=True)]
        name, limit = "last_page_len", page_size
    indices: list[tuple[slice | torch.Tensor, ...]] = []
    for request, (pages, length, count) in enumerate(zip(owned, lengths, counts, strict=True)):
        if not 0 <= count <= limit:
            raise ValueError(f"{name}[{request}] is {count}, but must be from 0 to {limit}")
        keys = torch.arange(length, device=k.device)
        page = pages[keys // page_size]
        if len(outside := page[(page < 0) | (page >= page_count)]):
            raise ValueError(f"page_ids gives request {request} page {int(outside[0])}, but there are {page_count}")
        indices.append((page, keys % page_size))
    return indices


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_indptr: torch.Tensor | None,
    kv_indptr: torch.Tensor | None,
    page_ids: torch.Tensor | None,
    last_page_len: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
    causal: bool,
    scale: float,
    out_scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, heads, _ = q.shape
    out = q.new_zeros(tokens, heads, v.shape[-1])
    lse = q.new_full((tokens, heads), -math.inf, dtype=torch.float32)
    requests = _key_indices(k, kv_indptr, page_ids, last_page_len, kv_lens)
    if q_indptr is None:
        q_indptr = torch.arange(len(requests) + 1, device="cpu") * (tokens // max(len(requests), 1))
    elif q_indptr[0] != 0:
        raise ValueError(f"q_indptr starts at {int(q_indptr[0])}, but must start at 0")

    for (first, end), index in zip(_spans("q_indptr", q_indptr, tokens), requests, strict=True):
        keys, values = k[index].float(), v[index].float()
        key_positions = torch.arange(len(keys), device=q.device)
        # A few queries at a time, so that the scores of a long prompt fit in memory.
        step = max(2**24 // max(heads * len(keys), 1), 1)
        for start in range(first, end, step):
            rows = torch.arange(start, min(start + step, end), device=q.device)
            queries = torch.unflatten(q[rows].float(), 1, (k.shape[-2], -1))
            scores = scale * torch.einsum("qhgd,khd->hgqk", queries, keys)
            if causal:
                scores = scores.masked_fill(key_positions > (rows - end + len(keys))[:, None], -math.inf)
            total = scores.logsumexp(-1, keepdim=True)
            weights = scores.softmax(-1).masked_fill(total == -math.inf, 0)
            out[rows] = (out_scale * torch.einsum("hgqk,khd->qhgd", weights, values)).flatten(1, 2).to(q.dtype)
            lse[rows] = total.reshape(heads, -1).T / math.log(2)
    return out, lse
