"""FlashInfer's two wrappers for prefill and decode in one call."""

from typing import Any

import torch
from torch import Tensor

from fi_attention.adapters import decode
from fi_attention.adapters.base import Result, Wrapper
from fi_attention.adapters.functions.single import single_prefill_with_kv_cache
from fi_attention.adapters.masks import given_mask, mask_sizes, pack_mask
from fi_attention.adapters.options import (
    DType,
    Scale,
    as_cap,
    as_float,
    check_choice,
    checked_scoring,
    planned_operands,
    refuse_rope,
    refuse_unimplemented,
)
from fi_attention.adapters.tables import check_token_lengths, load_batch, offsets_of
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.kernels.work import MAX_KEYS
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_core import flashinfer_api, public


def _without_spare_pages(batch: Batch, page_size: int) -> Batch:
    """From a batch with whole lengths in place of `last_page_len`, and whose requests may own more pages than they use.

    A length that its pages cannot hold becomes a bad index, which the kernel reports.
    """
    requests, q_indptr, kv_indptr, page_ids, lengths, _ = batch
    assert kv_indptr is not None and page_ids is not None and lengths is not None
    starts, lengths, count = kv_indptr.long(), lengths.long().clamp(-1, MAX_KEYS + 1), len(page_ids)
    owned = starts.diff().clamp(1, max(count, 1))
    used = torch.minimum((lengths.abs() + page_size - 1) // page_size, owned)
    indptr = offsets_of(used)

    place = torch.arange(count + requests, device=page_ids.device)
    after = torch.searchsorted(indptr, place, right=True).clamp(max=requests)
    source = starts[after - 1] + place - indptr[after - 1]
    source = torch.where((source >= 0) & (source < starts[after].clamp(max=count)), source, count)
    page_ids = torch.nn.functional.pad(page_ids, (0, 1), value=-1)[source]
    last_page_len = (lengths - (used - 1) * page_size).to(kv_indptr.dtype)
    return Batch(requests, q_indptr, indptr.to(kv_indptr.dtype), page_ids, last_page_len)


class BatchAttention(Wrapper):
    """Paged attention for any mix of requests, with each length given in tokens."""

    _table_names = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")

    def __init__(self, kv_layout: str = "NHD", device: torch.device | str = "cuda") -> None:
        super().__init__(torch.empty(0, device=device), kv_layout)

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int,
        page_size: int,
        causal: bool = False,
        sm_scale: float | None = None,
        logits_soft_cap: float | None = None,
        q_data_type: DType = torch.bfloat16,
        kv_data_type: DType = torch.bfloat16,
        use_profiler: bool = False,
    ) -> None:
        """Request `b` has `kv_len_arr[b]` keys, in the first pages that `kv_indptr` gives it in `kv_indices`."""
        refuse_unimplemented(use_profiler=use_profiler)
        model = q_data_type, kv_data_type, None, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo, page_size=page_size)
        scoring = checked_scoring(causal, -1, logits_soft_cap, sm_scale)
        tables = (qo_indptr, kv_indptr, kv_indices, kv_len_arr)
        host = self._check(tables, MAX_KEYS)
        check_token_lengths(host, page_size)
        self._store(_without_spare_pages(load_batch(tables, host, self.device), page_size), host)
        self._configure(operands, scoring)

    @public
    def run(
        self,
        q: Tensor,
        kv_cache: PagedCache,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        logits_soft_cap: float = 0.0,
        profiler_buffer: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Result:
        """Return `(out, lse)`. A cap other than 0 replaces the plan's for this call."""
        refuse_unimplemented(profiler_buffer=profiler_buffer, kv_cache_sf=kv_cache_sf)
        k, v = split_cache(kv_cache, self._kv_layout)
        return self._attend(q, k, v, None, k_scale, v_scale, out, lse, True, soft_cap=as_cap(logits_soft_cap))


class PODWithPagedKVCacheWrapper(Wrapper):
    """One request's prefill, and a batch of decoding requests with one query each."""

    _table_names, _buffer_names = decode.TABLE_NAMES, decode.BUFFER_NAMES

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        jit_args: list[Any] | None = None,
    ) -> None:
        """The arguments are those of the decode wrapper."""
        refuse_unimplemented(jit_args=jit_args)
        buffers = (None, paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None)

    @flashinfer_api
    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        data_type: DType = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
    ) -> None:
        """Describes the decoding requests, as in the decode wrapper."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        model = q_data_type or data_type, kv_data_type or data_type, None, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim=head_dim, page_size=page_size)
        self._plan(
            (None, indptr, indices, last_page_len), operands, checked_scoring(False, window_left, None, sm_scale)
        )

    begin_forward = plan

    @public
    def run(
        self,
        q_p: Tensor,
        k_p: Tensor,
        v_p: Tensor,
        q_d: Tensor,
        paged_kv_cache_d: PagedCache,
        custom_mask_p: Tensor | None = None,
        packed_custom_mask_p: Tensor | None = None,
        causal_p: bool = False,
        kv_layout_p: str = "NHD",
        pos_encoding_mode_p: str = "NONE",
        sm_scale_p: float | None = None,
        window_left_p: int = -1,
        rope_scale_p: float | None = None,
        rope_theta_p: float | None = None,
        return_lse_p: bool = False,
        custom_mask_d: Tensor | None = None,
        packed_custom_mask_d: Tensor | None = None,
        causal_d: bool = False,
        kv_layout_d: str = "NHD",
        pos_encoding_mode_d: str = "NONE",
        sm_scale_d: float | None = None,
        window_left_d: int = -1,
        rope_scale_d: float | None = None,
        rope_theta_d: float | None = None,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        return_lse_d: bool = False,
        use_fp16_qk_reduction: bool = False,
        enable_pdl: bool | None = None,
    ) -> tuple[Result, Result]:
        """Return the prefill's result and the decode's, each `out` or `(out, lse)`.

        `q_scale`, `k_scale` and `v_scale` belong to the decode. Its other options, unless they are left at their
        defaults, replace the wrapper's for this call. A request's only query sees every key, whatever `causal_d` is.
        """
        refuse_rope(pos_encoding_mode_p, rope_scale_p, rope_theta_p, "_p")
        refuse_rope(pos_encoding_mode_d, rope_scale_d, rope_theta_d, "_d")
        check_choice("kv_layout_d", kv_layout_d, ("NHD", "HND"))
        k, v = split_cache(paged_kv_cache_d, self._kv_layout if kv_layout_d == "NHD" else kv_layout_d)
        given, mask = given_mask("custom_mask_d", custom_mask_d, "packed_custom_mask_d", packed_custom_mask_d), None
        if given is not None and self._operands is not None:
            # `to` only moves the sizes when `fi_trace` has put the arguments on the meta device.
            mask = pack_mask(given.flat, mask_sizes(self._batch[1:], k.shape[1]).to(k.device))
        decoded = self._attend(
            q_d,
            k,
            v,
            q_scale,
            k_scale,
            v_scale,
            return_lse=return_lse_d,
            q_len_per_req=1,
            window_left=None if window_left_d == -1 else window_left_d,
            sm_scale=None if sm_scale_d is None else as_float("sm_scale_d", sm_scale_d),
            mask=mask,
        )
        prefilled = single_prefill_with_kv_cache(
            q_p,
            k_p,
            v_p,
            custom_mask=custom_mask_p,
            packed_custom_mask=packed_custom_mask_p,
            causal=causal_p,
            kv_layout=kv_layout_p,
            sm_scale=sm_scale_p,
            window_left=window_left_p,
            return_lse=return_lse_p,
        )
        return prefilled, decoded
