"""The serial part: some value rows of a state pass through a run of chunks.

Value rows are the rows of every product. So each result is the next product's left operand, and stays in registers.
"""

import triton
import triton.language as tl

from fi_attention.delta_prefill.kernels.general.solve import DECAY, KEY_FACTOR, QUERY_FACTOR, factor_at, matrices_at
from fi_attention.delta_prefill.kernels.general.tiles import load_rows, rows_at


@triton.jit
def advance(state, q, k, v, matrices, factors, output, first, end, head, rows, STAGES: tl.constexpr):
    """The state after the tokens `first:end`. Writes their outputs, unless `output` is None."""
    HEADS: tl.constexpr = matrices.shape[1]
    CHUNK: tl.constexpr = matrices.shape[2] // 2
    place, features = tl.arange(0, CHUNK), tl.arange(0, state.shape[1])
    # Triton prefetches a 16-bit tile into shared memory only for a product. This one also transposes the values.
    identity = (place[:, None] == place[None, :]).to(tl.float32).to(v.ptr.dtype.element_ty)
    for start in tl.range(first, end, CHUNK, num_stages=STAGES):
        keys = load_rows(k, start, end, head, HEADS, place, features)
        values = load_rows(v, start, end, head, HEADS, place, rows)
        count = tl.minimum(end - start, CHUNK)
        to_state = tl.load(matrices_at(matrices, start, head), place[:, None] < count, 0.0)
        # A mask on this load would cost Triton 3.6 several instructions for each element.
        key_factor = tl.load(factor_at(factors, matrices, head, KEY_FACTOR, start) + place)
        key_factor = tl.where(place < count, key_factor, 0.0)
        decay = tl.load(factor_at(factors, matrices, head, DECAY, start + count - 1))

        narrow = state.to(keys.dtype)
        residuals = tl.dot(values.T, identity, tl.dot(narrow, keys.T) * key_factor[None, :]).to(keys.dtype)
        if output is not None:
            queries = load_rows(q, start, end, head, HEADS, place, features)
            to_output = tl.load(matrices_at(matrices, start, head) + CHUNK, place[:, None] < count, 0.0)
            query_factor = tl.load(factor_at(factors, matrices, head, QUERY_FACTOR, start) + place)
            results = tl.dot(residuals, to_output.T, tl.dot(narrow, queries.T) * query_factor[None, :])
            pointers, inside = rows_at(output, start, end, head, HEADS, place, rows)
            tl.store(pointers, results.to(keys.dtype).T, inside)
        state = tl.dot(tl.dot(residuals, to_state.T).to(keys.dtype), keys, state * decay)
    return state
