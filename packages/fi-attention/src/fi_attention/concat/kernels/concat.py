import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def concat_keys(k_nope, k_rope, k, ROWS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, PASSES: tl.constexpr):
    # Rows are (token, head) pairs, so that tiles are full for any head count.
    heads = k.shape[1]
    first = tl.program_id(0).to(tl.int64) * ROWS
    later = (first % heads).to(tl.int32) + tl.arange(0, ROWS)[:, None]
    token, head = first // heads + later // heads, later % heads
    is_row = token < k.shape[0]
    wait_for_inputs()
    for step in range(PASSES):
        nope_columns = step * NOPE + tl.arange(0, NOPE)[None, :]
        rope_columns = step * ROPE + tl.arange(0, ROPE)[None, :]
        in_nope = is_row & (nope_columns < k_nope.shape[2])
        in_rope = is_row & (rope_columns < k_rope.shape[2])
        nope = tl.load(at(k_nope, (token, head, nope_columns)), in_nope)
        rope = tl.load(at(k_rope, (token, 0, rope_columns)), in_rope)
        tl.store(at(k, (token, head, nope_columns)), nope, in_nope)
        tl.store(at(k, (token, head, rope_columns + k_nope.shape[2])), rope, in_rope)
