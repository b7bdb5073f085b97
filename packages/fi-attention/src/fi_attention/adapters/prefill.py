"""FlashInfer's prefill wrappers. Parameters that appear in no body are hints, or restate the tables."""

from typing import Any

import torch
from torch import Tensor

from fi_attention.adapters.base import Result, Wrapper, WrapperWithForward, ragged_cache
from fi_attention.adapters.masks import given_mask
from fi_attention.adapters.options import (
    DType,
    Scale,
    as_dtype,
    as_float,
    checked_scoring,
    fixes_splits,
    planned_operands,
    refuse_rope,
    refuse_unimplemented,
    window_of,
)
from fi_attention.adapters.tables import HostTables, Tables
from fi_attention.gqa.arguments import ROW_DTYPES
from fi_attention.gqa.batch import Batch
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_core import flashinfer_api, public
from fi_core.checks import check_integer


class BatchPrefillWithPagedKVCacheWrapper(WrapperWithForward):
    """Attention over a paged cache for requests with any number of queries each."""

    _table_names = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
    _buffer_names = ("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf")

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
        *,
        batch_invariant: bool = False,
    ) -> None:
        """The workspace only names the device. Graph mode needs the four table buffers, which fix the batch size."""
        refuse_unimplemented(jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = (qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant)
        self._take_mask_buffers(custom_mask_buf, mask_indptr_buf)
        if max_total_num_rows is not None:
            self._max_total_num_rows = check_integer("max_total_num_rows", max_total_num_rows, 1)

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
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        refuse_unimplemented(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
        )
        model = q_data_type, kv_data_type, o_data_type, num_qo_heads, num_kv_heads
        self._plan(
            (qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len),
            planned_operands(*model, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo, page_size=page_size),
            checked_scoring(causal, window_left, logits_soft_cap, sm_scale),
            fixes_splits(fixed_split_size, disable_split_kv) or batch_invariant,
            given_mask("custom_mask", custom_mask, "packed_custom_mask", packed_custom_mask),
        )

    begin_forward = plan

    @public
    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *args: Any,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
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
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            use_fp16_softmax=use_fp16_softmax,
            uses_spcompress=uses_spcompress,
        )
        sinks, sm_scale = self._sinks_and_scale(args, sinks) if args else (sinks, None)
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        return self._attend(
            q,
            k,
            v,
            q_scale,
            k_scale,
            v_scale,
            out,
            lse,
            return_lse,
            None,
            sinks,
            window_left,
            lse_base,
            lse_layout,
            sm_scale,
        )

    @public
    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        """`run`, after replacing the plan's causal flag, window, cap and scale with these, defaults included."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        scoring = checked_scoring(causal, window_left, logits_soft_cap, sm_scale)
        return self._forward(scoring, q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    def _sinks_and_scale(self, args: tuple[Any, ...], sinks: Tensor | None) -> tuple[Tensor | None, float | None]:
        """What `run` makes of further positional arguments, which FlashInfer passes on to a custom kernel."""
        raise NotImplementedError(f"args is {len(args)} long, but custom kernels are not implemented")


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """The paged prefill wrapper, run as `run(q, paged_kv_cache, sinks, sm_scale, ...)`."""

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
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: DType = torch.bfloat16,
        kv_data_type: DType = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        """The dtypes, head sizes and window that count are those given to `plan`, which must repeat a window."""
        refuse_unimplemented(pos_encoding_mode=pos_encoding_mode)
        buffers = (qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf)
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers, custom_mask_buf, mask_indptr_buf)
        self._declared_window = window_of(window_left)

    def _check(self, tables: Tables, page_size: int, window_left: int = -1) -> HostTables:
        if window_left < 0 and self._declared_window is not None:
            raise ValueError(f"window_left is {window_left}, but the constructor was given {self._declared_window}")
        return super()._check(tables, page_size, window_left)

    def _sinks_and_scale(self, args: tuple[Any, ...], sinks: Tensor | None) -> tuple[Tensor | None, float | None]:
        if len(args) > 2 or sinks is not None:
            raise TypeError("run takes only sinks and sm_scale after the cache, and each of them once")
        return args[0], as_float("sm_scale", args[1]) if len(args) == 2 else None


class BatchPrefillWithRaggedKVCacheWrapper(WrapperWithForward):
    """Attention for requests whose keys lie one after another in `k` and `v`."""

    _table_names = ("qo_indptr", "kv_indptr", "", "")
    _buffer_names = ("qo_indptr_buf", "kv_indptr_buf", "", "")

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
        *,
        batch_invariant: bool = False,
    ) -> None:
        """The workspace only names the device. Graph mode needs the two table buffers, which fix the batch size."""
        refuse_unimplemented(jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = (qo_indptr_buf, kv_indptr_buf, None, None)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant)
        self._take_mask_buffers(custom_mask_buf, mask_indptr_buf)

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
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        has_sinks: bool | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """Request `b` owns the queries `qo_indptr[b]:qo_indptr[b + 1]` and the keys `kv_indptr[b]:kv_indptr[b + 1]`."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        refuse_unimplemented(
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr,
            v_indptr=v_indptr,
            o_indptr=o_indptr,
        )
        model = q_data_type, kv_data_type, o_data_type, num_qo_heads, num_kv_heads
        self._plan(
            (qo_indptr, kv_indptr, None, None),
            planned_operands(*model, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo),
            checked_scoring(causal, window_left, logits_soft_cap, sm_scale),
            fixes_splits(fixed_split_size, disable_split_kv) or batch_invariant,
            given_mask("custom_mask", custom_mask, "packed_custom_mask", packed_custom_mask),
        )

    begin_forward = plan

    @public
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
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
        k, v = ragged_cache(k, v, self._kv_layout)
        return self._attend(
            q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, None, None, None, lse_base, lse_layout
        )

    @public
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        """`run`, after replacing the plan's causal flag, window, cap and scale with these, defaults included."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        scoring = checked_scoring(causal, window_left, logits_soft_cap, sm_scale)
        return self._forward(scoring, q, k, v, return_lse=return_lse)


class BatchPrefillCuteDSLWrapper(Wrapper):
    """Ragged prefill, causal by default. In graph mode it owns its buffers, and the first plan fixes the batch size."""

    _table_names = ("qo_indptr", "kv_indptr", "", "")

    def __init__(self, float_workspace_buffer: Tensor, use_cuda_graph: bool = False) -> None:
        super().__init__(float_workspace_buffer)
        self.is_cuda_graph_enabled = bool(use_cuda_graph)

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor | None = None,
        num_qo_heads: int | None = None,
        num_kv_heads: int | None = None,
        head_dim_qk: int | None = None,
        head_dim_vo: int | None = None,
        causal: bool = True,
        sm_scale: float | None = None,
        q_data_type: DType = torch.float16,
        kv_data_type: DType = torch.float16,
        window_left: int = -1,
    ) -> None:
        """The first five arguments are needed. `kv_data_type` at its default follows q, and FP8 queries give fp16."""
        dtype = as_dtype("q_data_type", q_data_type, torch.float16, ROW_DTYPES)
        kv_dtype = None if kv_data_type is torch.float16 else kv_data_type
        model = dtype, kv_dtype, torch.float16 if dtype.itemsize == 1 else None, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim_qk=head_dim_qk, head_dim_vo=head_dim_vo)
        scoring = checked_scoring(causal, window_left, None, sm_scale)
        tables = (qo_indptr, kv_indptr, None, None)
        if self.is_cuda_graph_enabled and self._buffers is None:
            self._check(tables, 1)
            q_buffer, kv_buffer = torch.empty(2, len(qo_indptr), dtype=torch.int32, device=self.device)
            self._buffers = Batch.ragged(kv_buffer, q_buffer)
        self._plan(tables, operands, scoring)

    @public
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None = None,
        return_lse: bool = False,
        lse: Tensor | None = None,
    ) -> Result:
        """Return `out`, or `(out, lse)`. `k` and `v` are `[keys, kv_heads, size]`."""
        return self._attend(q, *ragged_cache(k, v, "NHD"), out=out, lse=lse, return_lse=return_lse)
