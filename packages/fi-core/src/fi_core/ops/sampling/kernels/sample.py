"""Sampling in two launches.

`summarise` reads the logits once, across the whole GPU, and keeps the maximum of each group of neighbouring tokens.
In `draw`, one program for each result finds a bound that about k of those maxima reach. The top k tokens reach it too
and lie in those groups, so it reads only them again, for a shortlist. Where k exceeds the groups, or ties overflow the
shortlist, the same filters run over the whole row.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs
from fi_core.ops.sampling.kernels.noise import setting, stream_of, waiting_times, words_from, words_of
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


@triton.jit
def _weights(values, top):
    """Probabilities over the largest. Tokens at `+inf` share everything."""
    return tl.where(values == top, 1.0, tl.exp(values - top))


@triton.jit
def summarise(logits, maxima, masses, GROUP: tl.constexpr, GROUPS: tl.constexpr):
    PIECES: tl.constexpr = maxima.shape[1] // GROUPS
    row = tl.program_id(0) // PIECES
    groups = tl.program_id(0) % PIECES * GROUPS + tl.arange(0, GROUPS)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    wait_for_inputs()
    values = tl.load(at(logits, (row, tokens)), tokens < logits.shape[1], float("-inf")).to(tl.float32)
    values = tl.where(values == values, values, float("-inf"))
    largest = tl.max(values, 1)
    tl.store(at(maxima, (row, groups)), largest)
    if masses is not None:
        tl.store(at(masses, (row, groups)), tl.sum(_weights(values, largest[:, None]), 1))


@triton.jit
def _kept_weights(entries, places, top, cut, end):
    """The weights of the entries above `cut`, or at it before `end`, with 0 for the others; and their tokens."""
    keys, tokens = read(entries, places)
    is_kept = (keys > cut) | ((keys == cut) & (places < end))
    return tl.where(is_kept, _weights(value_of(keys), value_of(top)), 0.0), tokens


@triton.jit
def _mass(entries, top, cut, end):
    LANES: tl.constexpr = entries.lanes.shape[0]
    mass = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, entries.count, LANES, num_stages=stages(LANES)):
        weights, _ = _kept_weights(entries, start + entries.lanes, top, cut, end)
        mass += weights
    return tl.sum(mass)


@triton.jit
def _race(entries, top, cut, end, stream):
    """The place of the kept entry with the largest weight over waiting time: a draw in proportion to weight."""
    LANES: tl.constexpr = entries.lanes.shape[0]
    best, winners = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
    for start in tl.range(0, entries.count, LANES, num_stages=stages(LANES)):
        weights, tokens = _kept_weights(entries, start + entries.lanes, top, cut, end)
        if entries.runs is None:
            words = words_from(stream, start, LANES)
        else:
            words = words_of(stream, tokens)
        scores = weights / waiting_times(words)
        winners = tl.where(scores > best, start + entries.lanes, winners)
        best = tl.maximum(best, scores)
    return tl.min(tl.where(best == tl.max(best), winners, BEYOND))


@triton.jit
def _filter_and_draw(entries, k, p, bound, top, row_mass, stream):
    """Top-p needs no cut of its own. A winner outside the nucleus rules out itself and all that is no likelier, and
    the race is run again with the same times, so the first winner inside is the winner of the nucleus.
    """
    cut, end = top_k_cut(entries, k, bound, top)
    total = 0.0
    if row_mass is not None:
        total = row_mass
    elif p < 1:
        total = _mass(entries, top, cut, end)
    token, is_outside = tl.cast(0, tl.int32), top > DEAD
    while is_outside:
        cut, token = read(entries, _race(entries, top, cut, end, stream))
        end = tl.zeros_like(end)
        is_outside = (cut < top) & ~(p >= 1)
        if is_outside:
            is_outside = ~(_mass(entries, top, cut, end) < p * total)
    return token


@triton.jit
def _draw_from_row(logits, maxima, masses, row, k, p, stream, scratch, GROUP: tl.constexpr, MOST_GROUPS: tl.constexpr):
    VOCABULARY: tl.constexpr = logits.shape[1]
    GROUPS: tl.constexpr = (VOCABULARY + GROUP - 1) // GROUP
    CAPACITY: tl.constexpr = scratch.shape[1] - MOST_GROUPS
    k = tl.where((k > 0) & (k < VOCABULARY), k, VOCABULARY).to(tl.int32)
    tokens = Row(at(logits, (row,)), logits.stride[1], VOCABULARY)
    groups = Entries(Row(at(maxima, (row,)), 1, GROUPS), None, 1, maxima.shape[1], tl.arange(0, MOST_GROUPS))

    group_keys, _ = read(groups, groups.lanes)
    top = tl.max(group_keys)
    row_mass = None
    if masses is not None:
        group_masses = tl.load(at(masses, (row, groups.lanes)), groups.lanes < masses.shape[1], 0.0)
        row_mass = tl.sum(group_masses * _weights(value_of(group_keys), value_of(top)))

    listed_groups, shortlist = at(scratch, (tl.program_id(0), 0)), at(scratch, (tl.program_id(0), MOST_GROUPS))
    bound, listed = tl.cast(DEAD, tl.int32), tl.cast(BEYOND, tl.int32)
    if k <= GROUPS:
        # A looser bound takes fewer passes to find, and only lengthens the shortlist.
        bound, _reaching, _exceeding = bisect(groups, k, tl.minimum(k, GROUPS - k) // 4, bound, top)
        bound = tl.maximum(bound, DEAD + 1)
        count = collect(groups, bound, listed_groups, MOST_GROUPS) * GROUP
        listed = collect(
            Entries(tokens, listed_groups, GROUP, count, tl.arange(0, 16 * THREADS)), bound, shortlist, CAPACITY
        )
    if listed <= CAPACITY:
        few = Entries(tokens, shortlist, 1, listed, tl.arange(0, THREADS))
        token = _filter_and_draw(few, k, p, bound, top, row_mass, stream)
    else:
        every = Entries(tokens, None, 1, VOCABULARY, tl.arange(0, 8 * THREADS))
        token = _filter_and_draw(every, k, p, bound, top, row_mass, stream)
    return token


@triton.jit
def draw(
    logits,
    maxima,
    masses,
    indices,
    top_k,
    top_ks,
    top_p,
    top_ps,
    seed,
    seeds,
    offset,
    offsets,
    scratch,
    out,
    first_draw,
    errors,
    GROUP: tl.constexpr,
    MOST_GROUPS: tl.constexpr,
):
    index, draws = first_draw + tl.program_id(0), out.shape[0]
    wait_for_inputs()
    row = index if indices is None else tl.load(at(indices, (index,)))
    is_bad = (row < 0) | (row >= logits.shape[0])
    report(errors, "indices", is_bad)
    token = tl.cast(0, tl.int32)
    if not is_bad:
        k = setting(top_k, top_ks, index, row, draws)
        p = tl.cast(setting(top_p, top_ps, index, row, draws), tl.float32)
        stream = stream_of(seed, seeds, offset, offsets, index, draws)
        token = _draw_from_row(logits, maxima, masses, row, k, p, stream, scratch, GROUP, MOST_GROUPS)
    tl.store(at(out, (index,)), token)
