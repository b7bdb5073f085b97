import torch

from fi_moe.experts.reference import experts
from fi_moe.routing.reference import route


def routed_experts(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    method: str,
    top_k: int,
    groups: int,
    kept_groups: int,
    scale: float,
    normalize: bool,
    hidden: torch.Tensor,
    hidden_scales: torch.Tensor | None,
    hidden_factor: torch.Tensor | None,
    hidden_format: str | None,
    hidden_layout: str | None,
    w1: torch.Tensor,
    w1_scales: torch.Tensor | None,
    w1_factor: torch.Tensor | None,
    b1: torch.Tensor | None,
    w2: torch.Tensor,
    w2_scales: torch.Tensor | None,
    w2_factor: torch.Tensor | None,
    b2: torch.Tensor | None,
    alpha: torch.Tensor | None,
    beta: torch.Tensor | None,
    limit: torch.Tensor | None,
    gate_factor: torch.Tensor | None,
    mid_factor: torch.Tensor | None,
    out_factor: torch.Tensor | None,
    w_format: str | None,
    w1_layout: str | None,
    w2_layout: str | None,
    w1_order: str | None,
    w2_order: str | None,
    pairing: str,
    activation: str,
    first_expert: int,
    weights_dtype: torch.dtype,
    out_dtype: torch.dtype,
    is_summed: bool,
    weights_on_input: bool,
    batch_invariant: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns what `experts` does, then the routing weights, and the ids as int16."""
    ids, weights, replay = route(logits, bias, method, top_k, groups, kept_groups, scale, normalize, weights_dtype)
    out, slot_rows = experts(
        hidden, hidden_scales, hidden_factor, hidden_format, hidden_layout, ids, weights, w1, w1_scales, w1_factor, b1,
        w2, w2_scales, w2_factor, b2, alpha, beta, limit, gate_factor, mid_factor, out_factor, w_format, w1_layout,
        w2_layout, w1_order, w2_order, pairing, activation, first_expert, out_dtype, is_summed, weights_on_input,
        batch_invariant,
    )  # fmt: skip
    return out, slot_rows, weights, replay
