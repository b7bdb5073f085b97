"""A block takes some value rows of one head's state, and keeps them in registers through all of a request's tokens."""

import triton
import triton.language as tl

from fi_core.kernels import parts
from fi_core.kernels.curves import softplus
from fi_core.kernels.parts import at, prefetch_to_l2, report, wait_for_inputs


@triton.jit
def _below(indices, size, STEP: tl.constexpr):
    """The mask of a span of STEP indices, which compiles away if such spans fill `size`."""
    return tl.full(indices.shape, True, tl.int1) if size % STEP == 0 else indices < size


@triton.jit
def _tile_at(states, outer, rows, columns, KEY_FIRST: tl.constexpr):
    rows, columns = rows[:, None], columns[None, :]
    return at(states, outer + ((columns, rows) if KEY_FIRST else (rows, columns)))


@triton.jit
def _prefetch(pointers):
    for index in tl.static_range(len(pointers)):
        prefetch_to_l2(pointers[index])


@triton.jit
def _where_usable(mask, slot, state):
    slot += tl.zeros((1, 1), slot.dtype)  # the interpreter cannot combine a scalar with a mask
    return mask & (slot >= 0) & (slot < state.shape[0])


@triton.jit
def _token_at(inputs, request, token, head, rows, columns):
    q, k, v, a, b = inputs
    key, gate = (request, token, head // (v.shape[2] // q.shape[2]), columns), (request, token, head)
    return at(q, key), at(k, key), at(v, (request, token, head, rows)), at(a, gate), at(b, gate)


@triton.jit
def _load_token(pointers, has_row, has_column):
    q, k, v, a, b = pointers
    return tl.load(q, has_column, 0.0), tl.load(k, has_column, 0.0), tl.load(v, has_row, 0.0), tl.load(a), tl.load(b)


@triton.jit
def _advance(tile, loaded, rate, bias, scale, NORMALIZE: tl.constexpr):
    """The new tile and the output. No sum waits for another: all use the old tile, and q and k as they came."""
    q, k, v, a, b = [x.to(tl.float32) for x in loaded]
    a += bias
    alpha = tl.exp(-rate * softplus(a))
    k_factor = 1.0
    if NORMALIZE:
        k_factor = tl.rsqrt(tl.sum(k * k) + 1e-6)
        scale *= tl.rsqrt(tl.sum(q * q) + 1e-6)
    overlap, by_k, by_q = tl.sum(q * k), tl.sum(tile * k[None, :], 1), tl.sum(tile * q[None, :], 1)
    change = (v - alpha * k_factor * by_k) * (tl.sigmoid(b) * k_factor)
    return change[:, None] * k[None, :] + alpha * tile, (scale * alpha) * by_q + (scale * overlap) * change


@triton.jit
def delta_step(
    q,
    k,
    v,
    state,
    a,
    b,
    A_log,
    dt_bias,
    out,
    scale,
    errors,
    slots,
    write_slots,
    history,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEY_FIRST: tl.constexpr,
    NORMALIZE: tl.constexpr,
    WRITES: tl.constexpr,  # the state after "every" token, the "last" or "none"
    PREFETCH: tl.constexpr,
):
    HEADS: tl.constexpr = v.shape[2]
    TILES: tl.constexpr = (v.shape[3] + ROWS - 1) // ROWS
    block = tl.program_id(0)
    request, head = block // (TILES * HEADS), block // TILES % HEADS
    rows, columns = block % TILES * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    has_row, has_column = _below(rows, v.shape[3], ROWS), _below(columns, q.shape[3], COLUMNS)
    inside = has_row[:, None] & has_column[None, :]
    inputs = q, k, v, a, b
    if PREFETCH and parts.ARCH >= 90:
        sectors = tl.arange(0, COLUMNS // 8) * 8
        if block % TILES == 0:  # prefetches of one line queue up, and would double the time of four drafts
            _prefetch((at(A_log, (head,)), at(dt_bias, (head,))))
            for ahead in range(q.shape[1]):
                _prefetch(_token_at(inputs, request, ahead, head, sectors % v.shape[3], sectors))
        guess = request
        if slots is not None:  # the slot may still change, so this is only a hint, and must stay out of L1
            guess = tl.load(at(slots, (request,)), volatile=True)
        if (guess >= 0) & (guess < state.shape[0]):
            if KEY_FIRST:
                row_sectors = block % TILES * ROWS + tl.arange(0, (ROWS + 7) // 8) * 8
                prefetch_to_l2(_tile_at(state, (guess, head), row_sectors, columns, KEY_FIRST))
            else:
                prefetch_to_l2(_tile_at(state, (guess, head), rows, sectors, KEY_FIRST))
    wait_for_inputs()

    if slots is None:
        slot, live = request, inside
        tile = tl.load(_tile_at(state, (slot, head), rows, columns, KEY_FIRST), live, 0.0)
    else:
        slot = tl.load(at(slots, (request,)))
    write_slot = slot
    if WRITES == "last" and write_slots is not None:
        write_slot = tl.load(at(write_slots, (request,)))
    loaded = _load_token(_token_at(inputs, request, 0, head, rows, columns), has_row, has_column)
    log_rate, bias = tl.load(at(A_log, (head,))), tl.load(at(dt_bias, (head,)))
    if slots is not None:  # the other loads did not have to wait for the slot
        live = _where_usable(inside, slot, state)
        tile = tl.load(_tile_at(state, (slot, head), rows, columns, KEY_FIRST), live, 0.0)
    # ptxas would make each load just before its use. Loads cannot pass the barrier, nor arithmetic the idle branch.
    tl.debug_barrier()
    if request >= q.shape[0]:
        return
    tile, rate, bias = tile.to(tl.float32), tl.exp(log_rate.to(tl.float32)), bias.to(tl.float32)

    for token in range(q.shape[1]):
        following = tl.minimum(token + 1, q.shape[1] - 1)
        upcoming = _load_token(_token_at(inputs, request, following, head, rows, columns), has_row, has_column)
        if WRITES == "every":
            token_slot = tl.load(at(write_slots, (request, token)))
        tile, result = _advance(tile, loaded, rate, bias, scale, NORMALIZE)
        loaded = upcoming
        if slots is not None:
            result = tl.where(slot < 0, 0.0, tl.where(slot < state.shape[0], result, float("nan")))
        if history is not None:
            tl.store(_tile_at(history, (request, token, head), rows, columns, KEY_FIRST), tile, live)
        if WRITES == "every":
            saved = _where_usable(live, token_slot, state)
            tl.store(_tile_at(state, (token_slot, head), rows, columns, KEY_FIRST), tile, saved)
            report(errors, "write_slots", tl.where(slot < 0, -1, token_slot) >= state.shape[0])
        tl.store(at(out, (request, token, head, rows)), result, has_row)

    if WRITES == "last":
        if write_slots is not None:
            live = _where_usable(live, write_slot, state)
            report(errors, "write_slots", tl.where(slot < 0, -1, write_slot) >= state.shape[0])
        tl.store(_tile_at(state, (write_slot, head), rows, columns, KEY_FIRST), tile, live)
    if slots is not None:
        report(errors, "slots", slot >= state.shape[0])
