"""Choosing each token's experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Operator, public
from fi_core.checks import check_tensor
from fi_core.memory import allocate
from fi_moe.routing import launch, reference
from fi_moe.routing.methods import Router, RoutingMethodType, check_router

_route = Operator("route", reference=reference.route, launcher=launch.route, writes=["ids", "weights", "replay"])


class Routing(NamedTuple):
    """Each token's experts and their weights, both `[tokens, top_k]`."""

    ids: Tensor
    weights: Tensor


@public
def route(
    logits: Tensor,
    top_k: int,
    method: str | RoutingMethodType = "renormalize",
    *,
    bias: Tensor | None = None,
    groups: int | None = None,
    kept_groups: int | None = None,
    scale: float = 1.0,
    normalize: bool = True,
) -> Routing:
    """Choose `top_k` experts for each row of `logits`, best first, as int32 ids and fp32 weights.

    Ties go to the lower id, and NaN counts as infinity. A setting that `method` has no use for is refused.
    """
    router = check_router(logits, top_k, method, bias, groups, kept_groups, scale, normalize)
    dropped = (
        ("bias", bias is not router.bias),
        ("groups", (groups or 1) != router.groups),
        ("kept_groups", (kept_groups or 1) != router.kept_groups),
        ("scale", scale != router.scale),
        ("normalize", normalize != router.normalize),
    )
    for name, is_dropped in dropped:
        if is_dropped:
            lack = " without groups" * (router.method == "deepseek_v3" and name == "kept_groups")
            raise ValueError(f"{name} was given, but the method {router.method} has no use for it{lack}")
    shape = logits.shape[0], router.top_k
    ids, weights = allocate(logits, shape, torch.int32), allocate(logits, shape, torch.float32)
    run_router(router, ids, weights)
    return Routing(ids, weights)


def run_router(router: Router, ids: Tensor, weights: Tensor, replay: Tensor | None = None) -> None:
    """Fill int32 `ids` and floating `weights`, both `[tokens, top_k]`. `replay` comes from `replay_rows`."""
    _route(*router, ids, weights, replay, weights.dtype)


def replay_rows(replay: Tensor | None, tokens: int, top_k: int) -> Tensor | None:
    """The rows of FlashInfer's `routing_replay_out` that get a copy of the ids."""
    if replay is None:
        return None
    rows, columns = check_tensor("routing_replay_out", replay, (torch.int16,), 2)
    if rows < tokens or columns != top_k:
        raise ValueError(f"routing_replay_out has shape {(rows, columns)}, but needs at least {tokens} rows of {top_k}")
    return replay[:tokens]
