"""Writes to a paged KV cache, and the index helpers that prepare them."""

import torch

from fi_attention.kv_cache import launch, reference
from fi_attention.kv_cache.layout import PagedCache, checked_cache
from fi_core import Operator, flashinfer_api, public
from fi_core.checks import FLOATS, INDICES, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate

_CACHE_DTYPES = (*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8)
_append = Operator(
    "append_paged_kv_cache", reference=reference.append, launcher=launch.append, writes=["k_cache", "v_cache"]
)
_append_latent = Operator(
    "append_paged_mla_kv_cache",
    reference=reference.append_latent,
    launcher=launch.append_latent,
    writes=["ckv_cache", "kpe_cache"],
)
_locate_tokens = Operator(
    "get_batch_indices_positions",
    reference=reference.locate_tokens,
    launcher=launch.locate_tokens,
    writes=["batch_indices", "positions"],
)
_number_slots = Operator(
    "get_cache_slots", reference=reference.number_slots, launcher=launch.number_slots, writes=["slots"]
)


@public
def append_paged_kv_cache(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Copy row `t` of the `[tokens, kv_heads, size]` keys and values to `positions[t]` of request `batch_indices[t]`.

    Request `b` must already own that position's page among `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`. A token whose
    batch index is -1 is padding, and is skipped.
    """
    k_cache, v_cache, heads, k_size, v_size = checked_cache(paged_kv_cache, kv_layout, _CACHE_DTYPES)
    dtypes = (k_cache.dtype,)
    (tokens,) = check_tensor("batch_indices", batch_indices, INDICES, 1)
    check_shape("positions", positions, INDICES, (tokens,))
    check_shape("append_key", append_key, dtypes, (tokens, heads, k_size))
    check_shape("append_value", append_value, dtypes, (tokens, heads, v_size))
    check_tensor("kv_indices", kv_indices, INDICES, 1)
    _check_indptr("kv_indptr", kv_indptr, "kv_last_page_len", kv_last_page_len)
    _append(append_key, append_value, batch_indices, positions, kv_indices, kv_indptr, k_cache, v_cache)


@public
def append_paged_mla_kv_cache(
    append_ckv: torch.Tensor,
    append_kpe: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    ckv_cache: torch.Tensor,
    kpe_cache: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
) -> None:
    """`append_paged_kv_cache` for the `[tokens, size]` latent and rope parts of MLA.

    The caches are `[pages, page_size, size]`, and may be column slices of one tensor. The rope size may be 0.
    """
    pages, page_size, latent = check_tensor("ckv_cache", ckv_cache, _CACHE_DTYPES, 3)
    dtypes = (ckv_cache.dtype,)
    kpe_pages, kpe_page_size, rope = check_tensor("kpe_cache", kpe_cache, dtypes, 3)
    if kpe_pages != pages or kpe_page_size != page_size:
        check_shape("kpe_cache", kpe_cache, dtypes, (pages, page_size, rope))
    if page_size == 0:
        raise ValueError("ckv_cache has page size 0, but needs at least 1")
    (tokens,) = check_tensor("batch_indices", batch_indices, INDICES, 1)
    check_shape("positions", positions, INDICES, (tokens,))
    check_shape("append_ckv", append_ckv, dtypes, (tokens, latent))
    check_shape("append_kpe", append_kpe, dtypes, (tokens, rope))
    check_tensor("kv_indices", kv_indices, INDICES, 1)
    _check_indptr("kv_indptr", kv_indptr, "kv_last_page_len", kv_last_page_len)
    _append_latent(append_ckv, append_kpe, batch_indices, positions, kv_indices, kv_indptr, ckv_cache, kpe_cache)


@flashinfer_api
def get_seq_lens(kv_indptr: torch.Tensor, kv_last_page_len: torch.Tensor, page_size: int) -> torch.Tensor:
    """Return how many tokens each request has in the cache. One with no pages has none."""
    _check_indptr("kv_indptr", kv_indptr, "kv_last_page_len", kv_last_page_len)
    page_size = check_integer("page_size", page_size, 1)
    pages = kv_indptr.diff()
    return kv_last_page_len.add(pages - 1, alpha=page_size).masked_fill_(pages <= 0, 0)


@public
def get_batch_indices_positions(
    append_indptr: torch.Tensor,
    seq_lens: torch.Tensor,
    nnz: int,
    batch_indices: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the request and the position of each of `nnz` new tokens, as `append_paged_kv_cache` takes them.

    Request `b` adds the tokens `append_indptr[b]:append_indptr[b + 1]`, after which it has `seq_lens[b]`. A token of no
    request is padding: batch index -1, position 0.
    """
    _check_indptr("append_indptr", append_indptr, "seq_lens", seq_lens)
    nnz = check_integer("nnz", nnz.item() if isinstance(nnz, torch.Tensor) else nnz, 0)  # as `append_indptr[-1]` is
    batch_indices = _index_output("batch_indices", batch_indices, nnz, seq_lens)
    positions = _index_output("positions", positions, nnz, seq_lens)
    _locate_tokens(append_indptr, seq_lens, batch_indices, positions)
    return batch_indices, positions


@public
def get_cache_slots(
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    page_size: int,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each token's int64 slot, `page * page_size + position % page_size`, as `rope_and_cache` takes it.

    The tokens and the tables are those of `append_paged_kv_cache`. Padding gets -1.
    """
    shape = check_tensor("batch_indices", batch_indices, INDICES, 1)
    check_page_lookup(shape[0], batch_indices, positions, kv_indices, kv_indptr)
    page_size = check_integer("page_size", page_size, 1)
    out = check_or_allocate("out", out, torch.int64, shape, batch_indices)
    _number_slots(batch_indices, positions, kv_indices, kv_indptr, page_size, out)
    return out


def check_page_lookup(
    tokens: int, batch_indices: torch.Tensor, positions: torch.Tensor, kv_indices: torch.Tensor, kv_indptr: torch.Tensor
) -> None:
    check_shape("batch_indices", batch_indices, INDICES, (tokens,))
    check_shape("positions", positions, INDICES, (tokens,))
    check_tensor("kv_indices", kv_indices, INDICES, 1)
    check_tensor("kv_indptr", kv_indptr, INDICES, 1)


def _check_indptr(name: str, indptr: torch.Tensor, lengths_name: str, lengths: torch.Tensor) -> None:
    (requests,) = check_tensor(lengths_name, lengths, INDICES, 1)
    check_shape(name, indptr, INDICES, (requests + 1,))


def _index_output(name: str, given: torch.Tensor | None, count: int, like: torch.Tensor) -> torch.Tensor:
    if given is None:
        return allocate(like, (count,), torch.int32)
    check_shape(name, given, INDICES, (count,))
    return given
