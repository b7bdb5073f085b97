"""Every form in which callers hold a paged cache, as two views of one layout."""

from collections.abc import Sequence

import torch

from fi_core.callers import with_origin
from fi_core.checks import check_shape, check_tensor

PagedCache = torch.Tensor | Sequence[torch.Tensor]


def check_layout(kv_layout: str) -> None:
    if kv_layout != "NHD" and kv_layout != "HND":
        raise ValueError(f"kv_layout is {kv_layout!r}, but must be 'NHD' or 'HND'")


def split_cache(paged_kv_cache: PagedCache, kv_layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the keys and the values as `[pages, page_size, kv_heads, size]` views.

    The cache is a `(k, v)` pair, or one tensor with k and v on axis 1. "NHD" puts a page's slots before its heads and
    "HND" after them. With page size 1, the axis of the slots may be left out.
    """
    check_layout(kv_layout)
    if isinstance(paged_kv_cache, torch.Tensor):
        shape = paged_kv_cache.shape
        if len(shape) not in (4, 5) or shape[1] != 2:
            raise ValueError(
                f"{with_origin('paged_kv_cache', paged_kv_cache)} has shape {tuple(shape)}, but as one tensor it "
                "needs 5 dimensions (or 4 for page size 1), with k and v on axis 1"
            )
        if kv_layout == "HND" and len(shape) == 5:
            paged_kv_cache, kv_layout = paged_kv_cache.transpose(2, 3), "NHD"
        # Not `unbind`, whose views torch.compile may not write to.
        k, v = paged_kv_cache.select(1, 0), paged_kv_cache.select(1, 1)
    elif isinstance(paged_kv_cache, (tuple, list)) and len(paged_kv_cache) == 2:
        k, v = paged_kv_cache
        if not (isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)):
            found = " and ".join(f"a {type(x).__name__} as {with_origin(name, x)}" for name, x in [("k", k), ("v", v)])
            raise TypeError(f"paged_kv_cache holds {found}, but needs tensors")
    else:
        name = with_origin("paged_kv_cache", paged_kv_cache)
        raise TypeError(f"{name} is a {type(paged_kv_cache).__name__}, but must be a tensor or a (k, v) pair")

    rank = k.ndim
    if rank not in (3, 4) or v.ndim != rank:
        found = " and ".join(f"{tuple(x.shape)} for {with_origin(name, x)}" for name, x in [("k", k), ("v", v)])
        raise ValueError(f"paged_kv_cache has shapes {found}, but both need 4 dimensions (or 3 for page size 1)")
    if rank == 3:
        return k.unsqueeze(1), v.unsqueeze(1)
    return (k, v) if kv_layout == "NHD" else (k.transpose(1, 2), v.transpose(1, 2))


def checked_cache(
    paged_kv_cache: PagedCache, kv_layout: str, dtypes: Sequence[torch.dtype]
) -> tuple[torch.Tensor, torch.Tensor, int, int, int]:
    """`split_cache` for a write. Also returns the number of heads, and the sizes of a key and of a value."""
    k_cache, v_cache = split_cache(paged_kv_cache, kv_layout)
    pages, page_size, heads, k_size = check_tensor("paged_kv_cache", k_cache, dtypes)
    v_pages, v_page_size, v_heads, v_size = v_cache.shape
    if v_pages != pages or v_page_size != page_size or v_heads != heads or v_cache.dtype is not k_cache.dtype:
        check_shape("paged_kv_cache's v, as NHD,", v_cache, (k_cache.dtype,), (pages, page_size, heads, v_size))
    if page_size == 0:
        raise ValueError("paged_kv_cache has page size 0, but needs at least 1")
    return k_cache, v_cache, heads, k_size, v_size
