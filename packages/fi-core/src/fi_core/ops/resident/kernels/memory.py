"""Runs of neighbouring values in shared or global memory, as Float32."""

import cutlass
from cutlass import Float32, Int32

from fi_core.kernels.cute_parts import load_bytes, pack_pair, store_bytes, unpack


def load_values(space, address, dtype, count):
    words = load_bytes(space, address, count * dtype.width // 8)
    return [value for word in words for value in unpack(dtype, word)][:count]


def store_values(space, address, dtype, values, predicate=None):
    if dtype is Float32:
        words = [value.bitcast(Int32) for value in values]
    else:
        pairs = values * 2 if len(values) == 1 else values
        words = [pack_pair(dtype, *pairs[index : index + 2]) for index in range(0, len(pairs), 2)]
    store_bytes(space, address, len(values) * dtype.width // 8, words, predicate)


def address_of(tensor, row):
    return tensor.iterator.toint() + cutlass.Int64(row) * tensor.stride[0] * (tensor.element_type.width // 8)
