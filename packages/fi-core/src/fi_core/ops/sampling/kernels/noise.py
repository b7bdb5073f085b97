"""The random stream. A token's variate depends on its number, not on which program or tile asks for it."""

import triton
import triton.language as tl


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
def words_from(stream, first, COUNT: tl.constexpr):
    """`words_of` the tokens from `first`, a multiple of 4, at a quarter of the cost."""
    a, b, c, d = _philox(stream, first // 4 + tl.arange(0, COUNT // 4))
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def waiting_times(words):
    """Exponential variates, finite and above 0. The shortest decide a draw, so a series keeps all their bits."""
    u = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(1 - u))
