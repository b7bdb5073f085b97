import torch
from torch import Tensor

from fi_core import Gpu
from fi_moe.experts.launch import experts
from fi_moe.routing.launch import route


def routed_experts(
    gpu: Gpu,
    logits: Tensor,
    bias: Tensor | None,
    method: str,
    top_k: int,
    groups: int,
    kept_groups: int,
    scale: float,
    normalize: bool,
    hidden: Tensor,
    hidden_scales: Tensor | None,
    hidden_factor: Tensor | None,
    hidden_format: str | None,
    hidden_layout: str | None,
    w1: Tensor,
    w1_scales: Tensor | None,
    w1_factor: Tensor | None,
    b1: Tensor | None,
    w2: Tensor,
    w2_scales: Tensor | None,
    w2_factor: Tensor | None,
    b2: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    limit: Tensor | None,
    gate_factor: Tensor | None,
    mid_factor: Tensor | None,
    out_factor: Tensor | None,
    w_format: str | None,
    w1_layout: str | None,
    w2_layout: str | None,
    w1_order: str | None,
    w2_order: str | None,
    pairing: str,
    activation: str,
    first_expert: int,
    w_constant: bool,
    w_fits_fp16: bool,
    out: Tensor,
    slot_rows: Tensor | None,
    weights: Tensor | None,
    replay: Tensor | None,
    weights_dtype: torch.dtype,
    out_dtype: torch.dtype,
    is_summed: bool,
    weights_on_input: bool,
    batch_invariant: bool,
) -> None:
    """The arguments of `route` and `experts`. The ids are scratch, and so are the weights if the caller wants none."""
    tokens, scored = logits.shape
    ids = gpu.scratch(logits, tokens, top_k, dtype=torch.int32)
    weights = gpu.scratch(logits, tokens, top_k, dtype=weights_dtype) if weights is None else weights
    route(gpu, logits, bias, method, top_k, groups, kept_groups, scale, normalize, ids, weights, replay, weights_dtype)
    experts(
        gpu, hidden, hidden_scales, hidden_factor, hidden_format, hidden_layout, ids, weights, w1, w1_scales, w1_factor,
        b1, w2, w2_scales, w2_factor, b2, alpha, beta, limit, gate_factor, mid_factor, out_factor, w_format, w1_layout,
        w2_layout, w1_order, w2_order, pairing, activation, first_expert, w_constant, w_fits_fp16, out, slot_rows,
        out_dtype, is_summed, weights_on_input, batch_invariant, max(scored, w1.shape[0]),
    )  # fmt: skip
