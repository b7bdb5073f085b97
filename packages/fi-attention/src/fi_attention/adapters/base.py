"""What every plan-and-run wrapper shares: the stored plan, and its translation into one call of `attention`."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fi_attention.adapters.options import Operands, as_float, check_choice
from fi_attention.adapters.tables import Names, Tables, batch_of_buffers, fill_buffers, load_batch
from fi_attention.gqa import attention
from fi_attention.gqa.batch import Batch
from fi_core import check_errors
from fi_core.checks import check_or_allocate, check_tensor

Result = Tensor | tuple[Tensor, Tensor]


class Wrapper:
    """`plan` checks and stores; `run` divides its work on the device, from the tables as they then are.

    Host tables are copied. Device tables are kept by reference, or in graph mode copied into the caller's buffers.
    """

    _TABLE_NAMES: ClassVar[Names]
    _BUFFER_NAMES: ClassVar[Names]

    def __init__(self, workspace: Tensor, kv_layout: str, use_cuda_graph: bool, buffers: Tables) -> None:
        if not isinstance(workspace, Tensor):
            raise TypeError(f"float_workspace_buffer is a {type(workspace).__name__}, but must be a tensor")
        check_choice("kv_layout", kv_layout, ("NHD", "HND"))
        self.device = workspace.device
        self._kv_layout = kv_layout
        self._buffers = batch_of_buffers(self._BUFFER_NAMES, buffers, self.device) if use_cuda_graph else None
        self._max_total_num_rows: int | None = None
        self._operands: Operands | None = None
        self._batch = Batch()
        self._planned_rows = 0
        self._causal = False
        self._sm_scale: float | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers is not None

    def _plan(self, tables: Tables, operands: Operands, causal: bool, sm_scale: float | None) -> None:
        check_errors()
        if sm_scale is not None:
            sm_scale = as_float("sm_scale", sm_scale)
        batch, rows = load_batch(self._TABLE_NAMES, tables, operands.k[0], self.device)
        if self._buffers is None:
            self._batch, self._planned_rows = batch, rows or 0
        else:
            limit = self._max_total_num_rows
            if rows is not None and limit is not None and rows > limit:
                raise ValueError(
                    f"qo_indptr ends at {rows}, but the first plan or max_total_num_rows allows the graph {limit} rows"
                )
            fill_buffers(self._TABLE_NAMES, self._buffers, batch)
            self._batch = self._buffers
            if limit is None and self._operands is None:
                self._max_total_num_rows = rows
        self._operands, self._causal, self._sm_scale = operands, bool(causal), sm_scale

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_scale: float | None,
        k_scale: float | None,
        v_scale: float | None,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        q_len_per_req: int | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Result:
        """`k` and `v` are token-major. Arguments are positional and tested before they are used, to spare host time."""
        if self._operands is None:
            raise RuntimeError("run needs a plan: call plan first")
        dtype, (heads, size), k_shape, v_shape = self._operands
        shape = q.shape if isinstance(q, Tensor) else ()
        rows = shape[0] if shape else 0
        # `attention` compares the rest: the dtypes of k and v with q's, and the other sizes of v with k's.
        if shape != (rows, heads, size) or q.dtype != dtype or k.shape[1:] != k_shape or v.size(-1) != v_shape[-1]:
            self._explain_mismatch(self._operands, q, k, v)
        if q_len_per_req is None:
            causal = self._causal
            if rows < self._planned_rows:
                raise ValueError(f"q has {rows} rows, but the planned qo_indptr needs {self._planned_rows}")
        else:
            causal = q_len_per_req > 1
            if rows != self._batch.requests * q_len_per_req:
                raise ValueError(f"q has {rows} rows, but needs {q_len_per_req} for each of {self._batch.requests}")

        scale = self._sm_scale
        if q_scale is not None or k_scale is not None:
            scale = size**-0.5 if scale is None else scale
            scale *= 1.0 if q_scale is None else as_float("q_scale", q_scale)
            scale *= 1.0 if k_scale is None else as_float("k_scale", k_scale)
        out_scale = 1.0 if v_scale is None else as_float("v_scale", v_scale)
        if lse_base != "log2" or lse_layout != "NH":
            check_choice("lse_base", lse_base, ("log2", "ln"))
            check_choice("lse_layout", lse_layout, ("NH", "HN"))
        if lse is None and not return_lse:
            return attention(q, k, v, self._batch, causal=causal, scale=scale, out_scale=out_scale, out=out)

        lse = check_or_allocate("lse", lse, torch.float32, (rows, heads) if lse_layout == "NH" else (heads, rows), q)
        by_row = lse if lse_layout == "NH" else lse.T
        out = attention(q, k, v, self._batch, causal=causal, scale=scale, out_scale=out_scale, out=out, lse=by_row)
        if lse_base == "ln":
            lse.mul_(math.log(2))
        return (out, lse) if return_lse else out

    def _explain_mismatch(self, planned: Operands, q: Tensor, k: Tensor, v: Tensor) -> None:
        for name, tensor, sizes in ("q", q, planned.q), ("k", k, planned.k), ("v", v, planned.v):
            shape = tuple(check_tensor(name, tensor, (planned.dtype,)))
            if shape[1:] != sizes:
                order = " in NHD order" if name != "q" and self._kv_layout == "HND" else ""
                raise ValueError(f"{name} has shape {shape}{order}, but the plan needs it to end in {sizes}")
