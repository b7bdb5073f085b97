"""The general kernel for a small batch of short prompts. Each block finds its own piece, and no keys are split."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels.general.attend import Tensors, attend_piece
from fi_attention.gqa.kernels.general.planner import Problem, Request, cut_piece, describe
from fi_attention.gqa.kernels.work import Keys, Rule, Scoring
from fi_core.kernels.parts import report, wait_for_inputs

LANES = tl.constexpr(32)  # one for each request, and one for the padding


@triton.jit
def _pick(record, is_own):
    """One lane of a record of vectors."""
    picked = ()
    for field in tl.static_range(len(record)):
        picked += (tl.sum(tl.where(is_own, record[field], 0)).to(record[field].dtype),)
    return picked


@triton.jit
def attend_directly(
    q, k, v, kv_indptr, page_ids, last_page_len, kv_lens, q_offsets, kv_offsets, mask_bits, mask_indptr, sinks,
    device_scale, device_out_scale, out, lse, q_indptr, errors, scale, out_scale, soft_cap, block, window, requests,
    GROUP: tl.constexpr, FANOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A block for each head and each tile that the batch could have. Each lane describes a request."""
    head, index, request = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    keys = Keys(k, kv_indptr, page_ids, last_page_len, kv_lens, errors)
    rule = Rule(block, window, q_offsets, kv_offsets, mask_bits, mask_indptr)
    problem = Problem(keys, q_indptr, requests, q.shape[0], rule, ROWS // GROUP, KEYS, 1)
    wait_for_inputs()
    found = describe(problem, request, False)
    all_failed = tl.max(found.bad_queries.to(tl.int32)) != 0
    if all_failed:
        report(errors, "q_indptr", all_failed)
        found = describe(problem, request, all_failed)
    later = tl.cumsum(found.tiles) - 1 - index  # than this block, so that a request's longest tile starts first
    is_own = (later >= 0) & (later < found.tiles)
    mine, tile = Request(*_pick(found, is_own)), tl.sum(tl.where(is_own, later, 0))
    if mine.q_len > 0:
        piece, sight = cut_piece(problem, mine, tile, 0, 1, 0)
        attend_piece(
            Tensors(q, None, keys, None, v, mask_bits, out, lse, None),
            Scoring(scale, out_scale, soft_cap, sinks, device_scale, device_out_scale),
            None, block, piece, sight, head, GROUP, FANOUT, ROWS, KEYS, False,
        )  # fmt: skip
