"""All the work on a chunk that does not need the state, so that every chunk does it at once.

With the state `S` at a chunk's start, the residuals `R = v + key_factor * (k S^T)` settle the rest:

    output = query_factor * (q S^T) + to_output R
    S      = decay * S + (to_state R)^T k

Both matrices hold the inverse of `I + A`, where `A[i, j]` is how much of token `j`'s residual token `i` finds in the
state.
"""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.sequences import find_piece, load_rows, rows_at
from fi_core.kernels.curves import softplus
from fi_core.kernels.parts import at, report, wait_for_inputs

# The kinds of `factors`. A chunk's decay is the entry of its last token.
KEY_FACTOR, QUERY_FACTOR, DECAY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# Logarithms of gates are summed in fixed point, so that a closed gate costs the others no precision. 64 fit in int32.
LOG_UNIT, LEAST_GATE = tl.constexpr(2.0**18), tl.constexpr(2.0**-126)


@triton.jit
def factor_at(factors, matrices, head, KIND: tl.constexpr, token):
    """`factors` is a flat `[heads, kinds, tokens]`, with room after it to read a whole chunk from any token."""
    return factors.ptr + tl.cast(head * (DECAY + 1) + KIND, tl.int64) * matrices.shape[0] + token


@triton.jit
def matrices_at(matrices, first, head):
    """Pointers to a chunk's `to_state`; `to_output` is a chunk further on. Constant strides save registers."""
    place = tl.arange(0, matrices.shape[2] // 2)
    return at(matrices, (first, head)) + (place[:, None] * (matrices.shape[1] * matrices.shape[2]) + place[None, :])


@triton.jit
def _load_gate(gate, token, end, head):
    if gate is None:
        return tl.full(token.shape, 1.0, tl.float32)
    else:
        return tl.load(at(gate, (token, head)), token < end, 1.0).to(tl.float32)


@triton.jit
def _gates(g, beta, A_log, dt_bias, token, end, head):
    """Each token's decay and write strength. Tokens past the end change nothing."""
    alpha, strength = _load_gate(g, token, end, head), _load_gate(beta, token, end, head)
    if A_log is not None:
        x = alpha + tl.load(at(dt_bias, (head,))).to(tl.float32)
        alpha, strength = tl.exp(-tl.exp(tl.load(at(A_log, (head,)))) * softplus(x)), tl.sigmoid(strength)
    return tl.where(token < end, alpha, 1.0), tl.where(token < end, strength, 0.0)


@triton.jit
def _inverse_norms(products, is_diagonal, NORMALIZE: tl.constexpr):
    """From the products of all pairs of rows, which cost less than summing each row's squares across threads."""
    if NORMALIZE:
        return tl.rsqrt(tl.sum(tl.where(is_diagonal, products, 0.0), 1) + 1e-6)
    else:
        return tl.full((products.shape[0],), 1.0, tl.float32)


@triton.jit
def _invert(lower, row, column):
    """The inverse of `I - lower`, from diagonal blocks that double in size.

    A series in powers of `lower` would take as many products, but its terms grow huge where keys are alike.
    fp16 has the precision of tf32 at twice the rate, and a stable recurrence keeps every entry near or under 1.
    """
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, lower, 0.0))
    lower = lower.to(tl.float16)
    for level in tl.static_range(1, 6):
        if (1 << level) < lower.shape[0]:
            blocks = inverse.to(tl.float16)
            joined = tl.dot(tl.dot(blocks, lower).to(tl.float16), blocks)
            inverse = tl.where((row >> level) ^ 1 == column >> level, joined, inverse)
    return inverse


@triton.jit
def _fill_unowned(output, cu_seqlens, is_bad, head, CHUNK: tl.constexpr):
    """Rows past the last sequence are padding, and become zero. After a bad `cu_seqlens`, all become NaN."""
    owned = tl.where(is_bad, 0, tl.load(at(cu_seqlens, (cu_seqlens.shape[0] - 1,))))
    first, place = tl.program_id(0) // output.shape[1] * CHUNK, tl.arange(0, CHUNK)
    if first + CHUNK > owned:
        for start in range(0, output.shape[2], 16):
            columns = start + tl.arange(0, 16)
            pointers, inside = rows_at(output, first, output.shape[0], head, output.shape[1], place, columns)
            tl.store(pointers, tl.where(is_bad, float("nan"), 0.0), inside & (first + place[:, None] >= owned))


@triton.jit
def solve_chunks(
    q, k, g, beta, A_log, dt_bias, cu_seqlens, matrices, factors, output, errors, scale,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """A token's row of `matrices` is its row of `to_state`, then of `to_output`."""
    HEADS: tl.constexpr = output.shape[1]
    head, place, features = tl.program_id(0) % HEADS, tl.arange(0, CHUNK), tl.arange(0, KEYS)
    row, column = place[:, None], place[None, :]
    wait_for_inputs()
    chunk = find_piece(cu_seqlens, tl.program_id(0) // HEADS, CHUNK, q.shape[0])
    report(errors, "cu_seqlens", chunk.is_bad)
    _fill_unowned(output, cu_seqlens, chunk.is_bad, head, CHUNK)
    if chunk.exists & (chunk.first < chunk.end):
        token = chunk.first + place
        keys = load_rows(k, chunk.first, chunk.end, head, HEADS, place, features)
        queries = load_rows(q, chunk.first, chunk.end, head, HEADS, place, features)
        alpha, strength = _gates(g, beta, A_log, dt_bias, token, chunk.end, head)
        query_norm = _inverse_norms(tl.dot(queries, queries.T), row == column, NORMALIZE) * scale
        overlaps = tl.dot(keys, keys.T)
        key_norm = _inverse_norms(overlaps, row == column, NORMALIZE)

        decay = tl.cumprod(alpha, 0)
        tl.store(factor_at(factors, matrices, head, KEY_FACTOR, token), -decay * key_norm, token < chunk.end)
        tl.store(factor_at(factors, matrices, head, QUERY_FACTOR, token), decay * query_norm, token < chunk.end)
        tl.store(factor_at(factors, matrices, head, DECAY, token), decay, token < chunk.end)

        logs = (tl.log2(tl.maximum(alpha, LEAST_GATE)) * LOG_UNIT - 0.5).to(tl.int32)
        sums = tl.cumsum(logs, 0)
        to_end = tl.exp2((tl.sum(logs) - sums).to(tl.float32) * (1 / LOG_UNIT))
        gaps = tl.where(row >= column, sums[:, None] - sums[None, :], -(2**31)).to(tl.float32)
        reach = tl.exp2(gaps * (1 / LOG_UNIT)) * (key_norm * strength)[None, :]

        inverse = _invert(tl.where(row > column, overlaps * reach * -key_norm[:, None], 0.0), row, column)
        pointers, inside = matrices_at(matrices, chunk.first, head), row < chunk.end - chunk.first
        tl.store(pointers, (inverse * (to_end * key_norm * strength)[:, None]).to(keys.dtype), inside)

        scores = tl.dot(queries, keys.T) * reach
        largest = tl.maximum(tl.max(tl.abs(scores), 1), 1e-30)  # bf16 queries need not be in the range of fp16
        to_output = tl.dot((scores * (1 / largest)[:, None]).to(tl.float16), inverse.to(tl.float16))
        tl.store(pointers + CHUNK, (to_output * (largest * query_norm)[:, None]).to(keys.dtype), inside)
