"""Acceptance. A block is short, so each position is ranked by comparing it with every other, and nothing is sorted."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.ops.sampling.kernels.select import key_of

_UNMASKED = tl.constexpr(-(2**63))


class Contenders(NamedTuple):
    """Some positions of a block."""

    keys: Any  # all different; larger ones are accepted first
    scores: Any  # the confidence, or minus the entropy; -inf for a position that failed
    is_masked: Any


@triton.jit
def safe_token(mask_id):
    return (mask_id == 0).to(tl.int32)


@triton.jit
def contenders(positions, is_masked, is_mask, confidence, entropy, BY_ENTROPY: tl.constexpr):
    scores = -entropy if BY_ENTROPY else confidence
    scores = tl.where((scores == scores) & ~is_mask, scores, float("-inf"))
    keys = (key_of(scores).to(tl.int64) << 32) | (2**31 - 1 - positions).to(tl.int64)
    return Contenders(tl.where(is_masked, keys, _UNMASKED), scores, is_masked)


@triton.jit
def standing(these, rivals, AXIS: tl.constexpr):
    """For each of `these`, how many `rivals` come no later, and the sum of their scores.

    The rivals lie along `AXIS`, which callers choose so that the sums do not cross warps.
    """
    is_no_later = tl.expand_dims(rivals.keys, 1 - AXIS) >= tl.expand_dims(these.keys, AXIS)
    scores = tl.where(is_no_later, tl.expand_dims(rivals.scores, 1 - AXIS), 0.0)
    return tl.sum(is_no_later.to(tl.int32), AXIS), tl.sum(scores, AXIS)


@triton.jit
def is_chosen(these, rank, total, at_least, limit, BY_ENTROPY: tl.constexpr):
    passes = (-total <= limit) & (these.scores > float("-inf")) if BY_ENTROPY else these.scores > limit
    return these.is_masked & ((rank <= at_least) | passes)


@triton.jit
def _read(inputs, mask_id, positions, BY_ENTROPY: tl.constexpr):
    place, is_inside = (tl.program_id(0), positions), positions < inputs[0].shape[1]
    tokens, candidates, confidence, entropy = [tl.load(at(tensor, place), is_inside, 0) for tensor in inputs]
    is_masked, is_mask = is_inside & (tokens == mask_id), candidates == mask_id
    candidates = tl.where(is_mask, safe_token(mask_id), candidates)
    return contenders(positions, is_masked, is_mask, confidence, entropy, BY_ENTROPY), candidates


@triton.jit
def accept(
    tokens,
    candidates,
    confidence,
    entropy,
    mask_id,
    at_least,
    limit,
    done,
    POSITIONS: tl.constexpr,
    BY_ENTROPY: tl.constexpr,
):
    """One program for each request. It finds the last key that is accepted before it changes any token."""
    inputs, block, steps = (tokens, candidates, confidence, entropy), tokens.shape[1], tl.arange(0, POSITIONS)
    wait_for_inputs()
    cuts = tl.full((POSITIONS,), 2**63 - 1, tl.int64)
    for start in range(0, block, POSITIONS):
        these, _these = _read(inputs, mask_id, start + steps, BY_ENTROPY)
        rank, total = tl.zeros((POSITIONS,), tl.int32), tl.zeros((POSITIONS,), tl.float32)
        for other in range(0, block, POSITIONS):
            rivals, _rivals = _read(inputs, mask_id, other + steps, BY_ENTROPY)
            count, scores = standing(these, rivals, 0)
            rank, total = rank + count, total + scores
        cuts = tl.where(is_chosen(these, rank, total, at_least, limit, BY_ENTROPY), tl.minimum(cuts, these.keys), cuts)

    cut, left = tl.min(cuts), tl.zeros((POSITIONS,), tl.int32)
    for start in range(0, block, POSITIONS):
        these, chosen = _read(inputs, mask_id, start + steps, BY_ENTROPY)
        tl.debug_barrier()  # several threads may read a token that one of them writes
        tl.store(at(tokens, (tl.program_id(0), start + steps)), chosen, these.keys >= cut)
        left |= (these.is_masked & (these.keys < cut)).to(tl.int32)
    tl.store(at(done, (tl.program_id(0),)), tl.max(left) == 0)
