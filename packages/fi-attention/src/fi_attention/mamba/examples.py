# ruff: noqa: N806  # A, B, C and D are Mamba's own names
"""Example calls of the Mamba step."""

from functools import partial

import torch

from fi_attention.mamba import selective_state_update
from fi_core.examples import Bound, Example, Inputs

_SLOTS, _HEADS, _SIZE, _WIDTH, _GROUPS = 6, 4, 64, 128, 2


def _step(make: Inputs, tokens: int, dtype: torch.dtype, **options: torch.Tensor) -> Bound:
    state, x = make.normal(_SLOTS, _HEADS, _SIZE, _WIDTH, dtype=dtype), make.normal(tokens, _HEADS, _SIZE)
    dt, A = make.normal(tokens, _HEADS, 1), -make.normal(_HEADS, 1, 1, dtype=torch.float32).abs()
    B, C = (make.normal(tokens, _GROUPS, _WIDTH) for _ in range(2))
    D, dt_bias = (make.normal(_HEADS, 1) for _ in range(2))
    call: Bound = partial(selective_state_update, state, x, dt, A, B, C, D, None, dt_bias, True)
    return partial(call, **options)


def _decode(make: Inputs) -> Bound:
    return _step(make, 3, torch.bfloat16, state_batch_indices=make.indices([4, -1, 1]))


def _drafts(make: Inputs) -> Bound:
    return _step(
        make,
        5,
        torch.float32,
        state_batch_indices=make.permutation(_SLOTS).view(2, 3),
        num_accepted_tokens=make.indices([2, 3]),
        cu_seqlens=make.indices([0, 3, 5]),
        intermediate_states_buffer=make.normal(2, 3, _HEADS, _SIZE, _WIDTH),
        intermediate_state_indices=make.indices([1, 0]),
    )


EXAMPLES: dict[str, Example] = {"Mamba step": _decode, "Mamba step, packed drafts": _drafts}
