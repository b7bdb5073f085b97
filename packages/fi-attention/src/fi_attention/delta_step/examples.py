"""Example calls of the gated delta rule's step."""

from collections.abc import Callable
from functools import partial

import torch

from fi_attention.adapters.delta_step import (
    gated_delta_rule_decode,
    gated_delta_rule_decode_pretranspose,
    gated_delta_rule_mtp,
)
from fi_attention.delta_step import gated_delta_step
from fi_core.examples import Bound, Example, Inputs

_BATCH, _KEY_HEADS, _HEADS, _SIZE, _SLOTS, _DRAFTS = 3, 4, 8, 128, 5, 4


def _layer(make: Inputs, tokens: int) -> dict[str, torch.Tensor]:
    q, k, v = (make.normal(_BATCH, tokens, heads, _SIZE) for heads in (_KEY_HEADS, _KEY_HEADS, _HEADS))
    a, b = (make.normal(_BATCH, tokens, _HEADS) for _ in range(2))
    log_rate, dt_bias = (make.normal(_HEADS, dtype=torch.float32) for _ in range(2))
    return dict(q=q, k=k, v=v, a=a, b=b, A_log=log_rate, dt_bias=dt_bias)


def _states(make: Inputs, *count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return make.normal(*count, _HEADS, _SIZE, _SIZE, dtype=dtype)


def _decode(make: Inputs, step: Callable[..., object]) -> Bound:
    return partial(step, **_layer(make, 1), state=_states(make, _BATCH))


def _pool(make: Inputs) -> Bound:
    slots = dict(slots=make.indices([3, -1, 0]), write_slots=make.indices([1, -1, 0]))
    return partial(_decode(make, gated_delta_step), state=_states(make, _SLOTS, dtype=torch.bfloat16), **slots)


def _drafts(make: Inputs) -> Bound:
    pool = dict(initial_state=_states(make, _SLOTS), initial_state_indices=make.indices([3, -1, 0]))
    verify: Callable[..., object] = gated_delta_rule_mtp
    return partial(verify, **_layer(make, _DRAFTS), **pool, intermediate_states_buffer=_states(make, _BATCH, _DRAFTS))


EXAMPLES: dict[str, Example] = {
    "delta step": partial(_decode, step=gated_delta_rule_decode_pretranspose),
    "delta step, keys first": partial(_decode, step=gated_delta_rule_decode),
    "delta step, bf16 pool": _pool,
    "delta step, draft tokens": _drafts,
}
