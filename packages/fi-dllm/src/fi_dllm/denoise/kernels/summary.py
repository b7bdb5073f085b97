"""The one pass over the logits. Each program reduces a piece of a row to four numbers, which merge exactly."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.ops.sampling.kernels.noise import setting

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the top of logits that are all -inf, so that gaps are never NaN
NOWHERE = tl.constexpr(2**31 - 1)
SKIPPED = tl.constexpr(-1)  # the first token of a position that is not masked


class Summary(NamedTuple):
    """Of some logits. A token's exponent is log2 of its weight, which is its probability over the top's."""

    top: Any  # the largest logit
    first: Any  # the lowest token that has it
    mass: Any  # the sum of the weights
    moment: Any  # the sum of weight times exponent


@triton.jit
def heat_of(temperature, temperatures, request):
    """Whether a request samples, and the exponent of a logit that is 1 below the top."""
    heat = tl.cast(setting(temperature, temperatures, request, request, 0), tl.float32)
    bounded = tl.minimum(tl.maximum(heat, 2.0**-64), 2.0**64)
    return heat > 0, -1.4426950408889634 / tl.where(heat > 0, bounded, 1.0)


@triton.jit
def weigh(gaps, slope):
    """The weights and exponents of logits this far below the top. The exponents are finite, for 0 times -inf is NaN."""
    exponents = gaps * slope
    return tl.exp2(exponents), tl.maximum(exponents, -256.0)


@triton.jit
def rebase(summary, top, slope):
    """The same logits, measured from a `top` that is no lower."""
    weight, exponent = weigh(top - summary.top, slope)
    first = tl.where(summary.top == top, summary.first, NOWHERE)
    return Summary(top, first, weight * summary.mass, weight * (summary.moment + exponent * summary.mass))


@triton.jit
def merge(parts, slope):
    """Along the last axis."""
    top = tl.max(parts.top, -1)
    parts = rebase(parts, tl.expand_dims(top, -1), slope)
    return Summary(top, tl.min(parts.first, -1), tl.sum(parts.mass, -1), tl.sum(parts.moment, -1))


@triton.jit
def _field(summaries, row, FIELD: tl.constexpr, SLOTS: tl.constexpr):
    return summaries.ptr + (row * 4 + FIELD) * SLOTS


@triton.jit
def _store(summaries, row, piece, summary, SLOTS: tl.constexpr):
    fields = summary.top, tl.cast(summary.first, tl.float32, bitcast=True), summary.mass, summary.moment
    for i in tl.static_range(4):
        tl.store(_field(summaries, row, i, SLOTS) + piece, fields[i])


@triton.jit
def load_summaries(summaries, row, is_inside, PIECES: tl.constexpr, SLOTS: tl.constexpr):
    """Those of a row's pieces, on a new last axis."""
    slots = tl.arange(0, SLOTS)
    top, first, mass, moment = [tl.load(_field(summaries, row, i, SLOTS) + slots, is_inside) for i in (0, 1, 2, 3)]
    is_used = slots < PIECES
    top, mass, moment = tl.where(is_used, top, LOWEST), tl.where(is_used, mass, 0.0), tl.where(is_used, moment, 0.0)
    return Summary(top, tl.where(is_used, first.to(tl.int32, bitcast=True), NOWHERE), mass, moment)


@triton.jit
def load_logits(logits, place, start, COUNT: tl.constexpr):
    steps = tl.arange(0, COUNT)
    pointers = at(logits, (place[0], place[1], start)) + steps.to(tl.int64) * logits.stride[2]
    return tl.load(pointers, steps < logits.shape[2] - start, float("-inf"))


@triton.jit
def without_mask(values, start, mask_id):
    """In fp32. Few tiles hold the mask, so the others branch around the comparisons."""
    values = values.to(tl.float32)
    if (start <= mask_id) & (mask_id - start < values.shape[0]):
        values = tl.where(tl.arange(0, values.shape[0]) == mask_id - start, float("-inf"), values)
    return values


