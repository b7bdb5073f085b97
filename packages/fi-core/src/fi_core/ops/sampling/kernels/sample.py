"""Sampling with one program for each draw.

A pass over the row finds the maximum of each group of tokens. The top k tokens reach any bound that k of those maxima
reach, so the later passes read only the groups that reach it. The groups race by their weights, then the winner's
tokens, which takes a few hundred variates and not one for each token.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs
from fi_core.ops.sampling.kernels.noise import group_times, setting, stream_of, waiting_times, words_of
from fi_core.ops.sampling.kernels.select import (
    BEYOND,
    DEAD,
    THREADS,
    Entries,
    Row,
    bisect,
    collect,
    read,
    stages,
    top_k_cut,
    value_of,
)
from fi_core.ops.sampling.kernels.weights import kept_mass, kept_weights, scale_of, usable_k, weights_of

GROUP = tl.constexpr(256)
TILE = tl.constexpr(4 * THREADS)  # twice as many would spill registers


@triton.jit
def _store_maxima(every, maxima):
    """Returns the row's largest key."""
    tops = tl.full((TILE // GROUP,), DEAD, tl.int32)
    for start in tl.range(0, every.count, TILE, num_stages=stages(TILE)):
        keys, _ = read(every, start + every.lanes)
        groups = start // GROUP + tl.arange(0, TILE // GROUP)
        largest = tl.max(keys.reshape(TILE // GROUP, GROUP), 1)
        tl.store(maxima + groups, value_of(largest), groups * GROUP < every.count)
        tops = tl.maximum(tops, largest)
    tl.debug_barrier()  # other threads read what this one wrote
    return tl.max(tops)


@triton.jit
def _store_masses(listed, scale, cut, end, least, masses):
    """For each listed group, the kept weights that reach `least`. Returns the sum of the kept ones, `least` or not."""
    mass = tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, listed.count, TILE, num_stages=stages(TILE)):
        weights = kept_weights(listed, start + listed.lanes, scale, cut, end)
        mass += weights
        slots = start // GROUP + tl.arange(0, TILE // GROUP)
        sums = tl.sum(tl.where(weights < least, 0.0, weights).reshape(TILE // GROUP, GROUP), 1)
        tl.store(masses + slots, sums, slots * GROUP < listed.count)
    tl.debug_barrier()
    return tl.sum(mass)


@triton.jit
def _first_best(scores, places):
    return tl.min(tl.where(scores == tl.max(scores), places, BEYOND))


@triton.jit
def _race(listed, scale, cut, end, least, masses, stream, attempt):
    """The key and number of a token drawn in proportion to weight, which is the largest weight over waiting time."""
    best, winners = tl.zeros((THREADS,), tl.float32), tl.zeros((THREADS,), tl.int32)
    for start in range(0, listed.count // GROUP, THREADS):
        slots = start + tl.arange(0, THREADS)
        inside = slots < listed.count // GROUP
        times = group_times(stream, tl.load(listed.runs + slots, inside, 0), attempt)
        scores = tl.load(masses + slots, inside, 0.0) / times
        winners = tl.where(scores > best, slots, winners)
        best = tl.maximum(best, scores)

    places = _first_best(best, winners) * GROUP + tl.arange(0, GROUP)
    weights = kept_weights(listed, places, scale, cut, end)
    _, tokens = read(listed, places)
    scores = tl.where(weights < least, 0.0, weights) / waiting_times(words_of(stream, tokens))
    return read(listed, _first_best(scores, places))


@triton.jit
def _filter_and_draw(row, scale, k, p, min_p, joint, row_mass, stream, scratch, GROUPS: tl.constexpr):
    """`scratch` holds the groups' maxima, which their masses then replace, and has room for the list of groups."""
    groups = Entries(Row(scratch, 1, GROUPS), None, 1, GROUPS, tl.arange(0, THREADS))
    bound = scale.floor + 1
    if k < GROUPS:
        # A looser bound takes fewer passes to find, and only lengthens the list.
        bound, _reaching, _exceeding = bisect(groups, k, tl.minimum(k, GROUPS - k) // 4, bound, scale.top)
    numbers = (scratch + GROUPS).to(tl.pointer_type(tl.int32))
    listed = Entries(row, numbers, GROUP, collect(groups, bound, numbers, GROUPS) * GROUP, tl.arange(0, TILE))
    cut, end = top_k_cut(listed, k, bound, scale.top)
    least = tl.where(min_p > 1, 1.0, min_p) * weights_of(scale.top, scale)
    top_k_mass = _store_masses(listed, scale, cut, end, least, scratch)
    nucleus = p * tl.where(joint, row_mass, top_k_mass)

    # Top-p needs no cut of its own: a winner outside the nucleus rules out itself and all that is no likelier.
    token, attempt, is_outside = tl.cast(0, tl.int32), tl.cast(0, tl.int32), scale.top > scale.floor
    while is_outside:
        cut, token = _race(listed, scale, cut, end, least, scratch, stream, attempt)
        end, attempt = tl.zeros_like(end), attempt + 1
        is_outside = (cut < scale.top) & ~(p >= 1)
        if is_outside:
            is_outside = ~(_store_masses(listed, scale, cut, end, least, scratch) < nucleus)
    return token, cut


@triton.jit
def sample(
    logits,
    indices,
    from_probs,
    mask,
    temperature,
    temperatures,
    top_k,
    top_ks,
    top_p,
    top_ps,
    min_p,
    min_ps,
    joint,
    seed,
    seeds,
    offset,
    offsets,
    out,
    valid,
    logprobs,
    scratch,
    first_draw,
    errors,
    GROUPS: tl.constexpr,
):
    VOCABULARY: tl.constexpr = logits.shape[1]
    index, draws = first_draw + tl.program_id(0), out.shape[0]
    own_scratch = scratch.ptr + tl.program_id(0).to(tl.int64) * 2 * GROUPS
    wait_for_inputs()
    source = index if indices is None else tl.load(at(indices, (index,)))
    is_bad = (source < 0) | (source >= logits.shape[0])
    report(errors, "indices", is_bad)
    token, is_valid, logprob = tl.cast(0, tl.int32), tl.cast(0, tl.int1), tl.cast(float("nan"), tl.float32)
    if not is_bad:
        t = tl.cast(setting(temperature, temperatures, index, source, draws), tl.float32)
        k = tl.where(t > 0, usable_k(setting(top_k, top_ks, index, source, draws), VOCABULARY), 1)
        p = tl.cast(setting(top_p, top_ps, index, source, draws), tl.float32)
        m = tl.cast(setting(min_p, min_ps, index, source, draws), tl.float32)
        stream = stream_of(seed, seeds, offset, offsets, index, draws)

        if mask is None:
            row = Row(at(logits, (source,)), logits.stride[1], VOCABULARY)
        else:
            row = Row(at(logits, (source,)), logits.stride[1], VOCABULARY, at(mask, (source,)), mask.stride[1])
        every = Entries(row, None, 1, VOCABULARY, tl.arange(0, TILE))
        scale = scale_of(_store_maxima(every, own_scratch), tl.cast(from_probs, tl.int1), 1 / tl.where(t > 0, t, 1.0))
        is_valid, is_joint = scale.top > scale.floor, tl.cast(joint, tl.int1)
        if is_valid:
            row_mass = tl.cast(0, tl.float32)
            if is_joint | (logprobs is not None):
                row_mass = kept_mass(every, scale, DEAD, 0)
            token, key = _filter_and_draw(row, scale, k, p, m, is_joint, row_mass, stream, own_scratch, GROUPS)
            logprob = tl.log(weights_of(key, scale) / row_mass)
    tl.store(at(out, (index,)), token)
    if valid is not None:
        tl.store(at(valid, (index,)), is_valid)
    if logprobs is not None:
        tl.store(at(logprobs, (index,)), logprob)
