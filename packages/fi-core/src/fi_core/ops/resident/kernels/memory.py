"""Runs of neighbouring values in shared or global memory, as Float32."""

import cutlass
from cutlass import Float32, Int32, cute

from fi_core.kernels.cute_parts import pack_pair


def _operands(role, first, count):
    return "{" + ", ".join(f"{{${role}{first + index}}}" for index in range(count)) + "}"


def _kind(size):
    """The type of an access to `size` bytes, and how many registers it takes."""
    return (f"u{8 * size}", 1) if size <= 4 else (f"v{size // 4}.u32", size // 4)


def load_bytes(space, address, size):
    kind, count = _kind(size)
    instruction = f"ld.{space}.{kind} {_operands('w', 0, count)}, [{{$r0}}];"
    words = cute.arch.inline_ptx(instruction, write_only_types=[Int32] * count, read_only_args=[address])
    return list(words) if count > 1 else [words]


def store_bytes(space, address, size, words, predicate=None):
    kind, count = _kind(size)
    instruction = f"st.{space}.{kind} [{{$r0}}], {_operands('r', 1, count)};"
    cute.arch.inline_ptx(instruction, read_only_args=[address, *map(Int32, words)], predicate=predicate)


def load_values(space, address, dtype, count):
    words = load_bytes(space, address, count * dtype.width // 8)
    return [value for word in words for value in _unpack(dtype, word)][:count]


def store_values(space, address, dtype, values, predicate=None):
    if dtype is Float32:
        words = [value.bitcast(Int32) for value in values]
    else:
        pairs = values * 2 if len(values) == 1 else values
        words = [pack_pair(dtype, *pairs[index : index + 2]) for index in range(0, len(pairs), 2)]
    store_bytes(space, address, len(values) * dtype.width // 8, words, predicate)


def _unpack(dtype, word):
    if dtype is cutlass.Float16:
        text = "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
        return cute.arch.inline_ptx(text, write_only_types=[Float32] * 2, read_only_args=[word], has_side_effects=False)
    return [half.bitcast(Float32) for half in ((word,) if dtype is Float32 else (word << 16, word & -65536))]


def address_of(tensor, row):
    return tensor.iterator.toint() + cutlass.Int64(row) * tensor.stride[0] * (tensor.element_type.width // 8)
