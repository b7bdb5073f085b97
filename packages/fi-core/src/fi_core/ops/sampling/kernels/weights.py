"""From keys to weights, which are probabilities up to a factor for each row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_core.ops.sampling.kernels.select import DEAD, read, stages, value_of


class Scale(NamedTuple):
    """How a row's values become weights. `top` is its largest key, and no key up to `floor` is live."""

    top: Any
    floor: Any
    factor: Any
    are_probs: Any


@triton.jit
def scale_of(top, are_probs, inverse_temperature):
    """Probabilities get a power of 2, which rounds nothing and keeps their sums and quotients in range."""
    power = (254 - tl.minimum(top >> 23, 253) << 23).to(tl.float32, bitcast=True)
    return Scale(top, tl.where(are_probs, 0, DEAD), tl.where(are_probs, power, inverse_temperature), are_probs)


@triton.jit
def weights_of(keys, scale):
    """Tokens at `+inf` share everything. A factor of 0 gives all live logits the same weight."""
    values, largest = value_of(keys), value_of(scale.top)
    if scale.are_probs:
        weights = tl.where(largest < float("inf"), values * scale.factor, (keys == scale.top).to(tl.float32))
    else:
        exponents = tl.where(scale.factor > 0, (values - largest) * scale.factor, 0.0)
        weights = tl.where(keys == scale.top, 1.0, tl.exp(exponents))
    return tl.where(keys > scale.floor, weights, 0.0)


@triton.jit
def is_kept(keys, places, cut, end):
    """Whether entries lie above `cut`, or at it before `end`."""
    return (keys > cut) | ((keys == cut) & (places < end))


@triton.jit
def kept_weights(entries, places, scale, cut, end):
    keys, _ = read(entries, places)
    return tl.where(is_kept(keys, places, cut, end), weights_of(keys, scale), 0.0)


@triton.jit
def kept_mass(entries, scale, cut, end):
    LANES: tl.constexpr = entries.lanes.shape[0]
    mass = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, entries.count, LANES, num_stages=stages(LANES)):
        mass += kept_weights(entries, start + entries.lanes, scale, cut, end)
    return tl.sum(mass)


@triton.jit
def usable_k(k, vocabulary):
    """Where `k` keeps all, one that no list reaches, so that nothing is searched."""
    return tl.where((k > 0) & (k < vocabulary), k, 2**31 - 1).to(tl.int32)
