# ruff: noqa: N803, N806  # A, B, C and D are Mamba's own names
"""The decoding step of Mamba and Mamba-2 layers."""

from torch import Tensor

from fi_attention.adapters.options import refuse_unimplemented
from fi_attention.mamba import launch, reference
from fi_attention.mamba.arguments import check_buffer, check_groups, check_slots, count_sequences, expanded, is_per_head
from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_integer, check_or_allocate, check_shape, check_tensor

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
    # Plain tuples are several times quicker to slice than torch's sizes.
    state_shape, buffer = tuple(check_tensor("state", state, FLOATS, 3, 4)), intermediate_states_buffer
    rank = len(state_shape) - 1
    shape = tuple(check_tensor("x", x, FLOATS, *((rank, rank + 1) if cu_seqlens is None else (rank,))))
    tokens, features = shape[: 1 - rank], state_shape[1:-1]
    if shape[1 - rank :] != features:
        raise ValueError(f"x has shape {shape}, but needs {(*tokens, *features)} for this state")
    dt, A, D = expanded("dt", dt, shape), expanded("A", A, state_shape[1:], 2), expanded("D", D, features)
    if dt_bias is not None:
        dt_bias = expanded("dt_bias", dt_bias, features)
    if z is not None:
        check_shape("z", z, FLOATS, shape)
    B, C = check_groups(B, C, tokens, state_shape[1] if rank == 3 else 1, state_shape[-1])
    pad_slot_id = check_integer("pad_slot_id", pad_slot_id, -(2**63), 2**63 - 1)
    cache_steps = check_integer("cache_steps", cache_steps, 0)

    sequences = shape[0] if cu_seqlens is None else count_sequences(cu_seqlens)
    length = shape[1] if len(tokens) == 2 else 1
    sources, targets = state_batch_indices, dst_state_batch_indices
    columns = 1 if disable_state_update else max(length, 1)
    if sources is not None:
        check_slots("state_batch_indices", sources, sequences, columns if targets is None else 1)
    elif sequences > state_shape[0]:
        raise ValueError(f"state has {state_shape[0]} slots, but needs {sequences} without state_batch_indices")
    if targets is not None:
        check_slots("dst_state_batch_indices", targets, sequences, columns)
    if num_accepted_tokens is not None:
        check_shape("num_accepted_tokens", num_accepted_tokens, INDICES, (sequences,))
        if sources is None or sources.ndim != 2:
            raise ValueError("num_accepted_tokens is given, but needs 2-D state_batch_indices to choose from")
    if intermediate_state_indices is not None:
        check_shape("intermediate_state_indices", intermediate_state_indices, INDICES, (sequences,))
        if buffer is None:
            raise ValueError("intermediate_state_indices is given, but needs intermediate_states_buffer")
    if buffer is not None:
        rows = sequences if sources is None and intermediate_state_indices is None else 0
        check_buffer(buffer, state_shape, rows, length, cache_steps)
    y = out = check_or_allocate("out", out, x.dtype, shape, x)

    if rank == 2:
        state, x, dt, A, D, y = state[:, None], x.unsqueeze(-2), dt.unsqueeze(-2), A[None], D[None], y.unsqueeze(-2)
        z = None if z is None else z.unsqueeze(-2)
        dt_bias = None if dt_bias is None else dt_bias[None]
        buffer = None if buffer is None else buffer.unsqueeze(2)
    # The operator is told, since a trace keeps no strides.
    per_head = is_per_head(dt, A, D, dt_bias)
    _update(
        state, x, dt, A, B, C, D, z, dt_bias, sources, targets, num_accepted_tokens, cu_seqlens, buffer,
        intermediate_state_indices, pad_slot_id, bool(dt_softplus), bool(disable_state_update), per_head, y,
    )  # fmt: skip
    return out
