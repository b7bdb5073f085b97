"""FlashInfer's wrapper for MLA over lists of pages. Parameters that appear in no body are hints."""

import math

import torch
from torch import Tensor

from fi_attention.adapters.base import Result, Wrapper
from fi_attention.adapters.functions.arguments import table_batch
from fi_attention.adapters.mla.layer import Layer, check_planned, planned_layer, result_dtype
from fi_attention.adapters.options import DType, Scale, as_float, product, refuse_unimplemented
from fi_attention.adapters.tables import check_tables, check_token_lengths, load_batch, with_last_page_len
from fi_attention.gqa.batch import Batch
from fi_attention.gqa.kernels.work import MAX_KEYS
from fi_attention.mla import latent_attention
from fi_core import check_errors, flashinfer_api, public
from fi_core.checks import FP8S, check_tensor


def _in_tokens(batch: Batch) -> Batch:
    """`kv_len_arr` travels with the tables in the place of `last_page_len`."""
    return Batch(batch.requests, batch.q_indptr, batch.kv_indptr, batch.page_ids, None, batch.last_page_len)


def _positive(name: str, scale: object) -> float:
    if not 0 < (value := as_float(name, scale)) < math.inf:
        raise ValueError(f"{name} is {value}, but must be positive and finite")
    return value


def _cache_scales(layer: Layer, ckv_scale: float | None, kpe_scale: float | None) -> tuple[float, float]:
    """The scale of the latent part, and that of the rope part relative to it."""
    if layer.kv_dtype not in FP8S:
        raise ValueError(f"ckv_scale or kpe_scale is given, but they need an FP8 cache, not one of {layer.kv_dtype}")
    if ckv_scale is None or (kpe_scale is None and layer.rope):
        raise ValueError(f"ckv_scale is {ckv_scale} and kpe_scale is {kpe_scale}, but an FP8 cache needs both")
    scale = _positive("ckv_scale", ckv_scale)
    return scale, _positive("kpe_scale", kpe_scale) / scale if layer.rope else 1.0


class BatchMLAPagedAttentionWrapper(Wrapper):
    """Decode and prefill over a paged latent cache, with the weights absorbed into the queries."""

    _table_names = _buffer_names = ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")
    _sm_scale: float

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        """The workspace only names the device. Graph mode needs the four buffers, which fix the batch size."""
        buffers = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        super().__init__(float_workspace_buffer, buffers=buffers if use_cuda_graph else None)
        if self._buffers is not None:
            self._buffers = _in_tokens(self._buffers)
        self._layer: Layer | None = None

    @flashinfer_api
    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: DType,
        kv_data_type: DType,
        use_profiler: bool = False,
    ) -> None:
        """Request `b` has `kv_len_arr[b]` tokens, in the first pages of `kv_indices[kv_indptr[b]:kv_indptr[b + 1]]`."""
        if use_profiler:
            refuse_unimplemented(use_profiler=use_profiler)
        dtypes = "q_data_type", q_data_type, kv_data_type
        layer = planned_layer(num_heads, page_size, *dtypes, head_dim_ckv=head_dim_ckv, head_dim_kpe=head_dim_kpe)
        sm_scale = as_float("sm_scale", sm_scale)
        tables = qo_indptr, kv_indptr, kv_indices, kv_len_arr
        check_errors()
        host = check_tables(self._table_names, tables, MAX_KEYS, self.device, self._buffers, has_unused_pages=True)
        check_token_lengths(host, layer.page_size)
        # Traces have canonical names only for that form. A graph's buffers may come to hold any lengths.
        if self._buffers is None and (usual := with_last_page_len(host, layer.page_size)):
            self._store(load_batch(tables, usual, self.device), host)
        else:
            self._store(_in_tokens(load_batch(tables, host, self.device)), host)
        if self._planned_rows != self._batch.requests:  # only a decode drops q_indptr: traces name the rest prefills
            self._unpadded_batch = self._batch
        self._layer, self._causal, self._sm_scale = layer, bool(causal), sm_scale

    @public
    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: Scale | None = None,
        sinks: Tensor | None = None,
    ) -> Result:
        """Return `out`, shaped like `q_nope`, or `(out, lse)`.

        Queries are `[tokens, heads, size]` and caches `[pages, page_size, size]`; each pair may be slices of one
        tensor. An FP8 cache holds its values over `ckv_scale` and `kpe_scale`, and an FP8 `out` its over `o_scale`.
        """
        layer = self._layer
        if layer is None:
            raise RuntimeError("run needs a plan: call plan first")
        if profiler_buffer is not None or ckv_scale_arr is not None:
            refuse_unimplemented(profiler_buffer=profiler_buffer, ckv_scale_arr=ckv_scale_arr)
        q_dtype, kv_dtype, heads, page_size, latent, rope = layer
        try:  # `latent_attention` compares the rest
            rows, q_heads, q_size = q_nope.shape
            is_as_planned = (
                (q_heads, q_size, q_pe.shape[2], ckv_cache.shape[1]) == (heads, latent, rope, page_size)
                and q_nope.dtype is q_dtype
                and ckv_cache.dtype is kv_dtype
            )
        except (AttributeError, ValueError, IndexError):
            is_as_planned = False
        if not is_as_planned:
            check_planned("q_nope", q_nope, q_dtype, (heads, latent), 3)
            check_planned("q_pe", q_pe, q_dtype, (heads, rope), 3)
            check_planned("ckv_cache", ckv_cache, kv_dtype, (page_size, latent), 3)
        if rows < self._planned_rows:
            raise ValueError(f"q_nope has {rows} rows, but the planned qo_indptr needs {self._planned_rows}")
        batch = self._unpadded_batch if rows == self._planned_rows else self._batch
        if kv_len is not None or page_table is not None:
            batch = table_batch(("page_table", "kv_len", "qo_indptr"), page_table, kv_len, self._batch.q_indptr)

        out_scale = rope_scale = 1.0
        if kv_dtype in FP8S or ckv_scale is not None or kpe_scale is not None:
            out_scale, rope_scale = _cache_scales(layer, ckv_scale, kpe_scale)
        scale: Scale = self._sm_scale * out_scale
        if q_scale is not None:
            scale = product(sm_scale=scale, q_scale=q_scale)
        if o_scale is not None:
            check_tensor("out, with an o_scale,", out, (torch.float8_e4m3fn,))
            out_scale /= _positive("o_scale", o_scale)
        result = latent_attention(
            (q_nope, q_pe),
            (ckv_cache, kpe_cache),
            batch,
            scale=scale,
            causal=self._causal and batch.q_indptr is not None,  # a lone query sees every key anyway
            sinks=sinks,
            out_scale=out_scale,
            rope_scale=rope_scale,
            out=out,
            out_dtype=result_dtype(q_dtype) if out is None else None,
            lse=lse,
            return_lse=return_lse,
        )
        if return_lse_base_on_e and (written := result[1] if return_lse else lse) is not None:
            written.mul_(math.log(2))
        return result
