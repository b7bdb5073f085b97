"""What every plan-and-run wrapper shares: the stored plan, and its translation into one call of `attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fi_attention.adapters.masks import GivenMask, fill_mask_buffers, load_mask, mask_sizes
from fi_attention.adapters.options import Operands, Scale, Scoring, check_choice, product, window_of
from fi_attention.adapters.tables import (
    PAGE_IDS,
    Q_INDPTR,
    HostTables,
    Names,
    Tables,
    batch_of_buffers,
    check_buffer,
    check_tables,
    fill_buffers,
    load_batch,
    shares_equally,
)
from fi_attention.gqa import attention
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.mask import Mask
from fi_attention.gqa.specs import FEW_ROWS
from fi_core import check_errors, public
from fi_core.callers import with_origin
from fi_core.checks import FLOATS, FP8S, INDICES, check_or_allocate, check_shape, check_tensor

Result = Tensor | tuple[Tensor, Tensor]
_KV_DTYPES = (*FLOATS, *FP8S)


def ragged_cache(k: Tensor, v: Tensor, kv_layout: str) -> tuple[Tensor, Tensor]:
    """`k` and `v` as `[keys, kv_heads, size]`."""
    check_tensor("k", k, _KV_DTYPES, 3)
    check_tensor("v", v, _KV_DTYPES, 3)
    return (k, v) if kv_layout == "NHD" else (k.transpose(0, 1), v.transpose(0, 1))


class Wrapper:
    """`plan` checks and stores; `run` divides its work on the device, from the tables as they then are.

    Host tables are copied. Device tables are kept by reference, or in graph mode copied into the caller's buffers.
    """

    _table_names: Names
    _buffer_names: Names

    def __init__(
        self, workspace: Tensor, kv_layout: str = "NHD", buffers: Tables | None = None, batch_invariant: bool = False
    ) -> None:
        if not isinstance(workspace, Tensor):
            raise TypeError(f"float_workspace_buffer is a {type(workspace).__name__}, but must be a tensor")
        check_choice("kv_layout", kv_layout, ("NHD", "HND"))
        self.device = workspace.device
        self.is_cuda_graph_enabled = buffers is not None
        self._kv_layout = kv_layout
        self._buffers = None if buffers is None else batch_of_buffers(self._buffer_names, buffers, self.device)
        self._max_total_num_rows: int | None = None
        self._operands: Operands | None = None
        self._batch = self._unpadded_batch = Batch()  # the second serves a q of exactly the planned rows
        self._planned_rows = 0
        self._mask: Mask | None = None  # in graph mode, always that of the buffers
        self._causal, self._window_left, self._logits_soft_cap = False, -1, 0.0
        self._sm_scale: float | None = None
        self._always_invariant = self._batch_invariant = bool(batch_invariant)

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Does nothing: each call takes its scratch from torch's allocator."""

    def end_forward(self) -> None:
        """Does nothing: a plan holds nothing that needs releasing."""

    def _take_mask_buffers(self, bits: Tensor | None, indptr: Tensor | None) -> None:
        if self._buffers is None or (bits is None and indptr is None):
            return
        check_buffer("custom_mask_buf", bits, self.device)
        check_buffer("mask_indptr_buf", indptr, self.device)
        check_tensor("custom_mask_buf", bits, (torch.uint8,), 1)
        check_shape("mask_indptr_buf", indptr, INDICES, (self._buffers.requests + 1,))
        self._mask = Mask(bits=bits, indptr=indptr)

    def _plan(
        self,
        tables: Tables,
        operands: Operands,
        scoring: Scoring,
        batch_invariant: bool = False,
        given_mask: GivenMask | None = None,
    ) -> None:
        page_size = operands.k[0]
        host = self._check(tables, page_size, scoring[1])
        batch, mask = load_batch(tables, host, self.device), None
        if given_mask is not None:
            if self._buffers is not None and self._mask is None:
                raise ValueError(
                    f"{given_mask.name} is given, but in graph mode needs custom_mask_buf and mask_indptr_buf"
                )
            lengths_on_host = all(x is None or x.is_cpu for role, x in enumerate(tables) if role != PAGE_IDS)
            sizes = mask_sizes(tables if lengths_on_host else batch[1:], page_size)
            mask = load_mask(given_mask, sizes, self.device, None if self._buffers is None else self._mask)
        self._store(batch, host, mask)
        self._configure(operands, scoring, batch_invariant)

    def _check(self, tables: Tables, page_size: int, window_left: int = -1) -> HostTables:
        """Refuse bad tables, before `_store` and `_configure` change anything."""
        check_errors()
        host = check_tables(self._table_names, tables, page_size, self.device, self._buffers, window_left >= 0)
        limit = self._max_total_num_rows
        if self._buffers is not None and limit is not None and Q_INDPTR in host and host[Q_INDPTR][-1] > limit:
            raise ValueError(
                f"{self._table_names[Q_INDPTR]} ends at {host[Q_INDPTR][-1]}, "
                f"but the first plan or max_total_num_rows allows the graph {limit} rows"
            )
        return host

    def _store(self, batch: Batch, host: HostTables, mask: Mask | None = None) -> None:
        q_indptr = host.get(Q_INDPTR)
        if self._buffers is None:
            self._batch = self._unpadded_batch = batch
            self._mask, self._planned_rows = mask, 0 if q_indptr is None else int(q_indptr[-1])
            if q_indptr is not None and shares_equally(q_indptr):
                self._unpadded_batch = Batch(batch.requests, None, *batch[2:])
            return
        fill_buffers(self._buffers, batch)
        if mask is not None and self._mask is not None:
            fill_mask_buffers(self._mask, mask)
        self._batch = self._unpadded_batch = self._buffers
        if q_indptr is not None and self._max_total_num_rows is None and self._operands is None:
            self._max_total_num_rows = int(q_indptr[-1])

    def _configure(self, operands: Operands, scoring: Scoring, batch_invariant: bool = False) -> None:
        self._operands, self._batch_invariant = operands, bool(batch_invariant) or self._always_invariant
        self._causal, self._window_left, self._logits_soft_cap, self._sm_scale = scoring
        # Only the one-launch kernel gains from dropping q_indptr. Other calls keep it, and so their names in traces.
        group = operands.q[0] // operands.k[-2]
        if self._batch_invariant or self._planned_rows * group > FEW_ROWS * self._batch.requests:
            self._unpadded_batch = self._batch

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_scale: Scale | None = None,
        k_scale: Scale | None = None,
        v_scale: Scale | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        q_len_per_req: int | None = None,
        sinks: Tensor | None = None,
        window_left: int | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        sm_scale: float | None = None,
        soft_cap: float | None = None,
        mask: Mask | None = None,
    ) -> Result:
        """`k` and `v` are token-major. A window, scale, cap or mask replaces the plan's for this call.

        To spare host time, the main wrappers pass arguments by position, and each is tested before it is used.
        """
        if self._operands is None:
            raise RuntimeError("run needs a plan: call plan first")
        q_dtype, kv_dtype, out_dtype, (heads, size), k_shape, v_shape = self._operands
        shape = q.shape if isinstance(q, Tensor) else ()
        rows = shape[0] if shape else 0
        # `attention` compares the rest: the dtype and the other sizes of v with k's.
        if (
            shape != (rows, heads, size)
            or q.dtype is not q_dtype
            or k.dtype is not kv_dtype
            or k.shape[1:] != k_shape
            or v.shape[-1] != v_shape[-1]
        ):
            self._explain_mismatch(self._operands, q, k, v)
        batch, mask = self._batch, self._mask if mask is None else mask
        if q_len_per_req is not None:
            causal = q_len_per_req > 1
            if rows != batch.requests * q_len_per_req:
                need = f"{q_len_per_req} for each of {batch.requests}"
                raise ValueError(f"{with_origin('q', q)} has {rows} rows, but needs {need}")
        else:
            causal = self._causal and mask is None
            if rows < self._planned_rows:
                need = f"the planned qo_indptr needs {self._planned_rows}"
                raise ValueError(f"{with_origin('q', q)} has {rows} rows, but {need}")
            if rows == self._planned_rows:
                batch = self._unpadded_batch

        window_left = self._window_left if window_left is None else window_left
        scale: Scale | None = self._sm_scale if sm_scale is None else sm_scale
        if q_scale is not None or k_scale is not None:
            scale = product(sm_scale=size**-0.5 if scale is None else scale, q_scale=q_scale, k_scale=k_scale)
        if lse_base != "log2" or lse_layout != "NH":
            check_choice("lse_base", lse_base, ("log2", "ln"))
            check_choice("lse_layout", lse_layout, ("NH", "HN"))
        if return_lse or lse is not None:
            lse_shape = (rows, shape[1]) if lse_layout == "NH" else (shape[1], rows)
            lse = check_or_allocate("lse", lse, torch.float32, lse_shape, q)
        out = attention(
            q,
            k,
            v,
            batch,
            causal=causal,
            window=None if window_left == -1 else window_of(window_left),
            mask=mask,
            soft_cap=soft_cap or self._logits_soft_cap or None,
            sinks=sinks,
            scale=scale,
            out_scale=1.0 if v_scale is None else product(v_scale=v_scale),
            batch_invariant=self._batch_invariant,
            out=out,
            out_dtype=out_dtype,
            lse=lse if lse is None or lse_layout == "NH" else lse.T,
        )
        if lse is None:
            return out
        if lse_base == "ln":
            lse.mul_(math.log(2))
        return (out, lse) if return_lse else out

    def _explain_mismatch(self, planned: Operands, q: Tensor, k: Tensor, v: Tensor) -> None:
        for name, tensor, sizes in ("q", q, planned.q), ("k", k, planned.k), ("v", v, planned.v):
            shape = tuple(check_tensor(name, tensor, (planned.q_dtype if name == "q" else planned.kv_dtype,)))
            if shape[1:] != sizes:
                order = " in NHD order" if name != "q" and self._kv_layout == "HND" else ""
                found = f"{with_origin(name, tensor)} has shape {shape}{order}"
                raise ValueError(f"{found}, but the plan needs it to end in {sizes}")


class WrapperWithForward(Wrapper):
    """Adds what FlashInfer's older method names share."""

    run: Callable[..., Result]
    forward: Callable[..., Result]

    @public
    def run_return_lse(self, *args: Any, **options: Any) -> Result:
        """`run`, returning `(out, lse)`."""
        return self.run(*args, return_lse=True, **options)

    @public
    def forward_return_lse(self, *args: Any, **options: Any) -> Result:
        """`forward`, returning `(out, lse)`."""
        return self.forward(*args, return_lse=True, **options)

    def _forward(self, scoring: Scoring, q: Tensor, *cache: Any, **options: Any) -> Result:
        planned = self._causal, self._window_left, self._logits_soft_cap, self._sm_scale
        self._causal, self._window_left, self._logits_soft_cap, self._sm_scale = scoring
        lasts = False
        try:
            result = self.run(q, *cache, **options)
            lasts = not q.is_meta  # how `fi_trace` runs a call. Like a refused one, it must change nothing
            return result
        finally:
            if not lasts:
                self._causal, self._window_left, self._logits_soft_cap, self._sm_scale = planned
