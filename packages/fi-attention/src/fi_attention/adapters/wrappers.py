"""FlashInfer's batch wrappers. Parameters that appear in no body are hints, or restate the tables."""

from typing import Any

from torch import Tensor

from fi_attention.adapters.base import Result, Wrapper
from fi_attention.adapters.options import DType, as_count, planned_operands, refuse_unimplemented
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_core import flashinfer_api, public
from fi_core.checks import FLOATS, check_tensor


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Attention over a paged cache for requests that all have the same number of queries, usually one."""

    _TABLE_NAMES = ("", "indptr", "indices", "last_page_len")
    _BUFFER_NAMES = ("", "paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        """The workspace only names the device. Graph mode needs the three buffers, which fix the batch size."""
        refuse_unimplemented(jit_args=jit_args)
        buffers = (None, paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, buffers)
        self._q_len_per_req = 1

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
        logits_soft_cap: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        o_data_type: DType = None,
        data_type: DType = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        batch_invariant: bool = False,
    ) -> None:
        """Request `b` owns the pages `indices[indptr[b]:indptr[b + 1]]`, with `last_page_len[b]` keys in the last."""
        refuse_unimplemented(
            pos_encoding_mode=pos_encoding_mode,
            window_left=window_left,
            window_right=window_right,
            logits_soft_cap=logits_soft_cap,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv,
            batch_invariant=batch_invariant,
        )
        dtypes = (q_data_type or data_type, kv_data_type or data_type, o_data_type)
        operands = planned_operands(*dtypes, num_qo_heads, num_kv_heads, head_dim=head_dim, page_size=page_size)
        q_len_per_req = self._checked_q_len(q_len_per_req)
        self._plan((None, indptr, indices, last_page_len), operands, q_len_per_req > 1, sm_scale)
        self._q_len_per_req = q_len_per_req

    @public
    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Result:
        """Return `out`, or `(out, lse)`, for `q` of shape `[requests * q_len_per_req, heads, size]`."""
        plain = window_left is None and sinks is None and skip_softmax_threshold_scale_factor is None
        if args or not plain or kv_cache_sf is not None:  # the test costs a tenth of the call
            refuse_unimplemented(
                args=args,
                window_left=window_left,
                sinks=sinks,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
                kv_cache_sf=kv_cache_sf,
            )
        q_len = self._q_len_per_req if q_len_per_req is None else self._checked_q_len(q_len_per_req)
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, q_len)

    def _checked_q_len(self, q_len_per_req: int) -> int:
        q_len = as_count("q_len_per_req", q_len_per_req)
        if q_len != self._q_len_per_req and self.is_cuda_graph_enabled and self._operands is not None:
            raise ValueError(f"q_len_per_req is {q_len}, but the graph's first plan fixed it at {self._q_len_per_req}")
        return q_len


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    """Attention over a paged cache for requests with any number of queries each."""

    _TABLE_NAMES = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
    _BUFFER_NAMES = ("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        max_total_num_rows: int | None = None,
    ) -> None:
        """The workspace only names the device. Graph mode needs the four table buffers, which fix the batch size."""
        refuse_unimplemented(
            custom_mask_buf=custom_mask_buf, mask_indptr_buf=mask_indptr_buf, jit_args=jit_args, jit_kwargs=jit_kwargs
        )
        buffers = (qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, buffers)
        if max_total_num_rows is not None:
            self._max_total_num_rows = as_count("max_total_num_rows", max_total_num_rows)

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
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        o_data_type: DType = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        has_sinks: bool | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """Request `b` owns the query rows `qo_indptr[b]:qo_indptr[b + 1]`, and pages as in the decode wrapper."""
        refuse_unimplemented(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            pos_encoding_mode=pos_encoding_mode,
            window_left=window_left,
            logits_soft_cap=logits_soft_cap,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv,
            batch_invariant=batch_invariant,
        )
        operands = planned_operands(
            q_data_type,
            kv_data_type,
            o_data_type,
            num_qo_heads,
            num_kv_heads,
            head_dim_qk=head_dim_qk,
            head_dim_vo=head_dim_qk if head_dim_vo is None else head_dim_vo,
            page_size=page_size,
        )
        self._plan((qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len), operands, causal, sm_scale)

    @public
    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: PagedCache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Result:
        """Return `out`, or `(out, lse)`, for `q` of shape `[tokens, heads, size]`."""
        refuse_unimplemented(
            args=args,
            window_left=window_left,
            sinks=sinks,
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            use_fp16_softmax=use_fp16_softmax,
            uses_spcompress=uses_spcompress,
        )
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, None, lse_base, lse_layout)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """Attention for requests whose keys lie one after another in `k` and `v`."""

    _TABLE_NAMES = ("qo_indptr", "kv_indptr", "", "")
    _BUFFER_NAMES = ("qo_indptr_buf", "kv_indptr_buf", "", "")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """The workspace only names the device. Graph mode needs the two table buffers, which fix the batch size."""
        refuse_unimplemented(
            custom_mask_buf=custom_mask_buf, mask_indptr_buf=mask_indptr_buf, jit_args=jit_args, jit_kwargs=jit_kwargs
        )
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, (qo_indptr_buf, kv_indptr_buf, None, None))

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        o_data_type: DType = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        uniform_q_len: int | None = None,
        has_sinks: bool | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """Request `b` owns the queries `qo_indptr[b]:qo_indptr[b + 1]` and the keys `kv_indptr[b]:kv_indptr[b + 1]`."""
        refuse_unimplemented(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            pos_encoding_mode=pos_encoding_mode,
            window_left=window_left,
            logits_soft_cap=logits_soft_cap,
            rope_scale=rope_scale,
            rope_theta=rope_theta,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            fixed_split_size=fixed_split_size,
            disable_split_kv=disable_split_kv,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
            batch_invariant=batch_invariant,
        )
        operands = planned_operands(
            q_data_type,
            kv_data_type,
            o_data_type,
            num_qo_heads,
            num_kv_heads,
            head_dim_qk=head_dim_qk,
            head_dim_vo=head_dim_qk if head_dim_vo is None else head_dim_vo,
        )
        self._plan((qo_indptr, kv_indptr, None, None), operands, causal, sm_scale)

    @public
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: PagedCache | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Result:
        """Return `out`, or `(out, lse)`. `k` and `v` are `[keys, kv_heads, size]`, or head-major in HND."""
        refuse_unimplemented(args=args, o_scale=o_scale, kv_cache_sf=kv_cache_sf)
        check_tensor("k", k, FLOATS, 3)
        check_tensor("v", v, FLOATS, 3)
        if self._kv_layout == "HND":
            k, v = k.transpose(0, 1), v.transpose(0, 1)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, None, lse_base, lse_layout)
