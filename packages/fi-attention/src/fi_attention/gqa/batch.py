"""Which queries and keys belong to each request."""

from typing import NamedTuple

import torch

from fi_core.checks import INDICES, check_shape, check_tensor


def _count_requests(name: str, indptr: torch.Tensor) -> int:
    (entries,) = check_tensor(name, indptr, INDICES, 1)
    if entries == 0:
        raise ValueError(f"{name} is empty, but needs one entry more than there are requests")
    return entries - 1


def _checked_queries(q_indptr: torch.Tensor | None, requests: int) -> torch.Tensor | None:
    if q_indptr is not None:
        check_shape("q_indptr", q_indptr, INDICES, (requests + 1,))
    return q_indptr


class Batch(NamedTuple):
    """Make one with `ragged`, `paged` or `from_table`. The default is one request that owns every query and key.

    It holds its int32 or int64 tensors by reference, and each call reads them on the device: overwrite them, and the
    next call or graph replay serves the new lengths.

    Request `b` owns the query rows `q_indptr[b]:q_indptr[b + 1]`; rows after the last request are padding. Without
    `q_indptr` the requests share the rows equally, which is the fastest form for decoding.
    """

    requests: int = 1
    q_indptr: torch.Tensor | None = None
    kv_indptr: torch.Tensor | None = None
    page_ids: torch.Tensor | None = None
    last_page_len: torch.Tensor | None = None
    kv_lens: torch.Tensor | None = None

    @staticmethod
    def ragged(kv_indptr: torch.Tensor, q_indptr: torch.Tensor | None = None) -> "Batch":
        """Request `b` owns the rows `kv_indptr[b]:kv_indptr[b + 1]` of `k` and `v`."""
        requests = _count_requests("kv_indptr", kv_indptr)
        return Batch(requests, _checked_queries(q_indptr, requests), kv_indptr)

    @staticmethod
    def paged(
        kv_indptr: torch.Tensor,
        page_ids: torch.Tensor,
        last_page_len: torch.Tensor | None = None,
        q_indptr: torch.Tensor | None = None,
        *,
        kv_lens: torch.Tensor | None = None,
    ) -> "Batch":
        """Request `b` owns the pages `page_ids[kv_indptr[b]:kv_indptr[b + 1]]`, with `last_page_len[b]` in the last.

        Or give `kv_lens` in place of `last_page_len`: its keys are then the first `kv_lens[b]` in those pages.
        """
        requests = _count_requests("kv_indptr", kv_indptr)
        check_tensor("page_ids", page_ids, INDICES, 1)
        if kv_lens is None:
            check_shape("last_page_len", last_page_len, INDICES, (requests,))
        elif last_page_len is None:
            check_shape("kv_lens", kv_lens, INDICES, (requests,))
        else:
            raise ValueError("last_page_len and kv_lens are both given, but a batch needs only one of them")
        return Batch(requests, _checked_queries(q_indptr, requests), kv_indptr, page_ids, last_page_len, kv_lens)

    @staticmethod
    def from_table(page_table: torch.Tensor, kv_lens: torch.Tensor, q_indptr: torch.Tensor | None = None) -> "Batch":
        """Request `b` has `kv_lens[b]` keys, in the first pages of `page_table[b]`."""
        requests, _ = check_tensor("page_table", page_table, INDICES, 2)
        check_shape("kv_lens", kv_lens, INDICES, (requests,))
        return Batch(requests, _checked_queries(q_indptr, requests), page_ids=page_table, kv_lens=kv_lens)
