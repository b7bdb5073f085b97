"""The launches around a kernel that works on pieces: the planner before it, and the merge after it."""

import torch
from torch import Tensor

from fi_attention.gqa.schedule import Pieces
from fi_core import Gpu


def plan_pieces(
    gpu: Gpu,
    way: Pieces,
    q: Tensor,
    k: Tensor,
    tables: tuple[Tensor | None, ...],
    errors: int,
    block: int,
    window: int,
    requests: int,
) -> tuple[Tensor, Tensor]:
    """The plan, and room for the partial results. `tables` are the planner's, from `q_indptr` on."""
    kernels, _, plan_shape, partials_shape, section = way
    plan, partials = gpu.scratch(q, *plan_shape, dtype=torch.int32), gpu.scratch(q, *partials_shape)
    if section:
        slots, heads, _, _ = partials_shape
        gpu.launch(
            kernels.plan, (min(requests + 1, 4 * gpu.card.sm_count), 1, 1), k, *tables, plan, errors, block, window,
            requests, q.shape[0], heads, kernels.workers, slots,
        )  # fmt: skip
    return plan, partials


def merge_pieces(gpu: Gpu, way: Pieces, plan: Tensor, partials: Tensor, out: Tensor, lse: Tensor | None) -> None:
    if way.may_split:
        gpu.launch(way.kernels.merge, (way.kernels.mergers, 1, 1), plan, partials, out, lse)
