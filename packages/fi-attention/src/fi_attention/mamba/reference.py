# ruff: noqa: N803, N806  # A, B, C and D are Mamba's own names
import torch

from fi_attention.kv_cache.reference import require


def token_ranges(x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> list[range]:
    """Each sequence's tokens, counted through the whole batch."""
    if cu_seqlens is None:
        length = x.shape[1] if x.ndim == 4 else 1
        return [range(row * length, (row + 1) * length) for row in range(len(x))]
    require("cu_seqlens", cu_seqlens[:1], cu_seqlens[:1] == 0, "0 as its first entry")
    ends = cu_seqlens[1:]
    require("cu_seqlens", ends, (cu_seqlens.diff() >= 0) & (ends <= len(x)), f"entries that rise to at most {len(x)}")
    return list(map(range, cu_seqlens[:-1].tolist(), ends.tolist()))


def listed_slot(name: str, table: torch.Tensor, row: int, column: int, slots: int, pad_slot_id: int) -> int | None:
    """None for padding. A 1-D table has the same slot in every column."""
    slot = int(table[row, column] if table.ndim == 2 else table[row])
    if slot != pad_slot_id and not 0 <= slot < slots:
        raise ValueError(f"{name} holds {slot}, but needs {pad_slot_id} or one of {slots} slots")
    return None if slot == pad_slot_id else slot


def check_room(length: int, name: str, tensor: torch.Tensor) -> None:
    if length > tensor.shape[1]:
        raise ValueError(f"cu_seqlens has a sequence of {length} tokens, but {name} has room for {tensor.shape[1]}")


def selective_state_update(
    state: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor,
    z: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    state_batch_indices: torch.Tensor | None,
    dst_state_batch_indices: torch.Tensor | None,
    num_accepted_tokens: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    intermediate_states_buffer: torch.Tensor | None,
    intermediate_state_indices: torch.Tensor | None,
    pad_slot_id: int,
    dt_softplus: bool,
    disable_state_update: bool,
    per_head: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    if per_head:  # a head's first value stands for all of them
        dt, A, D, dt_bias = dt[..., :1], A[:, :1, :1], D[:, :1], None if dt_bias is None else dt_bias[:, :1]
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    steps = (torch.nn.functional.softplus(steps) if dt_softplus else steps).flatten(0, -3)[..., None]
    inputs = x.flatten(0, -3).float()
    gates = None if z is None else torch.nn.functional.silu(z.flatten(0, -3).float())
    B, C = (part.flatten(0, -3).float().repeat_interleave(state.shape[1] // part.shape[-2], 1) for part in (B, C))
    sources, buffer = state_batch_indices, intermediate_states_buffer
    targets = sources if dst_state_batch_indices is None else dst_state_batch_indices
    targets_name = "state_batch_indices" if dst_state_batch_indices is None else "dst_state_batch_indices"
    y = torch.zeros_like(inputs)
    writes: list[tuple[torch.Tensor, torch.Tensor]] = []  # held back until every index has passed

    for row, tokens in enumerate(token_ranges(x, cu_seqlens)):
        if not tokens:
            continue
        slot: int | None = row
        if sources is not None:
            column = 0 if num_accepted_tokens is None else max(int(num_accepted_tokens[row]) - 1, 0)
            if column and column >= sources.shape[1]:
                raise ValueError(f"num_accepted_tokens holds {column + 1}, but needs at most {sources.shape[1]}")
            slot = listed_slot("state_batch_indices", sources, row, column, len(state), pad_slot_id)
        current = inputs.new_zeros(state.shape[1:]) if slot is None else state[slot].float()
        states = []
        for token in tokens:
            current = current * (steps[token] * A).exp() + steps[token] * inputs[token, ..., None] * B[token, :, None]
            y[token] = (current * C[token, :, None]).sum(-1) + D * inputs[token]
            y[token] *= 1 if gates is None else gates[token]
            states.append(current)

        if slot is not None and buffer is not None:
            check_room(len(tokens), "intermediate_states_buffer", buffer)
            rows = intermediate_state_indices
            if rows is None and slot >= len(buffer):
                raise ValueError(f"state_batch_indices holds {slot}, but the buffer has {len(buffer)} rows")
            name = "intermediate_state_indices"
            kept = slot if rows is None else listed_slot(name, rows, row, 0, len(buffer), pad_slot_id)
            writes += [] if kept is None else zip(buffer[kept], states, strict=False)
        if slot is not None and not disable_state_update:
            keeps_each = targets is not None and targets.ndim == 2
            if targets is not None and keeps_each:
                check_room(len(tokens), targets_name, targets)
            for column, value in enumerate(states if keeps_each else states[-1:]):
                to = (
                    row if targets is None else listed_slot(targets_name, targets, row, column, len(state), pad_slot_id)
                )
                writes += [] if to is None else [(state[to], value)]

    for place, value in writes:
        place.copy_(value)
    return y.view(x.shape).to(x.dtype), state, buffer
