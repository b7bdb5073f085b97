import triton
import triton.language as tl

from fi_attention.kv_cache.kernels.slots import find_slot
from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def append(
    key,
    value,
    batch_indices,
    positions,
    kv_indices,
    kv_indptr,
    k_cache,
    v_cache,
    errors,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    token = tl.program_id(0)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    in_key = (heads < key.shape[1]) & (columns < key.shape[2])
    in_value = (heads < value.shape[1]) & (columns < value.shape[2])
    wait_for_inputs()
    # Loaded first, so that they arrive during the chain of index loads.
    k = tl.load(at(key, (token, heads, columns)), in_key)
    v = tl.load(at(value, (token, heads, columns)), in_value)
    page, slot, has_slot = find_slot(
        token, True, batch_indices, positions, kv_indices, kv_indptr, k_cache.shape[0], k_cache.shape[1], errors
    )
    is_written = heads < tl.where(has_slot, key.shape[1], 0)
    tl.store(at(k_cache, (page, slot, heads, columns)), k, in_key & is_written)
    tl.store(at(v_cache, (page, slot, heads, columns)), v, in_value & is_written)
