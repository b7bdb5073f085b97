"""A draw's settings and random stream, for every package's samplers.

A token's variate depends on its number, not on which program or tile asks for it.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import at


@triton.jit
def setting(number, values, index, row, draws):
    """`number`, unless there are `values`: one for each draw, one for all, or one for each row."""
    if values is None:
        return number
    else:
        length = values.shape[0]
        return tl.load(at(values, (tl.where(length == draws, index, tl.where(length == 1, 0, row)),)))


@triton.jit
def stream_of(seed, seeds, offset, offsets, index, draws):
    """Draws that share a seed and an offset differ by their place in the batch."""
    place = index
    if seeds is not None:
        place = tl.where(seeds.shape[0] == 1, place, 0)
    if offsets is not None:
        place = tl.where(offsets.shape[0] == 1, place, 0)
    seed, offset = setting(seed, seeds, index, 0, draws), setting(offset, offsets, index, 0, draws)
    return tl.cast(seed, tl.int64), tl.cast(offset, tl.int64), place


@triton.jit
def _philox(stream, counter):
    seed, offset, draw = stream
    zeros = tl.zeros_like(counter)
    return tl.philox(seed, counter, zeros + draw, zeros + offset.to(tl.int32), zeros + (offset >> 32).to(tl.int32))


@triton.jit
def words_of(stream, tokens):
    a, b, c, d = _philox(stream, tokens >> 2)
    return tl.where((tokens & 2) == 0, tl.where((tokens & 1) == 0, a, b), tl.where((tokens & 1) == 0, c, d))


@triton.jit
def waiting_times(words):
    """Exponential variates, finite and above 0. The shortest decide a draw, so a series keeps all their bits."""
    u = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(1 - u))


@triton.jit
def group_times(stream, groups, attempt):
    """`waiting_times` for int32 `groups` of 256 tokens, from counters that no token has. Each attempt gets new ones."""
    a, b, c, d = _philox(stream, (groups + (attempt // 4 % 256 << 23)) | -(2**31))
    word = tl.zeros_like(groups) + attempt % 4
    return waiting_times(tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d)))
