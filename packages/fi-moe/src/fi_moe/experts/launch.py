"""The experts on the GPU."""

import torch
from torch import Tensor

from fi_core import Gpu


def experts(
    gpu: Gpu,
    hidden: Tensor,
    hidden_scales: Tensor | None,
    hidden_factor: Tensor | None,
    hidden_format: str | None,
    hidden_layout: str | None,
    ids: Tensor,
    weights: Tensor,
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
    out: Tensor,
    slot_rows: Tensor | None,
    out_dtype: torch.dtype,
    is_summed: bool,
    weights_on_input: bool,
    batch_invariant: bool,
) -> None:
    """With T tokens, k slots for each and E local experts. Tensors may have any strides. Only T may be 0.

    hidden          `[T, H]`, or `[T, H/2]` in FP4. Its scales, format and layout are those of a product's `x`, and its
                    factor is `[1]`. `reference.inner_formats` says what is quantised before each product.
    ids, weights    `[T, k]`: int16, int32 or int64, and any float. Ids packed with their weights come as two views.
                    A slot counts only if `first_expert <= id < first_expert + E`, whatever its weight holds.
    w1, w2          `[E, 2I, H]` (`[E, I, H]` for "relu2") and `[E, H, I]`, or in blocks, with one more axis. Their
                    scales, factors, biases, layouts and orders, `pairing`, `activation` and `w_constant` are as in a
                    `Piece`.
    alpha, beta, limit, gate_factor, mid_factor
                    The first product's `Shaping`, in its order. `out_factor` is the second's.
    out             `[T, H]` if `is_summed`: the fp32 sum over a token's slots, in their order. It may be `hidden`.
                    Otherwise `[T * k, H]`: unweighted rows, sorted by expert and then by slot. Long inputs may be
                    sorted in pieces. Rows that no slot names hold anything.
    slot_rows       Only if not `is_summed`: int32 `[T, k]`, each slot's row of `out`, or -1.
    weights_on_input
                    With k = 1 and "fp8" states: the weight multiplies the token, and not its result.
    """
    raise NotImplementedError
