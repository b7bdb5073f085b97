import functools

import torch
from torch import Tensor

from fi_attention.indexer.reference import MAX_KV_LEN, SCALE_BYTES
from fi_core import Card, Gpu, Spec, view
from fi_core.checks import MAX_COUNT, check_size
from fi_core.jit.spec import Argument
from fi_core.ops import top_k_page_table_transform
from fi_core.sizes import ceil_div, next_power_of_2

_KERNELS = "fi_attention.indexer.kernels"
_SCRATCH_WORDS = 30 << 20
_ROW_WORDS = 3  # what the selection needs of a query: its number of keys, and its row and first column in the table
_TILE_KEYS, _STAGES = 64, 5
_TILE_COLUMNS = 128  # (query, head) pairs
_LEAST_SHARE = 128  # keys of a block
_BLOCKS_PER_SM = 16  # a few waves, which evens out the requests' lengths
_APPENDED_TOKENS = 8


def _indices(dtype: torch.dtype | None, rank: int = 1) -> Argument:
    return view(dtype, *[None] * rank, aligned=False) if dtype else None


def _page_bytes(cache: Tensor) -> Tensor:
    if cache.stride(0) % SCALE_BYTES or cache.storage_offset() % SCALE_BYTES:
        raise ValueError(
            f"cache has offset {cache.storage_offset()} and page stride {cache.stride(0)}, "
            f"but its fp32 scales need multiples of {SCALE_BYTES}"
        )
    return (cache if cache.dtype is torch.uint8 else cache.view(torch.uint8)).flatten(1)


def _cache_view(page_size: int, size: int) -> Argument:
    page_bytes = page_size * (size + SCALE_BYTES)
    check_size("cache", page_bytes, "bytes in a page", MAX_COUNT)
    return view(torch.uint8, None, page_bytes)


@functools.cache
def _score_spec(
    arch: int, heads: int, size: int, page_size: int, shares_keys: bool, table_rank: int, *dtypes: torch.dtype | None
) -> Spec:
    q_indptr, kv_indptr, page_ids, last_page_len, kv_lens = dtypes
    padded_heads = max(next_power_of_2(heads), 16)
    arguments = dict(
        q=view(torch.float8_e4m3fn, None, heads, size),
        cache=_cache_view(page_size, size),
        weights=view(torch.float32, None, heads, aligned=False),
        q_indptr=_indices(q_indptr),
        kv_indptr=_indices(kv_indptr),
        page_ids=_indices(page_ids, table_rank),
        last_page_len=_indices(last_page_len),
        kv_lens=_indices(kv_lens),
        scores=view(torch.float32, None, None),
        rows=_indices(torch.int32, 2),
    )
    counts: dict[str, Argument] = dict.fromkeys(("requests", "first_token", "max_kv_len", "top_k"), "int32")
    queries = min(_TILE_COLUMNS // padded_heads, 4) if shares_keys else 1
    constants = dict(QUERIES=queries, HEADS=padded_heads, KEYS=_TILE_KEYS, LEAST_SHARE=_LEAST_SHARE, STAGES=_STAGES)
    return Spec(f"{_KERNELS}.score:score_keys", arch, {**arguments, "errors": "int64", **counts}, constants)


@functools.lru_cache(4096)
def _choose(
    card: Card,
    q_shape: torch.Size,
    cache_shape: torch.Size,
    table_shape: torch.Size,
    requests: int,
    max_kv_len: int | None,
    *dtypes: torch.dtype | None,
) -> tuple[Spec, int, int, int, int]:
    """The kernel, a request's most keys, the columns and rows of the scores, and the blocks that share a row."""
    (tokens, heads, size), (pages, page_size, _, _) = q_shape, cache_shape
    check_size("cache", pages * page_size, "slots", MAX_COUNT)  # the result is int32
    spec = _score_spec(card.arch, heads, size, page_size, tokens > requests, len(table_shape), *dtypes)
    longest = min(table_shape[-1] * page_size, MAX_KV_LEN if max_kv_len is None else max_kv_len)
    width = max(ceil_div(longest, _TILE_KEYS), 1) * _TILE_KEYS
    step = ceil_div(tokens, ceil_div(tokens, _SCRATCH_WORDS // (width + _ROW_WORDS)))
    shares = min(ceil_div(width, _LEAST_SHARE), ceil_div(_BLOCKS_PER_SM * card.sm_count, step))
    return spec, longest, width, step, shares


def select_slots(
    gpu: Gpu,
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
    out: Tensor,
) -> None:
    q_shape, cache_shape, table_shape, pages = q.shape, cache.shape, page_ids.shape, _page_bytes(cache)
    tokens, requests = q_shape[0], table_shape[0] if kv_indptr is None else kv_indptr.numel() - 1
    if out.device != q.device:  # the selection would find it only after the scoring
        raise ValueError("out is on another device")
    if not (requests and tokens and top_k):
        return gpu.run_torch(_pad, out)
    tables = q_indptr, kv_indptr, page_ids, last_page_len, kv_lens
    dtypes = [None if table is None else table.dtype for table in tables]
    shapes = q_shape, cache_shape, table_shape
    spec, longest, width, step, shares = _choose(gpu.card, *shapes, requests, max_kv_len, *dtypes)
    scores, rows = gpu.scratch(q, step, width), gpu.scratch(q, step, _ROW_WORDS, dtype=out.dtype)
    table, errors = page_ids if kv_indptr is None else page_ids[None], gpu.error_record("select_slots")

    for first in range(0, tokens, step):
        if (count := min(step, tokens - first)) < step:
            scores, rows = scores[:count], rows[:count]
        grid = (count, 1 + shares, 1)
        gpu.launch(spec, grid, q, pages, weights, *tables, scores, rows, errors, requests, first, longest, top_k)
        lengths, table_rows, table_starts = rows.unbind(1)
        top_k_page_table_transform(
            scores, table, lengths, top_k, table_rows, page_table_row_starts=table_starts, page_size=cache_shape[1],
            out=out if step == tokens else out[first : first + count],
        )  # fmt: skip


def _pad(out: Tensor) -> None:
    out.fill_(-1)


@functools.cache
def _append_spec(arch: int, dtype: torch.dtype, slots: torch.dtype, page_size: int, size: int) -> Spec:
    arguments = dict(keys=view(dtype, None, size), slots=_indices(slots), cache=_cache_view(page_size, size))
    return Spec(f"{_KERNELS}.append:append_keys", arch, {**arguments, "errors": "int64"}, dict(TOKENS=_APPENDED_TOKENS))


def append(gpu: Gpu, keys: Tensor, slots: Tensor, cache: Tensor) -> None:
    tokens, size = keys.shape
    spec = _append_spec(gpu.card.arch, keys.dtype, slots.dtype, cache.shape[1], size)
    grid = (ceil_div(tokens, _APPENDED_TOKENS), 1, 1)
    gpu.launch(spec, grid, keys, slots, _page_bytes(cache), gpu.error_record("append_index_keys"))
