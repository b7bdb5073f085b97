"""DeepSeek-V3's routing under FlashInfer's name."""

import torch
from torch import Tensor

from fi_core import public
from fi_core.checks import FLOATS, check_shape
from fi_moe.routing import replay_rows, run_router
from fi_moe.routing.methods import Names, check_router

_NAMES = Names("scores", "topk", "method", "bias", "n_group", "topk_group", "routed_scaling_factor")


@public
def fused_topk_deepseek(
    scores: Tensor,
    bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    routed_scaling_factor: float,
    topk_values: Tensor,
    topk_indices: Tensor,
    launch_with_pdl: bool = True,
    routing_replay_out: Tensor | None = None,
    *,
    backend: str = "default",
) -> None:
    """Route raw logits `scores [T, E]` as DeepSeek-V3 does, into `topk_values` and `topk_indices`, both `[T, topk]`."""
    router = check_router(scores, topk, "deepseek_v3", bias, n_group, topk_group, routed_scaling_factor, True, _NAMES)
    shape = scores.shape[0], router.top_k
    check_shape("topk_values", topk_values, FLOATS, shape)
    check_shape("topk_indices", topk_indices, (torch.int32,), shape)
    run_router(router, topk_indices, topk_values, replay_rows(routing_replay_out, *shape))
