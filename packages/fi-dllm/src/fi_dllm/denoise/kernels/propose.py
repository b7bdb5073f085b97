"""From a row's summaries to its proposal: `finish` is greedy, and `draw` samples."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.ops.sampling.kernels.noise import stream_of, words_of
from fi_dllm.denoise.kernels.accept import contenders, is_chosen, safe_token, standing
from fi_dllm.denoise.kernels.summary import (
    SKIPPED,
    heat_of,
    load_logits,
    load_summaries,
    merge,
    rebase,
    weigh,
    without_mask,
)

_RUN = tl.constexpr(32)


@triton.jit
def _proposal(whole, token, weight, mask_id):
    """The candidate, confidence and entropy of a masked position, given its `token` and that token's `weight`."""
    has_softmax = whole.mass > 0
    share = tl.where(has_softmax, 1 / whole.mass, float("nan"))
    entropy = 0.6931471805599453 * (tl.log2(whole.mass) - whole.moment * share)
    return tl.where(has_softmax, token, safe_token(mask_id)), weight * share, entropy


@triton.jit
def _store(outputs, tokens, place, proposal, is_masked, is_inside):
    token = proposal[0]
    if tokens is not None:
        token = tl.where(is_masked, token, tl.load(at(tokens, place), is_inside & ~is_masked))
    tl.store(at(outputs[0], place), token, is_inside)
    tl.store(at(outputs[1], place), tl.where(is_masked, proposal[1], 1.0), is_inside)
    tl.store(at(outputs[2], place), tl.where(is_masked, proposal[2], 0.0), is_inside)


@triton.jit
def finish(
    logits,
    tokens,
    mask_id,
    summaries,
    candidates,
    confidence,
    entropy,
    at_least,
    limit,
    done,
    PIECES: tl.constexpr,
    SLOTS: tl.constexpr,
    POSITIONS: tl.constexpr,
    BY_ENTROPY: tl.constexpr,
):
    """With `done`, a program holds a whole block, and applies the rule too."""
    block = logits.shape[1]
    programs = tl.cdiv(block, POSITIONS) if done is None else 1
    request, positions = tl.program_id(0) // programs, tl.program_id(0) % programs * POSITIONS + tl.arange(0, POSITIONS)
    place, is_inside = (request, positions), positions < block
    _, slope = heat_of(0.0, None, request)
    wait_for_inputs()
    parts = load_summaries(summaries, (request * block + positions)[:, None], is_inside[:, None], PIECES, SLOTS)
    whole = merge(parts, slope)
    is_masked, proposal = is_inside & (whole.first != SKIPPED), _proposal(whole, whole.first, 1.0, mask_id)
    if done is not None:
        these = contenders(positions, is_masked, ~is_masked, proposal[1], proposal[2], BY_ENTROPY)
        rank, total = standing(these, these, 1)
        is_accepted = is_chosen(these, rank, total, at_least, limit, BY_ENTROPY)
        tl.store(at(tokens, place), proposal[0], is_accepted)
        tl.store(at(done, (request,)), tl.max((is_masked & ~is_accepted).to(tl.int32)) == 0)
    if candidates is not None:
        _store((candidates, confidence, entropy), tokens, place, proposal, is_masked, is_inside)


@triton.jit
def _invert(weights, fraction):
    """Where the running sum of `weights` passes this `fraction` of their total, and how far into that weight.

    Rounding cannot pick a weight of 0: if the sum never passes, the last positive weight is taken.
    """
    COUNT: tl.constexpr = weights.shape[0]
    steps, reached = tl.arange(0, COUNT), tl.cumsum(weights, 0)
    target = fraction * tl.sum(weights)
    best = tl.max(tl.where(weights > 0, tl.where(reached > target, 2 * COUNT - 1 - steps, steps), 0))
    place = tl.minimum(best, 2 * COUNT - 1 - best)
    weight, beyond = tl.split(tl.sum(tl.where((steps == place)[:, None], tl.join(weights, reached - target), 0.0), 0))
    return place, weight, 1 - beyond / weight


@triton.jit
def _weights(logits, place, start, mask_id, top, slope, COUNT: tl.constexpr):
    return weigh(top - without_mask(load_logits(logits, place, start, COUNT), start, mask_id), slope)[0]


@triton.jit
def draw(
    logits,
    tokens,
    mask_id,
    summaries,
    temperature,
    temperatures,
    seed,
    seeds,
    offset,
    offsets,
    candidates,
    confidence,
    entropy,
    PIECES: tl.constexpr,
    SLOTS: tl.constexpr,
    PIECE: tl.constexpr,
):
    """One variate for each position picks a piece by its mass, then a run of that piece, then a token of the run."""
    row = tl.program_id(0)
    request, position = row // logits.shape[1], row % logits.shape[1]
    place = request, position
    wait_for_inputs()
    parts = load_summaries(summaries, row, True, PIECES, SLOTS)
    samples, slope = heat_of(temperature, temperatures, request)
    word = words_of(stream_of(seed, seeds, offset, offsets, request, logits.shape[0]), position)
    whole = merge(parts, slope)
    is_masked, token, weight = whole.first != SKIPPED, whole.first, tl.cast(1.0, tl.float32)
    if samples & is_masked & (whole.mass > 0):
        # In fp32, the variate would have too few bits left for the tokens of a piece.
        masses = rebase(parts, whole.top, slope).mass.to(tl.float64)
        piece, _mass, fraction = _invert(masses, (word.to(tl.float64) + 0.5) * 2.0**-32)
        start = piece * PIECE
        weights = _weights(logits, place, start, mask_id, whole.top, slope, PIECE)
        run, _run_mass, fraction = _invert(tl.sum(weights.reshape(PIECE // _RUN, _RUN), 1), fraction.to(tl.float32))
        start += run * _RUN
        step, weight, fraction = _invert(_weights(logits, place, start, mask_id, whole.top, slope, _RUN), fraction)
        token = start + step
    proposal = _proposal(whole, token, weight, mask_id)
    _store((candidates, confidence, entropy), tokens, place, proposal, is_masked, True)
