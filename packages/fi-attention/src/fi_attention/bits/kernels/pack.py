import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def _span(indptr, segment, exists):
    start, end = tl.load(at(indptr, (segment,)), exists, 0), tl.load(at(indptr, (segment + 1,)), exists, 0)
    return start.to(tl.int64), end.to(tl.int64)


@triton.jit
def place_segments(indptr, byte_indptr, size, room, errors, SEGMENTS: tl.constexpr):
    """One program finds each segment's first byte, which is -1 from the first bad segment on."""
    placed, faults = tl.cast(0, tl.int64), tl.cast(0, tl.int32)
    wait_for_inputs()
    for first in tl.range(0, indptr.shape[0], SEGMENTS, num_stages=1):
        segment = first + tl.arange(0, SEGMENTS)
        start, end = _span(indptr, segment, segment + 1 < indptr.shape[0])
        is_bad = (start < 0) | (end < start) | (end > size)
        lengths = tl.where(is_bad, 0, (end - start + 7) >> 3)
        ends, follows_bad = placed + tl.cumsum(lengths, 0), faults + tl.cumsum(is_bad.to(tl.int32), 0) > 0
        report(errors, "out", (ends > room) & ~follows_bad)
        report(errors, "indptr", is_bad)
        offsets = tl.where(follows_bad | (ends > room), -1, ends - lengths)
        tl.store(at(byte_indptr, (segment,)), offsets, segment < indptr.shape[0])
        placed += tl.sum(lengths)
        faults += tl.sum(is_bad.to(tl.int32))


@triton.jit
def _elements_of(byte, indptr, byte_indptr, size, steps):
    """The first element of each byte, and the end of its segment. A byte of no segment begins at or past that end."""
    if indptr is None:
        first, end = 8 * byte, size
    else:
        segment = tl.zeros_like(byte).to(tl.int32)
        for step in tl.range(steps, num_stages=1):
            probe = segment + (1 << (steps - 1 - step))
            offset = tl.load(at(byte_indptr, (probe,)), probe < indptr.shape[0], -1)
            segment = tl.where((offset >= 0) & (offset <= byte), probe, segment)
        offset = tl.load(at(byte_indptr, (segment,)))
        start, end = _span(indptr, segment, (offset >= 0) & (segment + 1 < indptr.shape[0]))
        first = start + 8 * (byte - offset)
    return first, end


@triton.jit
def _pack_words(address, LITTLE: tl.constexpr, BYTES: tl.constexpr):
    """Pack the elements from `address` on, which may be odd, reading them as aligned 64-bit words."""
    words = (address & -8).to(tl.pointer_type(tl.uint64)) + tl.arange(0, BYTES)
    shift = (8 * (address & 7)).to(tl.uint64)
    word = (tl.load(words) >> shift) | (tl.load(words + 1) << 1 << (63 - shift))
    nonzero = ((((word & 0x7F7F7F7F7F7F7F7F) + 0x7F7F7F7F7F7F7F7F) | word) >> 7) & 0x0101010101010101
    # The product has each byte's flag in a bit of its own top byte.
    return ((nonzero * (0x0102040810204080 if LITTLE else 0x8040201008040201)) >> 56).to(tl.uint8)


@triton.jit
def _pack_elements(x, first, end, LITTLE: tl.constexpr):
    count = tl.minimum(tl.maximum(end - first, 0), 8).to(tl.int32)
    pointers, packed = at(x, (first,)), tl.zeros_like(count)
    for bit in tl.static_range(8):
        is_set = tl.load(pointers, bit < count, 0) != 0
        packed |= is_set.to(tl.int32) << (bit if LITTLE else 7 - bit)
        pointers += x.stride[0]
    return packed.to(tl.uint8)


@triton.jit
def pack(x, indptr, byte_indptr, out, size, room, steps, LITTLE: tl.constexpr, BYTES: tl.constexpr):
    """Each program writes `BYTES` bytes: by words if they lie well inside one segment, and else element by element."""
    first_byte = tl.program_id(0).to(tl.int64) * BYTES
    byte = first_byte + tl.arange(0, BYTES)
    wait_for_inputs()
    first, end = _elements_of(first_byte, indptr, byte_indptr, size, steps)
    address = x.ptr.to(tl.int64) + first
    if (first >= (address & 7)) & (first + 8 * (BYTES + 1) <= end) & (x.stride[0] == 1):
        packed = _pack_words(address, LITTLE, BYTES)
    else:
        firsts, ends = _elements_of(byte, indptr, byte_indptr, size, steps)
        packed = _pack_elements(x, firsts, ends, LITTLE)
    tl.store(at(out, (byte,)), packed, byte < room)
