"""Routing and experts as one operator, so that a call from logits has one definition."""

import torch
from torch import Tensor

from fi_core import Operator
from fi_moe.experts import Hidden
from fi_moe.experts.weights import Experts
from fi_moe.routed import launch, reference
from fi_moe.routing.methods import Router

_routed_experts = Operator(
    "routed_experts",
    reference=reference.routed_experts,
    launcher=launch.routed_experts,
    writes=["out", "slot_rows", "weights", "replay"],
)


def run_routed(
    router: Router,
    hidden: Hidden,
    experts: Experts,
    out: Tensor,
    slot_rows: Tensor | None = None,
    weights: Tensor | None = None,
    replay: Tensor | None = None,
    weights_on_input: bool = False,
) -> None:
    """`run_router`, then `run_experts`. A floating `weights [tokens, top_k]` gets the routing's weights."""
    _routed_experts(
        *router, *hidden, *experts.operands, out, slot_rows, weights, replay,
        torch.float32 if weights is None else weights.dtype, out.dtype, slot_rows is None, weights_on_input, False,
    )  # fmt: skip
