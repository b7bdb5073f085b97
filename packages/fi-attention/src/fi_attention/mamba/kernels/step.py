"""A block keeps some rows of one head's state in registers, and takes them through one sequence's tokens."""

import triton
import triton.language as tl

from fi_attention.mamba.kernels.slots import find_slot, packed_tokens
from fi_core.kernels.curves import softplus
from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def _of_token(tensor, sequence, token, head, features):
    if len(tensor.shape) == 4:
        pointers = at(tensor, (sequence, token, head, features))
    else:
        pointers = at(tensor, (token, head, features))
    return pointers


@triton.jit
def _load_token(x, dt, B, C, z, sequence, token, head, rows, step_rows, columns):
    HEAD_AXIS: tl.constexpr = len(x.shape) - 2
    group, has_column = head // (x.shape[HEAD_AXIS] // B.shape[HEAD_AXIS]), columns < B.shape[HEAD_AXIS + 1]
    inputs = tl.load(_of_token(x, sequence, token, head, rows))
    steps = tl.load(_of_token(dt, sequence, token, head, step_rows))
    writes = tl.load(_of_token(B, sequence, token, group, columns), has_column, 0.0)
    reads = tl.load(_of_token(C, sequence, token, group, columns), has_column, 0.0)
    gates = inputs if z is None else tl.load(_of_token(z, sequence, token, head, rows))
    return inputs, steps, writes, reads, gates


@triton.jit
def _only_if(condition, mask):
    """`condition & mask`, which the interpreter cannot take for a scalar condition."""
    return mask & (tl.zeros(mask.shape, tl.int32) + tl.where(condition, 1, 0) != 0)


@triton.jit
def update_states(
    state, x, dt, A, B, C, D, z, dt_bias, sources, targets, accepted, cu_seqlens, buffer, buffer_rows, out,
    pad_slot_id, errors, TARGETS_NAME: tl.constexpr, UPDATES: tl.constexpr, SOFTPLUS: tl.constexpr,
    PER_HEAD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = state.shape[1]
    SIZE: tl.constexpr = state.shape[2]
    TILES: tl.constexpr = (SIZE + ROWS - 1) // ROWS
    SEVERAL: tl.constexpr = cu_seqlens is not None or len(x.shape) == 4
    block = tl.program_id(0)
    sequence, head = block // (HEADS * TILES), block // TILES % HEADS
    rows, columns = block % TILES * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    has_row = rows < SIZE
    in_tile = has_row & (columns < state.shape[3])
    read_rows = rows if SIZE % ROWS == 0 else tl.minimum(rows, SIZE - 1)
    step_rows = 0 if PER_HEAD else read_rows
    wait_for_inputs()

    if cu_seqlens is not None:
        first, length, has_bad_length = packed_tokens(cu_seqlens, sequence, x.shape[0])
        if has_bad_length | (length == 0) | (sequence + 1 == cu_seqlens.shape[0]):
            filler = tl.where(has_bad_length, float("nan"), 0.0)
            for token in range(first, first + length):
                tl.store(at(out, (token, head, rows)), filler, has_row)
            report(errors, "cu_seqlens", has_bad_length)
            return
    elif SEVERAL:
        first, length = 0, x.shape[1]
    else:
        first, length = sequence, 1

    # Only the state waits for an index, so everything else is asked for first.
    column = 0
    if accepted is not None:
        column = tl.maximum(tl.load(at(accepted, (sequence,))), 1) - 1
    slot, has_slot, has_bad_slot = find_slot(sources, sequence, column, state.shape[0], pad_slot_id)
    target, has_target, has_bad_target = find_slot(targets, sequence, 0, state.shape[0], pad_slot_id)
    upcoming = _load_token(x, dt, B, C, z, sequence, first, head, read_rows, step_rows, columns)
    rate = tl.load(at(A, (head, 0, 0))) if PER_HEAD else tl.load(at(A, (head, rows, columns)), in_tile, 0.0)
    skip = tl.load(at(D, (head, step_rows)))
    bias = 0.0 if dt_bias is None else tl.load(at(dt_bias, (head, step_rows)))
    values = tl.load(at(state, (slot, head, rows, columns)), _only_if(has_slot, in_tile), 0.0)
    tl.debug_barrier()  # no load may sink below this
    values, skip, bias = values.to(tl.float32), skip.to(tl.float32), tl.cast(bias, tl.float32)

    is_bad = has_bad_slot
    report(errors, "state_batch_indices", has_bad_slot)
    if accepted is not None:
        is_bad |= column >= sources.shape[1]
        report(errors, "num_accepted_tokens", column >= sources.shape[1])
    KEEPS_EACH: tl.constexpr = UPDATES and targets is not None and len(targets.shape) == 2
    if KEEPS_EACH:
        is_bad |= has_slot & (length > targets.shape[1])
        report(errors, "cu_seqlens", has_slot & (length > targets.shape[1]))
    if buffer is not None:
        ROWS_NAME: tl.constexpr = "state_batch_indices" if buffer_rows is None else "intermediate_state_indices"
        kept, is_kept, has_bad_row = find_slot(
            buffer_rows, slot if buffer_rows is None else sequence, 0, buffer.shape[0], pad_slot_id
        )
        is_bad |= has_slot & (has_bad_row | (length > buffer.shape[1]))
        report(errors, ROWS_NAME, has_slot & has_bad_row)
        report(errors, "cu_seqlens", has_slot & (length > buffer.shape[1]))
    may_write = has_slot & ~is_bad

    for step in range(length):
        inputs, steps, writes, reads, gates = upcoming
        to, is_written, is_lost = target, may_write & has_target, may_write & has_bad_target & UPDATES
        if SEVERAL:  # the next token loads while this one is worked on
            later = tl.minimum(step + 1, length - 1)
            upcoming = _load_token(x, dt, B, C, z, sequence, first + later, head, read_rows, step_rows, columns)
            if KEEPS_EACH:
                target, has_target, has_bad_target = find_slot(targets, sequence, later, state.shape[0], pad_slot_id)

        inputs, steps = inputs.to(tl.float32), steps.to(tl.float32) + bias
        if SOFTPLUS:
            steps = softplus(steps)
        values = values * tl.exp(steps * rate.to(tl.float32)) + steps * inputs * writes.to(tl.float32)
        if UPDATES:
            if KEEPS_EACH or not SEVERAL:
                tl.store(at(state, (to, head, rows, columns)), values, _only_if(is_written, in_tile))
            report(errors, TARGETS_NAME, is_lost)
        if buffer is not None:
            tl.store(at(buffer, (kept, step, head, rows, columns)), values, _only_if(may_write & is_kept, in_tile))

        y = tl.sum(tl.where(columns < state.shape[3], values * reads.to(tl.float32), 0.0), 1, keep_dims=True)
        y += skip * inputs
        if z is not None:
            y *= gates.to(tl.float32) * tl.sigmoid(gates.to(tl.float32))
        y += tl.where(is_bad | is_lost, float("nan"), 0.0)
        tl.store(_of_token(out, sequence, first + step, head, rows), y, has_row)

    if UPDATES and SEVERAL and not KEEPS_EACH:
        tl.store(at(state, (target, head, rows, columns)), values, _only_if(may_write & has_target, in_tile))
