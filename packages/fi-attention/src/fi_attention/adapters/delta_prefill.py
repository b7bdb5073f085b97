"""FlashInfer's name for the gated delta rule over packed prompts."""

import torch
from torch import Tensor

from fi_attention.adapters.options import as_float
from fi_attention.delta_prefill import prefill
from fi_attention.delta_prefill.checks import check_states, check_tokens
from fi_core import public
from fi_core.checks import FLOATS, FP8S, INDICES, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate
from fi_core.remember import once_per_shapes

_CHECKPOINT_UNIT = 64


@public
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    use_cp: str | bool = "auto",
    state_indices: Tensor | None = None,
    *,
    backend: str = "auto",
    output_state_indices: Tensor | None = None,
    checkpoint_state_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`gated_delta_prefill`, with separate initial and final states, and checkpoints. `g` is the decay, not its log.

    Returns the output, and with `output_final_state` the final states too. A given `output_state` is always written.
    With `state_indices` both states are pools, and may be one tensor. `output_state_indices` names other rows to
    write, and then an empty sequence writes none. An index of -1 reads zeros, or writes nothing.

    The state of sequence `i` after `(j + 1) * checkpoint_every_n_tokens` tokens goes to row
    `checkpoint_cu_starts[i] + j` of `state_checkpoints`, or to the row that `checkpoint_state_indices` has there.
    """
    every = check_integer("checkpoint_every_n_tokens", checkpoint_every_n_tokens, 0, 2**31 - 1)
    checkpoint_indices = checkpoint_cu_starts, checkpoint_state_indices
    tokens, sequences, (heads, value_size, key_size) = _check_tensors(
        (bool(output_final_state), every), q, k, v, g, beta, cu_seqlens, initial_state, output_state, state_indices,
        output_state_indices, state_checkpoints, *checkpoint_indices,
    )  # fmt: skip
    if output_final_state and output_state is None:
        output_state = allocate(q, (sequences, heads, value_size, key_size), torch.float32)
    scale = (scale is not None and as_float("scale", scale)) or key_size**-0.5
    output = check_or_allocate("output", output, q.dtype, (tokens, heads, value_size), v)
    final, pool = (output_state, None) if state_indices is None else (None, output_state)
    prefill(
        q, k, v, g, beta, None, None, cu_seqlens, initial_state, state_indices, output_state_indices,
        *checkpoint_indices, every, scale, bool(use_qk_l2norm_in_kernel),
        torch.float32 if final is None else final.dtype, output, final, pool, state_checkpoints,
    )  # fmt: skip
    return (output, output_state) if output_final_state and output_state is not None else output


@once_per_shapes
def _check_tensors(
    settings: tuple[bool, int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    output_state: Tensor | None,
    state_indices: Tensor | None,
    output_state_indices: Tensor | None,
    state_checkpoints: Tensor | None,
    checkpoint_cu_starts: Tensor | None,
    checkpoint_state_indices: Tensor | None,
) -> tuple[int, int, tuple[int, int, int]]:
    """Returns what `check_tokens` does."""
    output_final_state, every = settings
    tokens, sequences, shape = check_tokens(q, k, v, cu_seqlens)
    for name, gate in ("g", g), ("beta", beta):
        if gate is not None:
            check_shape(name, gate, FLOATS, (tokens, shape[0]))
    for name, indices in ("state_indices", state_indices), ("output_state_indices", output_state_indices):
        if indices is not None:
            check_shape(name, indices, INDICES, (sequences,))
    rows = sequences if state_indices is None else None
    for name, states, count in (
        ("initial_state", initial_state, rows),
        ("output_state", output_state, rows),
        ("state_checkpoints", state_checkpoints, None),
    ):
        if isinstance(states, Tensor) and states.dtype in FP8S:
            raise NotImplementedError(f"{name} has dtype {states.dtype}, but only fp32 and 16 bits are implemented")
        if states is not None:
            check_states(name, states, count, shape)
    if state_indices is None and output_state_indices is not None:
        raise ValueError("state_indices is None, but output_state_indices needs it")
    needs_pool = output_final_state or output_state_indices is not None or initial_state is None
    if state_indices is not None and output_state is None and needs_pool:
        raise ValueError("output_state is None, but with state_indices it must be a pool of states")
    _check_checkpoints(every, state_checkpoints, checkpoint_cu_starts, checkpoint_state_indices, sequences)
    return tokens, sequences, shape


def _check_checkpoints(
    every: int, checkpoints: Tensor | None, starts: Tensor | None, indices: Tensor | None, sequences: int
) -> None:
    if every % _CHECKPOINT_UNIT:
        raise ValueError(f"checkpoint_every_n_tokens is {every}, but must be a multiple of {_CHECKPOINT_UNIT}")
    if not every:
        if checkpoints is not None or starts is not None or indices is not None:
            raise ValueError("checkpoint_every_n_tokens is 0, but the other checkpoint arguments need it positive")
        return
    if checkpoints is None:
        raise ValueError(f"state_checkpoints is None, but checkpoint_every_n_tokens is {every} and needs it")
    if check_tensor("checkpoint_cu_starts", starts, INDICES, 1) != (sequences,):  # the last entry is never read
        check_shape("checkpoint_cu_starts", starts, INDICES, (sequences + 1,))
    if indices is not None:
        check_tensor("checkpoint_state_indices", indices, INDICES, 1)
