"""The gated delta rule over packed prompts."""

import torch
from torch import Tensor

from fi_attention.delta_prefill import launch, reference
from fi_attention.delta_prefill.checks import check_states, check_tokens
from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_or_allocate, check_shape
from fi_core.remember import once_per_shapes

__all__ = ["gated_delta_prefill"]

prefill = Operator(
    "gated_delta_prefill",
    reference=reference.delta_prefill,
    launcher=launch.delta_prefill,
    writes=["output", "final_state", "final_pool", "checkpoints"],
)


@public
def gated_delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    state: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Return the gated delta rule's outputs for packed sequences, and advance their `state` in place.

    `q`, `k` and `v` are 16-bit `[tokens, heads, size]`, and sequence `i` has the tokens
    `cu_seqlens[i]:cu_seqlens[i + 1]`. `g` and `beta` are `[tokens, heads]`: the decay and the write strength, from 0
    to 1. With `A_log` and `dt_bias` they are a model's raw gates instead, which stand for
    `exp(-exp(A_log) * softplus(g + dt_bias))` and `sigmoid(beta)`.

    `state` is `[sequences, heads, value_size, key_size]`, or a pool in which sequence `i` has the row
    `slots[i]`. Without it, or for an index of -1, a sequence starts from zero and its last state is dropped.
    `normalize` scales each query and key to unit length first.
    """
    tokens, shape = _check_tensors((), q, k, v, g, beta, cu_seqlens, state, slots, A_log, dt_bias)
    heads, value_size, key_size = shape
    out = check_or_allocate("out", out, q.dtype, (tokens, heads, value_size), v)
    final, pool = (state, None) if slots is None else (None, state)
    prefill(
        q, k, v, g, beta, A_log, dt_bias, cu_seqlens, state, slots, None, None, None, 0,
        key_size**-0.5 if scale is None else scale, bool(normalize), torch.float32 if final is None else final.dtype,
        out, final, pool, None,
    )  # fmt: skip
    return out


@once_per_shapes
def _check_tensors(
    settings: tuple[()],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor,
    state: Tensor | None,
    slots: Tensor | None,
    A_log: Tensor | None,  # noqa: N803
    dt_bias: Tensor | None,
) -> tuple[int, tuple[int, int, int]]:
    """The number of tokens, and the shape of one state."""
    tokens, sequences, shape = check_tokens(q, k, v, cu_seqlens)
    heads = shape[0]
    check_shape("g", g, FLOATS, (tokens, heads))
    check_shape("beta", beta, FLOATS, (tokens, heads))
    if A_log is not None or dt_bias is not None:
        check_shape("A_log", A_log, (torch.float32,), (heads,))
        check_shape("dt_bias", dt_bias, FLOATS, (heads,))
    if slots is not None:
        check_shape("slots", slots, INDICES, (sequences,))
        if state is None:
            raise ValueError("state is None, but with slots it must be a pool of states")
    if state is not None:
        check_states("state", state, sequences if slots is None else None, shape)
    return tokens, shape
