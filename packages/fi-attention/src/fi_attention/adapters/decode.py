"""FlashInfer's decode wrappers. Parameters that appear in no body are hints, or restate the tables."""

from typing import Any

from torch import Tensor

from fi_attention.adapters.base import Result, WrapperWithForward
from fi_attention.adapters.options import (
    DType,
    Scale,
    as_dtype,
    checked_scoring,
    fixes_splits,
    planned_operands,
    refuse_rope,
    refuse_unimplemented,
)
from fi_attention.adapters.tables import load_batch
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_core import flashinfer_api, public
from fi_core.checks import check_integer

TABLE_NAMES = ("", "indptr", "indices", "last_page_len")
BUFFER_NAMES = ("", "paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")


class BatchDecodeWithPagedKVCacheWrapper(WrapperWithForward):
    """Attention over a paged cache for requests that all have the same number of queries, usually one."""

    _table_names, _buffer_names = TABLE_NAMES, BUFFER_NAMES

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
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        """The workspace only names the device. Graph mode needs the three buffers, which fix the batch size."""
        refuse_unimplemented(jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = (None, paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None, batch_invariant)
        self.use_tensor_cores = use_tensor_cores
        self._q_len_per_req, self._planned_invariant = 1, False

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
        has_sinks: bool | None = None,
        batch_invariant: bool = False,
    ) -> None:
        """Request `b` owns the pages `indices[indptr[b]:indptr[b + 1]]`, with `last_page_len[b]` keys in the last."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        if window_right:  # spares a call
            refuse_unimplemented(window_right=window_right)
        dtypes = (q_data_type or data_type, kv_data_type or data_type, o_data_type)
        operands = planned_operands(*dtypes, num_qo_heads, num_kv_heads, head_dim=head_dim, page_size=page_size)
        q_len_per_req = self._checked_q_len(q_len_per_req)
        scoring = checked_scoring(q_len_per_req > 1, window_left, logits_soft_cap, sm_scale)
        invariant = fixes_splits(fixed_split_size, disable_split_kv) or batch_invariant
        self._plan((None, indptr, indices, last_page_len), operands, scoring, invariant)
        self._q_len_per_req, self._planned_invariant = q_len_per_req, bool(batch_invariant)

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
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Result:
        """Return `out`, or `(out, lse)`, for `q` of shape `[requests * q_len_per_req, heads, size]`."""
        if args or skip_softmax_threshold_scale_factor is not None or kv_cache_sf is not None:  # spares a call
            refuse_unimplemented(
                args=args,
                skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
                kv_cache_sf=kv_cache_sf,
            )
        q_len = self._q_len_per_req if q_len_per_req is None else self._checked_q_len(q_len_per_req)
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, q_len, sinks, window_left)

    @public
    def forward(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        pos_encoding_mode: str = "NONE",
        q_scale: Scale | None = None,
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
        """`run`, after replacing the plan's window, cap and scale with these, defaults included."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        scoring = checked_scoring(self._causal, window_left, logits_soft_cap, sm_scale)
        return self._forward(
            scoring, q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse
        )

    def _checked_q_len(self, q_len_per_req: int) -> int:
        q_len = check_integer("q_len_per_req", q_len_per_req, 1)
        if q_len != self._q_len_per_req and self.is_cuda_graph_enabled and self._operands is not None:
            raise ValueError(f"q_len_per_req is {q_len}, but the graph's first plan fixed it at {self._q_len_per_req}")
        return q_len


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper in graph mode."""

    _buffer_names = ("", "indptr_buffer", "indices_buffer", "last_page_len_buffer")

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


@flashinfer_api
def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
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
    q_data_type: DType = None,
    kv_data_type: DType = None,
    data_type: DType = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """`plan` again, with the dtypes and `batch_invariant` of the last.

    In graph mode it copies nothing: the caller fills the buffers. Otherwise it keeps tables on its device by reference.
    """
    if not isinstance(self, BatchDecodeWithPagedKVCacheWrapper):
        raise TypeError(f"self is a {type(self).__name__}, but must be a BatchDecodeWithPagedKVCacheWrapper")
    if self._operands is None:
        raise RuntimeError("fast_decode_plan takes its dtypes from an earlier plan: call plan first")
    refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
    q_dtype, kv_dtype, out_dtype = self._operands[:3]
    as_dtype("q_data_type", q_data_type, q_dtype, (q_dtype,))
    as_dtype("kv_data_type", kv_data_type or data_type, kv_dtype, (kv_dtype,))
    operands = planned_operands(
        q_dtype, kv_dtype, out_dtype, num_qo_heads, num_kv_heads, head_dim=head_dim, page_size=page_size
    )
    q_len_per_req = self._checked_q_len(q_len_per_req)
    scoring = checked_scoring(q_len_per_req > 1, window_left, logits_soft_cap, sm_scale)
    invariant = fixes_splits(fixed_split_size, disable_split_kv) or self._planned_invariant
    tables = (None, indptr, indices, last_page_len)
    host = self._check(tables, page_size, scoring[1])
    if not self.is_cuda_graph_enabled:
        self._store(load_batch(tables, {} if self.device.type == "cpu" else host, self.device), host)
    self._configure(operands, scoring, invariant)
    self._q_len_per_req = q_len_per_req
