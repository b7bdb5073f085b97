"""fi-attention's MLA wrapper, with its private buffers and the argument forms that FlashInfer 0.7 added."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import fi_attention
from fi_attention.adapters import DType, Result
from fi_compat.private import PrivateState, table
from fi_core import public
from fi_core.checks import INDICES, check_tensor

Packed = Tensor | tuple[Tensor, Tensor]  # the latent and rope parts, side by side or as a pair
_Family = fi_attention.BatchMLAPagedAttentionWrapper


class MLAPlanMetadata(NamedTuple):
    """A batch's tables: lists of pages, or a padded table with a row for each request. Lists win if there are both."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor) -> "MLAPlanMetadata":
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls, cum_seq_lens_q: Tensor, block_tables: Tensor, seq_lens: Tensor, max_q_len: int | None = None
    ) -> "MLAPlanMetadata":
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(cls, *tables: Any, **named: Any) -> "MLAPlanMetadata":
        return cls(*tables, **named)


def _page_lists(metadata: MLAPlanMetadata) -> tuple[Any, Any, Any, Any]:
    if not isinstance(metadata, MLAPlanMetadata):
        raise TypeError(f"metadata is a {type(metadata).__name__}, but must be an MLAPlanMetadata")
    if metadata.kv_indices is not None or (rows := metadata.block_tables) is None:
        return metadata[:4]
    requests, width = check_tensor("block_tables", rows, INDICES, 2)
    starts = torch.arange(requests + 1, dtype=rows.dtype, device=rows.device) * width
    return metadata.cum_seq_lens_q, starts, rows.reshape(-1), metadata.seq_lens


class _Planner(NamedTuple):
    wrapper: "BatchMLAPagedAttentionWrapper"

    def plan(
        self,
        float_workspace: Tensor,
        int_workspace: Tensor,
        pinned_workspace: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        causal: bool,
    ) -> None:
        """Bring these host tables to the device: SGLang's decode writes only the page ids there itself."""
        wrapper = self.wrapper
        if (layer := wrapper._layer) is None:
            raise RuntimeError("_cached_module.plan takes its dtypes from an earlier plan: call plan first")
        tables = qo_indptr, kv_indptr, wrapper._kv_indices_buf, kv_len_arr
        sizes = num_heads, head_dim_ckv, layer.rope, wrapper._page_size
        _Family.plan(wrapper, *tables, *sizes, causal, wrapper._sm_scale, layer.q_dtype, layer.kv_dtype)


class BatchMLAPagedAttentionWrapper(_Family, PrivateState):
    _kv_indptr_buf = table("kv_indptr")
    _kv_indices_buf = table("page_ids")
    _kv_len_arr_buf = table("kv_lens")
    _page_size = 1

    @property
    def _cached_module(self) -> _Planner:
        return _Planner(self)

    def plan(
        self,
        *args: Any,
        metadata: MLAPlanMetadata | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: DType = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
        **options: Any,
    ) -> None:
        """`metadata` stands for the first four arguments. The other new ones only announce what `run` will be given."""
        if skip_softmax:
            raise NotImplementedError("skip_softmax is True, but only False is implemented")
        if output_scale == "none" and output_dtype not in (None, options.get("q_data_type")):
            raise NotImplementedError(f"output_dtype is {output_dtype}, but must be q_data_type: give run an out")
        if metadata is not None:
            if args:
                raise TypeError("plan takes metadata and keywords, or positional tables, but was given both")
            args = _page_lists(metadata)
        super().plan(*args, **options)
        assert self._layer is not None
        self._page_size = self._layer.page_size

    # vLLM takes a parameter named `ckv_scale_arr` here as leave to edit FlashInfer's schedule, which we do not have.
    @public
    def run(self, *args: Any, query: Packed | None = None, kv_cache: Packed | None = None, **options: Any) -> Result:
        """`query` stands for `q_nope` and `q_pe`, and `kv_cache` for `ckv_cache` and `kpe_cache`."""
        if query is not None:
            options = dict(**options, **self._parts("query", query, "q_nope", "q_pe"))
        if kv_cache is not None:
            options = dict(**options, **self._parts("kv_cache", kv_cache, "ckv_cache", "kpe_cache"))
        return super().run(*args, **options)

    def _parts(self, name: str, given: Packed, *part_names: str) -> dict[str, Tensor]:
        if isinstance(given, Tensor):
            latent = 0 if self._layer is None else self._layer.latent  # without a plan, `run` refuses
            given = given[..., :latent], given[..., latent:]
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError(f"{name} is a {type(given).__name__}, but must be a tensor or a pair of them")
        return dict(zip(part_names, given, strict=True))
