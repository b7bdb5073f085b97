"""Block-sparse attention: paged prefill in which a row of blocks is a request, and a block of keys a page."""

import torch
from torch import Tensor

from fi_attention.adapters.base import Result, WrapperWithForward, ragged_cache
from fi_attention.adapters.masks import GivenMask, given_mask
from fi_attention.adapters.options import (
    DType,
    checked_scoring,
    planned_operands,
    refuse_rope,
    refuse_unimplemented,
)
from fi_attention.adapters.tables import on_device
from fi_core import flashinfer_api, public
from fi_core.checks import INDICES, check_integer, check_shape, check_tensor
from fi_core.sizes import ceil_div


def _by_query(mask: Tensor, indptr: Tensor) -> Tensor:
    """Reorder `[blocks, R, C]` so that each row of blocks becomes one `[R, its blocks * C]` matrix."""
    blocks, height, width = mask.shape
    indptr = indptr.long().contiguous()
    strip = torch.arange(blocks * height, device=mask.device) + indptr[0] * height  # one query against one block
    after = torch.searchsorted(indptr, strip // height, right=True).clamp(max=len(indptr) - 1)
    first = indptr[after - 1]
    count, place = (indptr[after] - first).clamp(min=1), strip - first * height
    source = (first + place % count) * height + place // count
    return mask.view(-1, width)[source.clamp(0, blocks * height - 1)]


class BlockSparseAttentionWrapper(WrapperWithForward):
    """`M` queries against `N` keys, in blocks of `R` by `C` that a compressed sparse row table lists."""

    _table_names = ("M", "indptr", "indices", "C")

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        super().__init__(float_workspace_buffer)
        self._key_blocks = (0, 1)

    @flashinfer_api
    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,  # noqa: N803
        N: int,  # noqa: N803
        R: int,  # noqa: N803
        C: int,  # noqa: N803
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        o_data_type: DType = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
    ) -> None:
        """Row `r` sees the blocks `indices[indptr[r]:indptr[r + 1]]`, and `mask` has an `[R, C]` matrix for each.

        `causal` and `packed_mask` refer to a row's keys as gathered, not to their places in `k`.
        """
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        refuse_unimplemented(block_mask=block_mask)
        queries, keys = check_integer("M", M, 0), check_integer("N", N, 0)
        height, width = check_integer("R", R, 1), check_integer("C", C, 1)
        if keys % width:
            raise ValueError(f"N is {keys}, but must be a multiple of C, {width}")
        model = q_data_type, kv_data_type, o_data_type, num_qo_heads, num_kv_heads
        operands = planned_operands(*model, head_dim=head_dim, page_size=width)
        scoring = checked_scoring(causal, -1, logits_soft_cap, sm_scale)

        rows, columns = ceil_div(queries, height), keys // width
        check_shape("indptr", indptr, INDICES, (rows + 1,))
        (blocks,) = check_tensor("indices", indices, INDICES, 1)
        if indptr.is_cpu and indices.is_cpu and (used := indices[indptr[0] : indptr[-1]]).ge(columns).any():
            raise ValueError(f"indices holds {int(used.max())}, but N and C give only {columns} blocks")
        q_indptr = (height * torch.arange(rows + 1, device="cpu")).clamp(max=queries).to(indptr.dtype)
        tables = (q_indptr, indptr, indices, q_indptr.new_full((rows,), width))

        given = given_mask("mask", mask, "packed_mask", packed_mask)
        if given is not None and packed_mask is None:
            check_shape("mask", mask, (torch.bool,), (blocks, height, width))
            self._check(tables, width)
            starts = on_device("indptr", indptr, self.device)
            by_block = on_device(*given, self.device).view(blocks, height, width)
            given = GivenMask("mask", _by_query(by_block, starts).view(-1))
        self._plan(tables, operands, scoring, given_mask=given)
        self._key_blocks = (columns, width)

    begin_forward = plan

    @public
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Result:
        """Return `out`, or `(out, lse)`. `q` is `[M, heads, size]`, and `k` and `v` are `[N, kv_heads, size]`."""
        refuse_unimplemented(scale_q=scale_q, scale_k=scale_k, scale_v=scale_v)
        k, v = ragged_cache(k, v, "NHD")
        if self._operands is not None:
            columns, width = self._key_blocks
            if not k.shape[0] == v.shape[0] == columns * width:
                raise ValueError(f"k and v have {k.shape[0]} and {v.shape[0]} rows, but need N, {columns * width}")
            if isinstance(q, Tensor) and q.shape[:1] != (self._planned_rows,):
                raise ValueError(f"q has shape {tuple(q.shape)}, but needs M rows, {self._planned_rows}")
            k, v = k.view(columns, width, *k.shape[1:]), v.view(columns, width, *v.shape[1:])
        return self._attend(q, k, v, out=out, lse=lse, return_lse=return_lse)

    @public
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        """`run`, after replacing the plan's cap and scale with these, defaults included."""
        refuse_rope(pos_encoding_mode, rope_scale, rope_theta)
        scoring = checked_scoring(self._causal, -1, logits_soft_cap, sm_scale)
        return self._forward(scoring, q, k, v, scale_q, scale_k, scale_v, return_lse=return_lse)
