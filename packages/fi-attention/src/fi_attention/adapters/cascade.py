"""Attention over shared prefixes: one call for each level, so that a prefix is read once for all its requests."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from fi_attention.adapters.base import Wrapper
from fi_attention.adapters.options import (
    DType,
    checked_scoring,
    planned_operands,
    refuse_rope,
    refuse_unimplemented,
)
from fi_attention.adapters.tables import Names, Tables, load_batch
from fi_attention.kv_cache.layout import PagedCache, split_cache
from fi_attention.merge import merge_checked_in_place
from fi_core import flashinfer_api, public
from fi_core.checks import check_integer

_TABLE_NAMES = ("qo_indptr_arr", "paged_kv_indptr_arr", "paged_kv_indices_arr", "paged_kv_last_page_len")
_BUFFER_NAMES = (
    "qo_indptr_buf_arr",
    "paged_kv_indptr_buf_arr",
    "paged_kv_indices_buf_arr",
    "paged_kv_last_page_len_buf_arr",
)


def _by_level(names: Names, lists: Sequence[Sequence[Tensor] | None], levels: int) -> list[Tables]:
    for name, tensors in zip(names, lists, strict=True):
        if not isinstance(tensors, (list, tuple, Tensor)):
            raise TypeError(f"{name} is a {type(tensors).__name__}, but must be a list with a tensor for each level")
        if len(tensors) != levels:
            raise ValueError(f"{name} has {len(tensors)} entries, but needs one for each of {levels} levels")
    return list(zip(*lists, strict=True))


class _Level(Wrapper):
    def __init__(self, level: int, workspace: Tensor, kv_layout: str, buffers: Tables | None) -> None:
        self._table_names = cast(Names, tuple(f"{name}[{level}]" for name in _TABLE_NAMES))
        self._buffer_names = cast(Names, tuple(f"{name}[{level}]" for name in _BUFFER_NAMES))
        super().__init__(workspace, kv_layout, buffers)

    def state(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self._attend(q, k, v, return_lse=True)
        return out, lse


class MultiLevelCascadeAttentionWrapper:
    """A query sees the keys of its request on every level. Levels group the same rows of `q`, the most shared first."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        """The workspace only names the device. Graph mode needs the four buffers of each level."""
        levels = check_integer("num_levels", num_levels, 1)
        lists = qo_indptr_buf_arr, paged_kv_indptr_buf_arr, paged_kv_indices_buf_arr, paged_kv_last_page_len_buf_arr
        buffers = _by_level(_BUFFER_NAMES, lists, levels) if use_cuda_graph else [None] * levels
        self._levels = [_Level(level, float_workspace_buffer, kv_layout, buffers[level]) for level in range(levels)]
        self._kv_layout = kv_layout
        self.is_cuda_graph_enabled = bool(use_cuda_graph)

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]) -> None:
        """Does nothing: each call takes its scratch from torch's allocator."""

    @flashinfer_api
    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        """Each level has the tables of the paged prefill wrapper. `causal` applies to the last level alone."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        refuse_unimplemented(window_left=window_left)
        model = q_data_type, kv_data_type, None, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim=head_dim, page_size=page_size)
        shared, last = (checked_scoring(flag, -1, logits_soft_cap, sm_scale) for flag in (False, causal))
        lists = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        levels = zip(self._levels, _by_level(_TABLE_NAMES, lists, len(self._levels)), strict=True)
        # Every level is checked before any changes.
        checked = [(level, tables, level._check(tables, page_size)) for level, tables in levels]
        for level, tables, host in checked:
            level._store(load_batch(tables, host, level.device), host)
            level._configure(operands, last if level is self._levels[-1] else shared)

    @public
    def run(self, q: Tensor, paged_kv_cache: PagedCache) -> Tensor:
        """Return the output for `q` of shape `[tokens, heads, size]`."""
        k, v = split_cache(paged_kv_cache, self._kv_layout)
        out, lse = self._levels[0].state(q, k, v)
        for level in self._levels[1:]:
            merge_checked_in_place(out, lse, *level.state(q, k, v), None)
        return out

    begin_forward = plan
    forward = run
