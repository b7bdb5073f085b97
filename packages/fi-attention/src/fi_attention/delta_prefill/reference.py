from itertools import pairwise

import torch
from torch import Tensor

from fi_attention.kv_cache.reference import require


def _slots(name: str, indices: Tensor | None, states: Tensor | None, count: int) -> list[int]:
    if indices is None or states is None:
        return list(range(count))
    require(name, indices, (indices >= -1) & (indices < len(states)), f"-1 or one of {len(states)} slots")
    return indices.tolist()


def _checkpoint_slots(
    checkpoints: Tensor, starts: Tensor, indices: Tensor | None, sequence: int, count: int
) -> list[int]:
    rows = starts[sequence].long() + torch.arange(count, device=starts.device)
    limit = len(checkpoints if indices is None else indices)
    require("checkpoint_starts", rows, (rows >= 0) & (rows < limit), f"one of {limit} rows for each checkpoint")
    return _slots("checkpoint_slots", rows if indices is None else indices[rows], checkpoints, count)


def delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    A_log: Tensor | None,  # noqa: N803
    dt_bias: Tensor | None,
    cu_seqlens: Tensor,
    initial_state: Tensor | None,
    slots: Tensor | None,
    write_slots: Tensor | None,
    checkpoint_starts: Tensor | None,
    checkpoint_slots: Tensor | None,
    checkpoint_every: int,
    scale: float,
    normalize: bool,
    state_dtype: torch.dtype,
    final_pool: Tensor | None,
    checkpoints: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    tokens, heads, dtype, sequences = len(q), max(q.shape[1], v.shape[1]), q.dtype, len(cu_seqlens) - 1
    is_valid = (cu_seqlens.diff(prepend=cu_seqlens[:1]) >= 0) & (cu_seqlens <= tokens) & (cu_seqlens[0] == 0)
    require("cu_seqlens", cu_seqlens, is_valid, f"to rise from 0 to at most {tokens}")
    spans = list(pairwise(cu_seqlens.tolist()))
    reads = _slots("slots", slots, initial_state, sequences)
    if write_slots is None:
        writes = _slots("slots", slots, final_pool, sequences)
    else:
        writes = _slots("write_slots", write_slots, final_pool, sequences)
        writes = [slot if first < end else -1 for slot, (first, end) in zip(writes, spans, strict=True)]
    saves: dict[int, int] = {}  # the slot for the state after a token
    if checkpoints is not None and checkpoint_starts is not None:
        for sequence, (first, end) in enumerate(spans):
            due = range(first + checkpoint_every - 1, end, checkpoint_every)
            targets = _checkpoint_slots(checkpoints, checkpoint_starts, checkpoint_slots, sequence, len(due))
            saves.update(zip(due, targets, strict=True))

    q, k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (q, k, v))
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    alpha, strength = (q.new_ones(tokens, heads) if x is None else x.float() for x in (g, beta))
    if A_log is not None and dt_bias is not None:
        alpha = torch.exp(-A_log.exp() * torch.nn.functional.softplus(alpha + dt_bias.float()))
        strength = strength.sigmoid()

    output, states = torch.zeros_like(v), q.new_zeros(sequences, heads, v.shape[2], k.shape[2])
    for state, slot in zip(states, reads, strict=True):
        if initial_state is not None and slot != -1:
            state.copy_(initial_state[slot])
    for state, slot, (first, end) in zip(states, writes, spans, strict=True):
        for token in range(first, end):
            state *= alpha[token, :, None, None]
            residual = v[token] - (state * k[token, :, None]).sum(-1)
            state += (strength[token, :, None] * residual)[:, :, None] * k[token, :, None]
            output[token] = scale * (state * q[token, :, None]).sum(-1)
            if checkpoints is not None and saves.get(token, -1) != -1:
                checkpoints[saves[token]] = state
        if final_pool is not None and slot != -1:
            final_pool[slot] = state
    return output.to(dtype), states.to(state_dtype), final_pool, checkpoints
