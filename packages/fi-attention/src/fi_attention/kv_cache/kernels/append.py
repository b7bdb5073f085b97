import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def find_slot(token, batch_indices, positions, kv_indices, kv_indptr, cache, errors):
    """A token's page and slot in `cache`, and whether it has them: padding and bad indices do not."""
    PAGE_SIZE: tl.constexpr = cache.shape[1]
    request = tl.load(at(batch_indices, (token,)))
    position = tl.load(at(positions, (token,)))
    has_request = (request >= 0) & (request < kv_indptr.shape[0] - 1)
    first = tl.load(at(kv_indptr, (request,)), has_request, 0)
    end = tl.load(at(kv_indptr, (request + 1,)), has_request, 0)
    has_pages = has_request & (first >= 0) & (first <= end) & (end <= kv_indices.shape[0])
    has_position = has_pages & (position >= 0) & (position // PAGE_SIZE < end - first)
    page = tl.load(at(kv_indices, (first + position // PAGE_SIZE,)), has_position, -1)
    has_slot = (page >= 0) & (page < cache.shape[0])
    report(errors, "batch_indices", (request != -1) & ~has_request)
    report(errors, "kv_indptr", has_request & ~has_pages)
    report(errors, "positions", has_pages & ~has_position)
    report(errors, "kv_indices", has_position & ~has_slot)
    return page, position % PAGE_SIZE, has_slot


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
    page, slot, has_slot = find_slot(token, batch_indices, positions, kv_indices, kv_indptr, k_cache, errors)
    is_written = heads < tl.where(has_slot, key.shape[1], 0)
    tl.store(at(k_cache, (page, slot, heads, columns)), k, in_key & is_written)
    tl.store(at(v_cache, (page, slot, heads, columns)), v, in_value & is_written)


@triton.jit
def locate_tokens(append_indptr, seq_lens, batch_indices, positions, TOKENS: tl.constexpr):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    requests = seq_lens.shape[0]
    wait_for_inputs()
    # A binary search for the last entry at or below each token, which lies in `request:request + span`.
    request = tl.zeros_like(token)
    span = requests + 1
    while span > 1:
        middle = request + span // 2
        request = tl.where(tl.load(at(append_indptr, (middle,))) <= token, middle, request)
        span -= span // 2
    owned = (request < requests) & (token >= tl.load(at(append_indptr, (0,))))
    end = tl.load(at(append_indptr, (request + 1,)), owned, 0)
    length = tl.load(at(seq_lens, (request,)), owned, 0)
    inside = token < positions.shape[0]
    tl.store(at(batch_indices, (token,)), tl.where(owned, request, -1), inside)
    tl.store(at(positions, (token,)), tl.where(owned, token - end + length, 0), inside)
