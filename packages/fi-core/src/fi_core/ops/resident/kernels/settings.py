"""A row's settings, the weights that a temperature gives, and the random stream of the reference."""

import math

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from fi_core.kernels.cute_parts import computed_here, pick
from fi_core.ops.resident.kernels.lanes import approximate, choose, value_of


def setting(kind, number, values, index, row, draws):
    """`number`, unless there are `values`: one for each draw, one for all, or one for each row."""
    if values is None:
        return kind(number)
    return kind(values[Int64(pick(values.shape[0] == draws, index, pick(values.shape[0] == 1, 0, row)))])


def top_k_of(k, width):
    """`width` where the filter is off."""
    return pick((k > 0) & (k < width), Int32(k), width)


def log2_weigher(top, inverse_temperature):
    """Of a logit's probability over the largest. The minimum turns NaN into 0, so that tokens at `+inf` share all."""
    largest, scale = value_of(top), cute.arch.fmin(inverse_temperature * math.log2(math.e), 3e38)
    return lambda logit: cute.arch.fmin((logit - largest) * scale, 0.0)


def weigher(top, inverse_temperature):
    log2_weight = log2_weigher(top, inverse_temperature)
    return lambda logit: approximate("ex2", log2_weight(logit))


def as_they_are(top):
    """The `weigher` of probabilities."""
    return lambda probability: probability


class Stream:
    def __init__(self, seed, seeds, offset, offsets, index, draws):
        """Draws that share a seed and an offset differ by their place in the batch."""
        self.place = index
        for values in (seeds, offsets):
            self.place = self.place if values is None else pick(values.shape[0] == 1, self.place, 0)
        self.seed = setting(Int64, seed, seeds, index, 0, draws)
        self.offset = setting(Int64, offset, offsets, index, 0, draws)

    def words(self, counter):
        """Philox 4x32-10."""
        a, b, c, d = counter, self.place, Int32(self.offset), Int32(self.offset >> 32)
        low, high = computed_here(self.seed), computed_here(self.seed >> 32)
        for _ in range(10):
            left, right = (cutlass.Uint64(Uint32(x)) * factor for x, factor in ((a, 0xD2511F53), (c, 0xCD9E8D57)))
            a, b, c, d = Int32(right >> 32) ^ b ^ low, Int32(right), Int32(left >> 32) ^ d ^ high, Int32(left)
            low, high = low + (0x9E3779B9 - 2**32), high + (0xBB67AE85 - 2**32)
        return [a, b, c, d]


def waiting_time(word):
    """An exponential variate, finite and above 0. The shortest decide a draw, so a series keeps all their bits."""
    u = cute.arch.fmin((Float32(Uint32(word)) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return choose(u < 1 / 32, series, approximate("lg2", 1 - u) * -math.log(2))
