"""Scores are shaped [DEPTH, TOKENS, LANES]: a thread's registers, the block's warps and a warp's lanes.

They are compared as 32-bit integers, of which a warp finds the largest in one instruction.
"""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs

INFINITY = tl.constexpr(float("inf"))
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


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
def _by_group(x, GROUP_LANES: tl.constexpr):
    return tl.reshape(x, (x.shape[0], x.shape[1] // GROUP_LANES, GROUP_LANES))


@triton.jit
def _to_each_lane(x, GROUP_LANES: tl.constexpr):
    """From [TOKENS, groups] to [1, TOKENS, LANES]."""
    x = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], GROUP_LANES))
    return tl.reshape(x, (x.shape[0], x.shape[1] * GROUP_LANES))[None, :, :]


@triton.jit
def _is_kept(scores, exists, group, GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_LANES: tl.constexpr):
    """Whether a lane's group is among the best, by the sum of its two best scores."""
    scores = tl.where(exists, _nan_as_highest(scores), -INFINITY)
    first = _to_each_lane(tl.max(_by_group(tl.max(scores, 0), GROUP_LANES), 2), GROUP_LANES)
    is_first = scores == first
    firsts = tl.sum(_by_group(tl.sum(is_first.to(tl.int32), 0), GROUP_LANES), 2)
    lower = tl.max(_by_group(tl.max(tl.where(is_first, -INFINITY, scores), 0), GROUP_LANES), 2)
    second = tl.where(_to_each_lane(firsts, GROUP_LANES) > 1, first, _to_each_lane(lower, GROUP_LANES))
    keys = tl.where(group < GROUPS, _keys(first + second), LOWEST)
    for _ in range(KEPT_GROUPS):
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

    everything = tl.load(at(logits, (tokens[None, :, None], experts)), exists, -INFINITY).to(tl.float32)
    scores = tl.sigmoid(everything) if BIASED else everything
    if bias is not None:
        scores += tl.load(at(bias, (experts + 0 * tokens[None, :, None],)), exists, 0.0).to(tl.float32)
    if GROUPS > 1:
        exists = exists & _is_kept(scores, exists, group, GROUPS, KEPT_GROUPS, GROUP_LANES)
    keys = tl.where(exists, _keys(scores), LOWEST)
    chosen = _select_short(keys, experts, slots, TOP_K) if SHORT else _select(keys, experts, slots, TOP_K)

    place, is_slot = (tokens[:, None], slots), slots < TOP_K
    chosen_logits = tl.load(at(logits, (tokens[:, None], chosen)), is_slot, -INFINITY).to(tl.float32)
    tl.store(at(ids, place), chosen, is_slot)
    if replay is not None:
        tl.store(at(replay, place), chosen, is_slot)
    tl.store(at(weights, place), _weigh(chosen_logits, everything, scale, FORMULA), is_slot)
