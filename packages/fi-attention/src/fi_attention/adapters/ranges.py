"""FlashInfer's prefill for prompts with spans, such as images, whose tokens see each other in both directions."""

import torch
from torch import Tensor

from fi_attention.adapters.base import Result, Wrapper
from fi_attention.adapters.masks import pack_mask
from fi_attention.adapters.options import (
    DType,
    Scale,
    checked_scoring,
    fixes_splits,
    planned_operands,
    refuse_unimplemented,
    window_of,
)
from fi_attention.adapters.tables import on_device
from fi_attention.kv_cache import get_seq_lens
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_core import flashinfer_api, public
from fi_core.checks import INDICES, check_integer, check_shape


def _visible(ranges: Tensor, key_count: int, window: int | None, range_window: int) -> Tensor:
    """One request's mask, flat. Its queries are its last keys."""
    keys = torch.arange(key_count, device=ranges.device)
    queries = torch.arange(key_count - len(ranges), key_count, device=ranges.device)[:, None]
    first, last = ranges[:, :1], ranges[:, 1:]
    if range_window > 0:
        first = torch.maximum(first, queries - range_window + 1)
    causal = keys <= queries
    if window is not None:
        causal &= keys >= queries - window
    return (keys >= first).logical_and_(keys <= last).logical_or_(causal).flatten()


class BatchPrefillWithCausalBidirectionalRangesWrapper(Wrapper):
    """Causal paged prefill in which each query also sees one range of keys. Each `run` builds a bit mask for it."""

    _table_names = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        *,
        pos_encoding_mode: str = "NONE",
        q_data_type: DType = torch.bfloat16,
        kv_data_type: DType = torch.bfloat16,
        o_data_type: DType = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        batch_invariant: bool = False,
    ) -> None:
        """The dtypes are the defaults of `plan`. The head sizes that count are those given to `plan`."""
        refuse_unimplemented(pos_encoding_mode=pos_encoding_mode)
        if use_cuda_graph:
            raise NotImplementedError("use_cuda_graph is True, but the mask's size follows each plan's lengths")
        super().__init__(float_workspace_buffer, kv_layout, None, batch_invariant)
        self._dtypes = q_data_type, kv_data_type, o_data_type

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        *,
        causal: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType = None,
        kv_data_type: DType = None,
        o_data_type: DType = None,
        non_blocking: bool = True,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        """Takes the paged prefill wrapper's tables. Give all but the indices on the host, or this waits for them."""
        if causal or window_of(window_left) is not None:
            raise ValueError(f"causal is {causal} and window_left {window_left}, but only run may describe the mask")
        dtypes = (given or x for given, x in zip((q_data_type, kv_data_type, o_data_type), self._dtypes, strict=True))
        sizes = {"head_dim_qk": head_dim_qk, "head_dim_vo": head_dim_vo, "page_size": page_size}
        self._plan(
            (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            planned_operands(*dtypes, num_qo_heads, num_kv_heads, **sizes),
            checked_scoring(False, -1, logits_soft_cap, sm_scale),
            fixes_splits(fixed_split_size, disable_split_kv),
        )
        queries = qo_indptr.cpu().long().diff().clamp(0)
        keys = get_seq_lens(paged_kv_indptr.cpu().long(), paged_kv_last_page_len.cpu(), page_size).clamp(0)
        self._query_counts, self._key_counts = queries.tolist(), keys.tolist()
        self._mask_sizes = on_device("qo_indptr", queries * keys, self.device)

    @public
    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        bidirectional_ranges: Tensor,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Result:
        """Row `i` of the ranges holds the first and last key that query `i` also sees, or -1 twice.

        `causal_window_left` is `window_left` for the causal part. A positive `range_window_left` keeps, of a range's
        keys up to the query's own, that many.
        """
        refuse_unimplemented(kv_cache_sf=kv_cache_sf)
        if self._operands is None:
            raise RuntimeError("run needs a plan: call plan first")
        check_shape("bidirectional_ranges", bidirectional_ranges, INDICES, (sum(self._query_counts), 2))
        windows = window_of(causal_window_left), check_integer("range_window_left", range_window_left)
        requests = zip(bidirectional_ranges.split_with_sizes(self._query_counts), self._key_counts, strict=True)
        parts = [_visible(ranges, keys, *windows) for ranges, keys in requests]
        flat = torch.cat(parts) if parts else bidirectional_ranges.new_empty(0, dtype=torch.bool)
        mask = pack_mask(flat, self._mask_sizes.to(flat.device))
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, mask=mask)
