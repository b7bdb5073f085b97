"""Example calls of the gated delta rule's prefill. Their states have 16 bits, the precision of the products."""

from functools import partial

import torch

from fi_attention.adapters.delta_prefill import chunk_gated_delta_rule
from fi_attention.delta_prefill import gated_delta_prefill
from fi_core.examples import Bound, Example, Inputs

_BOUNDS, _LONG = (0, 130, 130, 147), 4200


def _tokens(make: Inputs, count: int, size: int) -> list[torch.Tensor]:
    return [make.normal(count, heads, size) for heads in (1, 1, 2)]


def _raw_gates(make: Inputs) -> Bound:
    """Long enough to be split."""
    a, b, state = make.normal(_LONG, 2), make.normal(_LONG, 2), make.normal(1, 2, 128, 128)
    rates, bias = make.normal(2, dtype=torch.float32) - 3, make.normal(2, dtype=torch.float32)
    q, k, v = _tokens(make, _LONG, 128)
    return partial(gated_delta_prefill, q, k, v, a, b, make.indices([0, _LONG]), state, A_log=rates, dt_bias=bias)


def _pool_and_checkpoints(make: Inputs) -> Bound:
    g, beta = (torch.sigmoid(make.normal(_BOUNDS[-1], 2, dtype=torch.float32) + shift) for shift in (3, 0))
    pool, final_pool, checkpoints = (make.normal(rows, 2, 64, 64) for rows in (4, 4, 2))
    q, k, v = _tokens(make, _BOUNDS[-1], 64)
    return partial(
        chunk_gated_delta_rule, q, k, v, g, beta, None, pool, True, make.indices(_BOUNDS), True,
        output_state=final_pool, state_indices=make.indices([3, 0, 1]), state_checkpoints=checkpoints,
        checkpoint_cu_starts=make.indices([0, 2, 2, 2]), checkpoint_every_n_tokens=64,
    )  # fmt: skip


EXAMPLES: dict[str, Example] = {
    "delta prefill, raw gates": _raw_gates,
    "delta prefill, pool and checkpoints": _pool_and_checkpoints,
}
