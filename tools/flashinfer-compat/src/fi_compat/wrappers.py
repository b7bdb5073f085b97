"""fi-attention's decode and prefill wrappers, with what engines expect behind their public methods."""

from torch import Tensor

import fi_attention
from fi_attention.adapters import Operands
from fi_compat.private import PrivateState, table
from fi_core import check_errors


class _Planner:
    def plan(self, *arguments: object) -> None:
        """SGLang fills the buffers and then calls this. Each `run` divides its work from them, so nothing is left."""
        check_errors()


class _GroupedState(PrivateState):
    _cached_module = _Planner()

    @property
    def _custom_mask_buf(self) -> Tensor | None:
        return None if self._mask is None else self._mask.bits

    @property
    def _mask_indptr_buf(self) -> Tensor | None:
        return None if self._mask is None else self._mask.indptr

    def _explain_mismatch(self, planned: Operands, q: Tensor, k: Tensor, v: Tensor) -> None:
        # SGLang plans once, for the layer with the most heads.
        if isinstance(q, Tensor) and q.ndim == 3 and q.shape[1] < planned.q[0]:
            planned = planned._replace(q=(q.shape[1], planned.q[1]))
        super()._explain_mismatch(planned, q, k, v)


class _PagedState(_GroupedState):
    _paged_kv_indptr_buf = table("kv_indptr")
    _paged_kv_indices_buf = table("page_ids")
    _paged_kv_last_page_len_buf = table("last_page_len")


class BatchDecodeWithPagedKVCacheWrapper(fi_attention.BatchDecodeWithPagedKVCacheWrapper, _PagedState):
    pass


class BatchPrefillWithPagedKVCacheWrapper(fi_attention.BatchPrefillWithPagedKVCacheWrapper, _PagedState):
    pass


class BatchPrefillWithRaggedKVCacheWrapper(fi_attention.BatchPrefillWithRaggedKVCacheWrapper, _GroupedState):
    _kv_indptr_buf = table("kv_indptr")


# Engines pick the arguments of `plan` by `isinstance`, so these two must descend from the classes above.
class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
    fi_attention.CUDAGraphBatchDecodeWithPagedKVCacheWrapper, BatchDecodeWithPagedKVCacheWrapper
):
    pass


class BatchAttentionWithAttentionSinkWrapper(
    fi_attention.BatchAttentionWithAttentionSinkWrapper, BatchPrefillWithPagedKVCacheWrapper
):
    pass
