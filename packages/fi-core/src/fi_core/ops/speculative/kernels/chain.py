"""Chain verification in two launches, which read one target row and at most one draft row of each request.

In `judge`, each program of a request repeats its few acceptance tests, and then sums its piece of the rows at the first
rejection, by groups of tokens. In `redraw`, the groups race, and then the tokens of the winner.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs
from fi_core.ops.sampling.kernels.noise import group_times, stream_of, waiting_times, words_of


@triton.jit
def _positive(values):
    """With 0 for NaN too."""
    return tl.where(values > 0, values.to(tl.float32), 0.0)


@triton.jit
def _weights(draft_probs, target_probs, request, position, tokens, is_rejected):
    """The target's probabilities and, after a rejection, what they exceed the draft's by."""
    inside = tokens < target_probs.shape[2]
    target = tl.load(at(target_probs, (request, position, tokens)), inside, 0.0)
    draft = tl.load(at(draft_probs, (request, position, tokens)), tokens < draft_probs.shape[2] * is_rejected, 0.0)
    return _positive(target), tl.where(is_rejected, _positive(_positive(target) - _positive(draft)), 0.0)


@triton.jit
def _masses_at(masses, request, groups, GROUPS: tl.constexpr):
    """Where the groups' sums of both `_weights` lie."""
    of_target = at(masses, (request.to(tl.int64) * (2 * GROUPS) + groups,))
    return of_target, of_target + GROUPS


@triton.jit
def _count(counter, before, request, amount):
    if before is not None:
        amount += tl.load(at(before, (request,)))
    tl.store(at(counter, (request,)), amount)


@triton.jit
def judge(
    draft_probs,
    draft_token_ids,
    target_probs,
    accepted_before,
    emitted_before,
    seed,
    seeds,
    offset,
    offsets,
    tokens,
    accepted,
    emitted,
    masses,
    errors,
    POSITIONS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    PIECES: tl.constexpr,
):
    request, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    positions, drafts = tl.arange(0, POSITIONS), draft_probs.shape[1]
    wait_for_inputs()
    ids = tl.load(at(draft_token_ids, (request, positions)), positions < drafts, -1)
    stream = stream_of(seed, seeds, offset, offsets, request, tokens.shape[0])
    is_token = (ids >= 0) & (ids < target_probs.shape[2])
    draft = tl.load(at(draft_probs, (request, positions, ids)), is_token, 1.0).to(tl.float32)
    target = tl.load(at(target_probs, (request, positions, ids)), is_token, 1.0).to(tl.float32)
    passes = is_token & (group_times(stream, positions, 1) > tl.log(draft) - tl.log(target))
    # The low bit is set if that position has no token, and so no draft to take from the target.
    verdict = tl.min(tl.where(passes, 2 * POSITIONS, 2 * positions + (~is_token).to(tl.int32)))
    kept, is_rejected = verdict // 2, verdict % 2 == 0

    groups = piece * (GROUPS // PIECES) + tl.arange(0, GROUPS // PIECES)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    whole, excess = _weights(draft_probs, target_probs, request, kept, columns, is_rejected)
    of_target, of_excess = _masses_at(masses, request, groups, GROUPS)
    tl.store(of_target, tl.sum(whole, 1))
    tl.store(of_excess, tl.sum(excess, 1))

    if piece == 0:
        report(errors, "draft_token_ids", (positions < drafts) & ~is_token)
        tl.store(at(tokens, (request, positions)), tl.where(positions < kept, ids, -1), positions <= drafts)
        _count(accepted, accepted_before, request, tl.sum(passes.to(tl.int32)))
        _count(emitted, emitted_before, request, kept)


@triton.jit
def redraw(
    draft_probs,
    target_probs,
    seed,
    seeds,
    offset,
    offsets,
    tokens,
    masses,
    POSITIONS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
):
    request, positions, groups = tl.program_id(0), tl.arange(0, POSITIONS), tl.arange(0, LANES)
    wait_for_inputs()
    of_target, of_excess = _masses_at(masses, request, groups, GROUPS)
    whole_masses, excess_masses = tl.load(of_target, groups < GROUPS, 0.0), tl.load(of_excess, groups < GROUPS, 0.0)
    kept_ids = tl.load(at(tokens, (request, positions)), positions < tokens.shape[1], -1)
    stream = stream_of(seed, seeds, offset, offsets, request, tokens.shape[0])

    kept, has_excess = tl.sum((kept_ids >= 0).to(tl.int32)), tl.max(excess_masses) > 0
    group = tl.argmax(tl.where(has_excess, excess_masses, whole_masses) / group_times(stream, groups, 0), 0)
    columns = group * GROUP + tl.arange(0, GROUP)
    whole, excess = _weights(draft_probs, target_probs, request, kept, columns, has_excess)
    place = tl.argmax(tl.where(has_excess, excess, whole) / waiting_times(words_of(stream, columns)), 0)
    tl.debug_barrier()  # every thread has counted the kept tokens
    tl.store(at(tokens, (request, kept)), group * GROUP + place)