@triton.jit
def _absorb(lanes, values, START: tl.constexpr, slope, IS_FP32: tl.constexpr):
    """Add `values` [repeats, threads, vector] to each thread's own summary. Its `first` omits the thread's offset."""
    REPEATS: tl.constexpr = values.shape[0]
    THREADS: tl.constexpr = values.shape[1]
    VECTOR: tl.constexpr = values.shape[2]
    top = tl.maximum(lanes.top, tl.max(tl.max(values, 2), 0)) + 0.0  # so that -0 and 0 tie
    lanes = rebase(lanes, top, slope)
    gaps = top[None, :, None] - values
    weights, exponents = weigh(gaps, slope)
    # As an integer a gap is 0 or above any place, so the least sum is the first top: one instruction for each logit.
    # Only fp32 has gaps too fine for that, until they are magnified.
    places = START + tl.arange(0, REPEATS)[:, None, None] * (THREADS * VECTOR) + tl.arange(0, VECTOR)[None, None, :]
    marks = (gaps * 2.0**23 if IS_FP32 else gaps).to(tl.int32, bitcast=True) + places
    return Summary(
        top,
        tl.minimum(lanes.first, tl.min(tl.min(marks, 2), 0)),
        lanes.mass + tl.sum(tl.sum(weights, 2), 0),
        lanes.moment + tl.sum(tl.sum(weights * exponents, 2), 0),
    )


@triton.jit
def _merge_pair(top_a, first_a, mass_a, moment_a, slope, top_b, first_b, mass_b, moment_b, _slope):
    top = tl.maximum(top_a, top_b)
    a = rebase(Summary(top_a, first_a, mass_a, moment_a), top, slope)
    b = rebase(Summary(top_b, first_b, mass_b, moment_b), top, slope)
    return top, tl.minimum(a.first, b.first), a.mass + b.mass, a.moment + b.moment, slope


@triton.jit
def _merge_threads(lanes, slope):
    """Each warp merges by shuffles, and all fields then cross shared memory together."""
    WARPS: tl.constexpr = lanes.top.shape[0] // 32
    top, first, mass, moment = [field.reshape(WARPS, 32) for field in lanes]
    warps = merge(Summary(top, first, mass, moment), slope)
    top, first, mass, moment, _ = tl.reduce(
        (warps.top, warps.first, warps.mass, warps.moment, tl.zeros_like(warps.top) + slope), 0, _merge_pair
    )
    return Summary(top, first, mass, moment)


@triton.jit
def summarise(
    logits,
    tokens,
    mask_id,
    summaries,
    temperature,
    temperatures,
    PIECES: tl.constexpr,
    SLOTS: tl.constexpr,
    THREADS: tl.constexpr,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
):
    STEP: tl.constexpr = THREADS * WIDTH
    PIECE: tl.constexpr = STEPS * STEP
    row, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    place, start = (row // logits.shape[1], row % logits.shape[1]), piece * PIECE
    wait_for_inputs()
    _, slope = heat_of(temperature, temperatures, place[0])
    if tokens is not None:
        if tl.load(at(tokens, place)) != mask_id:
            _store(summaries, row, piece, Summary(0.0, tl.cast(SKIPPED, tl.int32), 1.0, 0.0), SLOTS)
            return

    # Every load is issued first. Each thread then keeps a summary of its own, and works as its values arrive.
    tiles = ()
    for step in tl.static_range(STEPS):
        tiles += (load_logits(logits, place, start + step * STEP, STEP),)
    zeros = tl.zeros((THREADS,), tl.float32)
    lanes = Summary(zeros + LOWEST, tl.full((THREADS,), NOWHERE, tl.int32), zeros, zeros)
    for step in tl.static_range(STEPS):
        values = without_mask(tiles[step], start + step * STEP, mask_id).reshape(WIDTH // VECTOR, THREADS, VECTOR)
        lanes = _absorb(lanes, values, step * STEP, slope, logits.ptr.dtype.element_ty == tl.float32)

    # A thread that saw only -inf has no first token.
    first = tl.where(lanes.first < PIECE, start + tl.arange(0, THREADS) * VECTOR + lanes.first, NOWHERE)
    moment = lanes.moment if WITH_ENTROPY else tl.zeros_like(lanes.moment)  # unused, it compiles away
    _store(summaries, row, piece, _merge_threads(Summary(lanes.top, first, lanes.mass, moment), slope), SLOTS)
