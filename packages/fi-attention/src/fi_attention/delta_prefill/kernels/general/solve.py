"""All the work on a chunk that does not need the state, so that every chunk does it at once.

In the terms of `records`, `to_state` is `state_factor * inverse`, and `to_output` is `scores @ inverse`.
"""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.general.tiles import LOG_UNIT, load_rows, read_chunk
from fi_attention.delta_prefill.kernels.records import Gates
from fi_core.kernels.parts import at, wait_for_inputs

# The kinds of `factors`. A chunk's decay is the entry of its last token.
KEY_FACTOR, QUERY_FACTOR, DECAY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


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
def _read_gates(gates, head, token, end):
    """Tokens past the end change nothing."""
    pointers = at(gates, (head, tl.minimum(token, end - 1)))
    log_decay, strength = tl.load(pointers).to(tl.int32, bitcast=True), tl.load(pointers + 2, token < end, 0.0)
    return Gates(log_decay, tl.load(pointers + 1), strength, tl.load(pointers + 3))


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
def solve_chunks(q, k, gates, chunks, matrices, factors, scale, KEYS: tl.constexpr, NORMALIZE: tl.constexpr):
    """A token's row of `matrices` is its row of `to_state`, then of `to_output`."""
    HEADS: tl.constexpr = matrices.shape[1]
    CHUNK: tl.constexpr = matrices.shape[2] // 2
    head, place, features = tl.program_id(0) % HEADS, tl.arange(0, CHUNK), tl.arange(0, KEYS)
    row, column = place[:, None], place[None, :]
    wait_for_inputs()
    chunk = read_chunk(chunks, tl.program_id(0) // HEADS)
    if chunk.count > 0:
        token, end = chunk.first + place, chunk.first + chunk.count
        keys = load_rows(k, chunk.first, end, head, HEADS, place, features)
        queries = load_rows(q, chunk.first, end, head, HEADS, place, features)
        sums, decay, strength, to_end = _read_gates(gates, head, token, end)
        query_norm = _inverse_norms(tl.dot(queries, queries.T), row == column, NORMALIZE) * scale
        overlaps = tl.dot(keys, keys.T)
        key_norm = _inverse_norms(overlaps, row == column, NORMALIZE)

        tl.store(factor_at(factors, matrices, head, KEY_FACTOR, token), -decay * key_norm, token < end)
        tl.store(factor_at(factors, matrices, head, QUERY_FACTOR, token), decay * query_norm, token < end)
        tl.store(factor_at(factors, matrices, head, DECAY, token), decay, token < end)

        gaps = tl.where(row >= column, sums[:, None] - sums[None, :], -(2**31)).to(tl.float32)
        reach = tl.exp2(gaps * (1 / LOG_UNIT)) * (key_norm * strength)[None, :]

        inverse = _invert(tl.where(row > column, overlaps * reach * -key_norm[:, None], 0.0), row, column)
        pointers, inside = matrices_at(matrices, chunk.first, head), row < chunk.count
        tl.store(pointers, (inverse * (to_end * key_norm * strength)[:, None]).to(keys.dtype), inside)

        scores = tl.dot(queries, keys.T) * reach
        largest = tl.maximum(tl.max(tl.abs(scores), 1), 1e-30)  # bf16 queries need not be in the range of fp16
        to_output = tl.dot((scores * (1 / largest)[:, None]).to(tl.float16), inverse.to(tl.float16))
        tl.store(pointers + CHUNK, (to_output * (largest * query_norm)[:, None]).to(keys.dtype), inside)
