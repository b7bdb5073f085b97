# ruff: noqa: N803, N806  # A, B, C and D are Mamba's own names
"""The decoding step of Mamba and Mamba-2 layers."""

from torch import Tensor

from fi_attention.adapters.options import refuse_unimplemented
from fi_attention.mamba import launch, reference
from fi_attention.mamba.arguments import check_tensors, is_per_head
from fi_core import Operator, public
from fi_core.checks import check_integer, check_or_allocate

__all__ = ["selective_state_update"]

_update = Operator(
    "selective_state_update",
    reference=reference.selective_state_update,
    launcher=launch.selective_state_update,
    writes=["out", "state", "intermediate_states_buffer"],
)


@public
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    state_scale: Tensor | None = None,
    out: Tensor | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    intermediate_state_scales: Tensor | None = None,
    rand_seed: Tensor | None = None,
    philox_rounds: int = 10,
    cache_steps: int = 0,
    algorithm: str = "auto",
    dst_state_batch_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Advance `state`, `[slots, heads, P, N]`, in place by each sequence's tokens, and return `y`, shaped like `x`.

        d = softplus(dt + dt_bias) if dt_softplus else dt + dt_bias
        state = state * exp(d * A) + outer(d * x, B)
        y = (state @ C + D * x) * silu(z)

    `x` is `[batch, heads, P]`, `[batch, T, heads, P]`, or `[tokens, heads, P]` with `cu_seqlens`. docs/mamba.md has the
    other shapes and the rules for slots. `algorithm` and `backend` are hints, and change nothing.
    """
    if not (state_scale is intermediate_state_scales is rand_seed is None):
        refuse_unimplemented(
            state_scale=state_scale, intermediate_state_scales=intermediate_state_scales, rand_seed=rand_seed
        )
    if philox_rounds != 10:
        raise NotImplementedError(f"philox_rounds is {philox_rounds!r}, but stochastic rounding is not implemented")
    pad_slot_id = check_integer("pad_slot_id", pad_slot_id, -(2**63), 2**63 - 1)
    sources, targets, buffer = state_batch_indices, dst_state_batch_indices, intermediate_states_buffer
    disable_state_update = bool(disable_state_update)
    shape, lacks_heads, lacks_groups, (dt_shape, A_shape, D_shape, bias_shape) = check_tensors(
        (disable_state_update, check_integer("cache_steps", cache_steps, 0)), state, x, dt, A, B, C, D, z, dt_bias,
        sources, targets, num_accepted_tokens, cu_seqlens, buffer, intermediate_state_indices,
    )  # fmt: skip
    y = out = check_or_allocate("out", out, x.dtype, shape, x)

    dt = dt.expand(*dt_shape) if dt_shape else dt
    A = A.expand(*A_shape) if A_shape else A
    D = D.expand(*D_shape) if D_shape else D
    dt_bias = dt_bias.expand(*bias_shape) if bias_shape and dt_bias is not None else dt_bias
    if lacks_groups:
        B, C = B.unsqueeze(-2), C.unsqueeze(-2)
    if lacks_heads:
        state, x, dt, A, D, y = state[:, None], x.unsqueeze(-2), dt.unsqueeze(-2), A[None], D[None], y.unsqueeze(-2)
        z = None if z is None else z.unsqueeze(-2)
        dt_bias = None if dt_bias is None else dt_bias[None]
        buffer = None if buffer is None else buffer.unsqueeze(2)
    # The operator is told, since a trace keeps no strides.
    per_head = is_per_head(dt, A, D, dt_bias)
    _update(
        state, x, dt, A, B, C, D, z, dt_bias, sources, targets, num_accepted_tokens, cu_seqlens, buffer,
        intermediate_state_indices, pad_slot_id, bool(dt_softplus), disable_state_update, per_head, y,
    )  # fmt: skip
    return out
