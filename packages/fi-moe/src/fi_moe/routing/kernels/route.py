"""Scores are shaped [DEPTH, TOKENS, LANES]: a thread's registers, the block's warps and a warp's lanes.

They are compared as 32-bit integers, of which a warp finds the largest in one instruction.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import wait_for_inputs

INFINITY = tl.constexpr(float("inf"))
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit
def _along_lanes(tensor, indices):
    """Pointers whose last axis Triton gives to lanes, and the one before to warps: it goes by their contiguity.

    That claim leads to no wide access, since the tensors promise no alignment.
    """
    offsets = 0
    for axis in tl.static_range(len(indices)):
        offsets += indices[axis].to(tl.int64) * tensor.stride[axis]
    return tl.max_contiguous(tensor.ptr + offsets, (1, 2, 4) if len(offsets.shape) == 3 else (2, 4))


@triton.jit
def _nan_as_highest(scores):
    return tl.where(scores < INFINITY, scores, INFINITY)


@triton.jit
def _keys(scores):
    """Integers in the order of the scores, all over LOWEST. They keep low bits that are zero, and -0 equals 0."""
    bits = _nan_as_highest(scores).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)


@triton.jit
def _best(keys, ids):
    """For each token, the lowest id that has its largest key."""
    top = tl.max(tl.max(keys, 0), 1)
    return tl.min(tl.min(tl.where(keys == top[None, :, None], ids, HIGHEST), 0), 1)


@triton.jit
def _select(keys, ids, slots, COUNT: tl.constexpr):
    chosen = tl.zeros((keys.shape[1], slots.shape[1]), tl.int32)
    for slot in range(COUNT):
        best = _best(keys, ids)
        chosen = tl.where(slots == slot, best[:, None], chosen)
        keys = tl.where(ids == best[None, :, None], LOWEST, keys)
    return chosen


@triton.jit
def _select_short(keys, ids, slots, COUNT: tl.constexpr):
    """For 16-bit scores. With its id in the low bits a key is unique, so a step is one reduction."""
    LAST_ID: tl.constexpr = keys.shape[0] * keys.shape[2] - 1
    keys = (keys + (LAST_ID - ids)).to(tl.uint32, bitcast=True)
    chosen = tl.zeros((keys.shape[1], slots.shape[1]), tl.uint32)
    last = tl.full((keys.shape[1],), HIGHEST, tl.uint32)
    for slot in range(COUNT):
        last += tl.max(tl.max(keys - last[None, :, None], 0), 1)  # the next key down wraps round to the top
        chosen = tl.where(slots == slot, last[:, None], chosen)
    return LAST_ID - (chosen & LAST_ID).to(tl.int32)


@triton.jit
def _group_scores(scores, GROUP_LANES: tl.constexpr):
    """The sum of a group's two best scores, in each of its lanes."""
    first = tl.max(scores, 0)
    is_first = scores == first[None, :, :]
    second = tl.where(tl.sum(is_first.to(tl.int32), 0) > 1, first, tl.max(tl.where(is_first, -INFINITY, scores), 0))
    lanes = tl.broadcast_to(tl.arange(0, first.shape[1])[None, :], first.shape)
    for bit in tl.static_range(5):
        if 1 << bit < GROUP_LANES:
            other_first, other_second = tl.gather(first, lanes ^ 1 << bit, 1), tl.gather(second, lanes ^ 1 << bit, 1)
            second = tl.maximum(tl.minimum(first, other_first), tl.maximum(second, other_second))
            first = tl.maximum(first, other_first)
    return (first + second)[None, :, :]


@triton.jit
def _is_kept(scores, group, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_LANES: tl.constexpr):
    """Whether a lane's group is among the best."""
    keys = tl.where(group < GROUPS, _keys(_group_scores(scores, GROUP_LANES)), LOWEST)
    for _ in tl.static_range(KEPT_GROUPS):
        keys = tl.where(group == _best(keys, group)[None, :, None], LOWEST, keys)
    return keys == LOWEST


@triton.jit
def _weigh(chosen, everything, scale, FORMULA: tl.constexpr):
    """From the chosen logits. `everything` has all the logits. Both are padded with -inf."""
    weights = chosen
    if FORMULA == "softmax" or FORMULA == "softmax_of_all":
        top = tl.max(chosen, 1)
        weights = tl.exp(chosen - top[:, None])
        terms = weights if FORMULA == "softmax" else tl.sum(tl.exp(everything - top[None, :, None]), 0)
        weights /= tl.sum(terms, 1)[:, None]
    elif FORMULA != "logit":
        weights = tl.sigmoid(chosen)
        if FORMULA == "sigmoid_share":
            weights = weights / (tl.sum(weights, 1)[:, None] + 1e-20) * scale
    return weights


@triton.jit
def route(
    logits, bias, ids, weights, replay, scale, FORMULA: tl.constexpr, BIASED: tl.constexpr, SHORT: tl.constexpr,
    GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr,
    GROUP_LANES: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Each group of experts lies in `GROUP_LANES` lanes of its own. `SHORT`: the scores have 16 bits."""
    TOP_K: tl.constexpr = ids.shape[1]
    GROUP_SIZE: tl.constexpr = logits.shape[1] // GROUPS
    # A warp past the end repeats the last token, so that no load needs to ask.
    tokens = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), logits.shape[0] - 1)
    lanes = tl.arange(0, LANES)[None, None, :]
    group, member = lanes // GROUP_LANES, tl.arange(0, DEPTH)[:, None, None] * GROUP_LANES + lanes % GROUP_LANES
    experts, exists = group * GROUP_SIZE + member, (group < GROUPS) & (member < GROUP_SIZE)
    slots = tl.arange(0, SLOTS)[None, :]
    wait_for_inputs()

    everything = tl.load(_along_lanes(logits, (tokens[None, :, None], experts)), exists, -INFINITY).to(tl.float32)
    scores = tl.sigmoid(everything) if BIASED else everything
    if bias is not None:
        zeros = tokens[None, :, None] >> 31  # which Triton cannot fold, so that this load is laid out as the last
        scores += tl.load(_along_lanes(bias, (experts + zeros,)), exists, 0.0).to(tl.float32)
    if GROUPS > 1:
        scores = tl.where(exists, _nan_as_highest(scores), -INFINITY)
        exists = exists & _is_kept(scores, group, GROUPS, KEPT_GROUPS, GROUP_LANES)
    keys = tl.where(exists, _keys(scores), LOWEST)
    chosen = _select_short(keys, experts, slots, TOP_K) if SHORT else _select(keys, experts, slots, TOP_K)

    place, is_slot = (tokens[:, None], slots), slots < TOP_K
    chosen_logits = tl.load(_along_lanes(logits, (tokens[:, None], chosen)), is_slot, -INFINITY).to(tl.float32)
    tl.store(_along_lanes(ids, place), chosen, is_slot)
    if replay is not None:
        tl.store(_along_lanes(replay, place), chosen, is_slot)
    tl.store(_along_lanes(weights, place), _weigh(chosen_logits, everything, scale, FORMULA), is_slot)
