"""The plan-and-run wrappers. `backend` is a hint, and the workspace only names the device."""

import torch
from torch import Tensor

from fi_attention import Mask
from fi_attention.adapters import (
    DType,
    Operands,
    PagedCache,
    Result,
    Scoring,
    Tables,
    Wrapper,
    check_buffer,
    checked_scoring,
    load_batch,
    planned_operands,
    ragged_cache,
    split_cache,
)
from fi_core import flashinfer_api, public
from fi_core.checks import INDICES, check_shape
from fi_dllm.adapters import offsets


class _BlockExtendWrapper(Wrapper):
    def _take_blocks(self, dllm_block_size: int, q_buffer: Tensor | None, kv_buffer: Tensor | None) -> None:
        self._block = offsets.checked_block_size(dllm_block_size)
        if self._buffers is not None:
            for name, buffer in ("q_offsets_buf", q_buffer), ("kv_offsets_buf", kv_buffer):
                if buffer is not None:
                    check_shape(name, buffer, INDICES, (self._buffers.requests,))
                    check_buffer(name, buffer, self.device)
            if q_buffer is not None and kv_buffer is None:
                kv_buffer = torch.zeros_like(q_buffer)  # `fill_buffers` may have to move both
            self._mask = Mask(self._block, q_buffer, kv_buffer)

    @property
    def dllm_block_size(self) -> int:
        return self._block

    def _plan_blocks(
        self, tables: Tables, operands: Operands, scoring: Scoring, q_offsets: Tensor | None, kv_offsets: Tensor | None
    ) -> None:
        page_size, buffers = operands.k[0], None if self._buffers is None else self._mask
        host = self._check(tables, page_size)
        batch = load_batch(tables, host, self.device)
        q_offsets = offsets.load("q_offsets", q_offsets, batch.requests, self.device)
        kv_offsets = offsets.load("kv_offsets", kv_offsets, batch.requests, self.device)
        for name, given in ("q_offsets", q_offsets), ("kv_offsets", kv_offsets):
            if given is not None and buffers is not None and getattr(buffers, name) is None:
                raise ValueError(f"{name} is given, but in graph mode needs {name}_buf")

        if buffers is None:
            self._store(batch, host, Mask(self._block, q_offsets, kv_offsets))
        else:
            self._store(batch, host)
            offsets.fill_buffers(buffers, q_offsets, kv_offsets, batch[1:5], page_size)
        self._configure(operands, scoring)


class BatchBlockExtendPagedOffsetWrapper(_BlockExtendWrapper):
    """Attention over a paged cache, in which a query sees its own block of positions and every earlier one."""

    _table_names = ("qo_indptr", "paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
    _buffer_names = ("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        dllm_block_size: int = 256,
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        q_offsets_buf: Tensor | None = None,
        kv_offsets_buf: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        """Graph mode needs the four table buffers, and a buffer for each kind of offsets that `plan` will be given."""
        buffers = (qo_indptr_buf, paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None)
        self._take_blocks(dllm_block_size, q_offsets_buf, kv_offsets_buf)

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        q_data_type: DType = torch.float16,
        sm_scale: float | None = None,
        q_offsets: Tensor | None = None,
        kv_offsets: Tensor | None = None,
        *,
        kv_data_type: DType = None,
        o_data_type: DType = None,
        logits_soft_cap: float | None = None,
    ) -> None:
        """The offsets are each request's first positions. By default keys start at 0, and queries end with them."""
        tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        model = q_data_type, kv_data_type, o_data_type, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim=head_dim, page_size=page_size)
        scoring = checked_scoring(False, None, logits_soft_cap, sm_scale)
        self._plan_blocks(tables, operands, scoring, q_offsets, kv_offsets)

    @public
    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        sm_scale: float | None = None,
        return_lse: bool = False,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Result:
        """Return `out`, or `(out, lse)`, for `q` of shape `[tokens, heads, size]`. `sm_scale` replaces the plan's."""
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, sm_scale=sm_scale)


class BatchBlockExtendRaggedOffsetWrapper(_BlockExtendWrapper):
    """The same attention, for requests whose keys lie one after another in `k` and `v`."""

    _table_names = ("qo_indptr", "kv_indptr", "", "")
    _buffer_names = ("qo_indptr_buf", "kv_indptr_buf", "", "")

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        dllm_block_size: int = 256,
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        q_offsets_buf: Tensor | None = None,
        kv_offsets_buf: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        """Graph mode needs the two table buffers, and a buffer for each kind of offsets that `plan` will be given."""
        buffers = (qo_indptr_buf, kv_indptr_buf, None, None)
        super().__init__(float_workspace_buffer, kv_layout, buffers if use_cuda_graph else None)
        self._take_blocks(dllm_block_size, q_offsets_buf, kv_offsets_buf)

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        q_data_type: DType = torch.float16,
        sm_scale: float | None = None,
        q_offsets: Tensor | None = None,
        kv_offsets: Tensor | None = None,
        *,
        kv_data_type: DType = None,
        o_data_type: DType = None,
        logits_soft_cap: float | None = None,
    ) -> None:
        """Request `b` owns the keys `kv_indptr[b]:kv_indptr[b + 1]`. The offsets are those of the paged wrapper."""
        model = q_data_type, kv_data_type, o_data_type, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim=head_dim)
        scoring = checked_scoring(False, None, logits_soft_cap, sm_scale)
        self._plan_blocks((qo_indptr, kv_indptr, None, None), operands, scoring, q_offsets, kv_offsets)

    @public
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sm_scale: float | None = None,
        return_lse: bool = False,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> Result:
        """Return `out`, or `(out, lse)`. `k` and `v` are `[keys, kv_heads, size]`, or head-major in HND."""
        k, v = ragged_cache(k, v, self._kv_layout)
        return self._attend(q, k, v, q_scale, k_scale, v_scale, out, lse, return_lse, sm_scale=sm_scale)
