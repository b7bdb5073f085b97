"""The serial part: some value rows of a state pass through a run of chunks.

Value rows are the rows of every product. So each result is the next product's left operand, and stays in registers.
"""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.chunks import DECAY, KEY_FACTOR, QUERY_FACTOR
from fi_attention.delta_prefill.kernels.sequences import load_rows, rows_at
from fi_core.kernels.parts import at


@triton.jit
def advance(state, q, k, v, matrices, factors, output, first, end, head, rows, STAGES: tl.constexpr):
    """The state after the tokens `first:end`. Writes their outputs, unless `output` is None."""
    HEADS: tl.constexpr = matrices.shape[1]
    CHUNK: tl.constexpr = matrices.shape[2] // 2
    place, features = tl.arange(0, CHUNK), tl.arange(0, state.shape[1])
    # Triton prefetches a 16-bit tile into shared memory only for a product. This one also transposes the values.
    identity = tl.where(place[:, None] == place[None, :], 1.0, 0.0).to(v.ptr.dtype.element_ty)
    for start in tl.range(first, end, CHUNK, num_stages=STAGES):
        keys = load_rows(k, start, end, head, HEADS, place, features)
        values = load_rows(v, start, end, head, HEADS, place, rows)
        to_state = load_rows(matrices, start, end, head, HEADS, place, place)
        key_factor = tl.load(at(factors, (head, KEY_FACTOR, start)) + place, place < end - start, 0.0)
        decay = tl.load(at(factors, (head, DECAY, start + tl.minimum(end - start, CHUNK) - 1)))

        narrow = state.to(keys.dtype)
        residuals = tl.dot(values.T, identity, tl.dot(narrow, keys.T) * key_factor[None, :]).to(keys.dtype)
        if output is not None:
            queries = load_rows(q, start, end, head, HEADS, place, features)
            to_output = load_rows(matrices, start, end, head, HEADS, place, CHUNK + place)
            query_factor = tl.load(at(factors, (head, QUERY_FACTOR, start)) + place, place < end - start, 0.0)
            results = tl.dot(residuals, to_output.T, tl.dot(narrow, queries.T) * query_factor[None, :])
            pointers, inside = rows_at(output, start, end, head, HEADS, place, rows)
            tl.store(pointers, results.to(keys.dtype).T, inside)
        state = tl.dot(tl.dot(residuals, to_state.T).to(keys.dtype), keys, state * decay)
    return state
