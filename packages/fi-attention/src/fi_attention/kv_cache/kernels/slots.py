"""Where tokens belong: in which request of a batch, and in which slot of a paged cache. `token` may have any shape."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def find_request(indptr, token, is_wanted):
    """The request whose span of `indptr` holds each wanted token, where the span begins, and whether there is one."""
    requests = indptr.shape[0] - 1
    # A binary search for the last entry at or below each token, which lies in `request:request + span`.
    request = tl.zeros_like(token)
    span = requests + 1
    while span > 1:
        middle = request + span // 2
        request = tl.where(tl.load(at(indptr, (middle,)), is_wanted, 0) <= token, middle, request)
        span -= span // 2
    first = tl.load(at(indptr, (request,)), is_wanted, 0)
    return request, first, is_wanted & (request < requests) & (token >= first)


@triton.jit
def read_place(token, is_token, batch_indices, positions):
    """A token's request and position."""
    return tl.load(at(batch_indices, (token,)), is_token, -1), tl.load(at(positions, (token,)), is_token, 0)


@triton.jit
def find_slot(token, is_token, batch_indices, positions, kv_indices, kv_indptr, pages, PAGE_SIZE: tl.constexpr, errors):
    request, position = read_place(token, is_token, batch_indices, positions)
    return slot_at(request, position, kv_indices, kv_indptr, pages, PAGE_SIZE, errors)


@triton.jit
def slot_at(request, position, kv_indices, kv_indptr, pages, PAGE_SIZE: tl.constexpr, errors):
    """A token's page and its place there, and whether it has them: padding and bad indices do not."""
    has_request = (request >= 0) & (request < kv_indptr.shape[0] - 1)
    first = tl.load(at(kv_indptr, (request,)), has_request, 0)
    end = tl.load(at(kv_indptr, (request + 1,)), has_request, 0)
    has_pages = has_request & (first >= 0) & (first <= end) & (end <= kv_indices.shape[0])
    has_position = has_pages & (position >= 0) & (position // PAGE_SIZE < end - first)
    page = tl.load(at(kv_indices, (first + position // PAGE_SIZE,)), has_position, -1)
    has_slot = (page >= 0) & (page < pages)
    report(errors, "batch_indices", (request != -1) & ~has_request)
    report(errors, "kv_indptr", has_request & ~has_pages)
    report(errors, "positions", has_pages & ~has_position)
    report(errors, "kv_indices", has_position & ~has_slot)
    return page, position % PAGE_SIZE, has_slot


@triton.jit
def locate_tokens(append_indptr, seq_lens, batch_indices, positions, TOKENS: tl.constexpr):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    inside = token < positions.shape[0]
    wait_for_inputs()
    request, _, owned = find_request(append_indptr, token, inside)
    end = tl.load(at(append_indptr, (request + 1,)), owned, 0)
    length = tl.load(at(seq_lens, (request,)), owned, 0)
    tl.store(at(batch_indices, (token,)), tl.where(owned, request, -1), inside)
    tl.store(at(positions, (token,)), tl.where(owned, token - end + length, 0), inside)


@triton.jit
def number_slots(
    batch_indices, positions, kv_indices, kv_indptr, slots, errors, PAGE_SIZE: tl.constexpr, TOKENS: tl.constexpr
):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    inside = token < slots.shape[0]
    wait_for_inputs()
    page, place, has_slot = find_slot(
        token, inside, batch_indices, positions, kv_indices, kv_indptr, 2**31 - 1, PAGE_SIZE, errors
    )
    tl.store(at(slots, (token,)), tl.where(has_slot, page.to(tl.int64) * PAGE_SIZE + place, -1), inside)
