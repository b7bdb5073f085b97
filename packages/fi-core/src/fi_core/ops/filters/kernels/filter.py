"""One program for each row finds the row's cut and the weight above it, and then writes the row."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from fi_core.ops.sampling.kernels.noise import setting
from fi_core.ops.sampling.kernels.select import BEYOND, DEAD, THREADS, Entries, Row, read, stages, top_k_cut
from fi_core.ops.sampling.kernels.weights import is_kept, kept_mass, kept_weights, scale_of, usable_k

TILE = tl.constexpr(8 * THREADS)


@triton.jit
def _largest_key(every):
    tops = tl.full((TILE,), DEAD, tl.int32)
    for start in tl.range(0, every.count, TILE, num_stages=stages(TILE)):
        keys, _ = read(every, start + every.lanes)
        tops = tl.maximum(tops, keys)
    return tl.max(tops)


@triton.jit
def _top_p_cut(every, scale, p):
    """The least key of a probability whose strictly larger ones weigh less than `p` of the row, or else the top."""
    nucleus = p * kept_mass(every, scale, DEAD, 0)
    low, high = tl.cast(0, tl.int32), scale.top
    while low < high:
        middle = low + (high - low) // 2
        if kept_mass(every, scale, middle, 0) < nucleus:
            high = middle
        else:
            low = middle + 1
    return low


@triton.jit
def filter_rows(scores, temperature, temperatures, top_k, top_ks, top_p, top_ps, out, FORM: tl.constexpr):
    VOCABULARY: tl.constexpr = scores.shape[1]
    row, rows = tl.program_id(0), scores.shape[0]
    every = Entries(Row(at(scores, (row,)), scores.stride[1], VOCABULARY), None, 1, VOCABULARY, tl.arange(0, TILE))
    wait_for_inputs()
    t = tl.cast(setting(temperature, temperatures, row, row, rows), tl.float32)
    scale = scale_of(_largest_key(every), FORM == "renorm", 1 / tl.where(t > 0, t, float("inf")))
    cut, end = scale.floor + 1, tl.cast(BEYOND, tl.int32)
    if FORM != "softmax":
        cut, end = top_k_cut(every, usable_k(setting(top_k, top_ks, row, row, rows), VOCABULARY), cut, scale.top)
    if FORM == "renorm":
        p = tl.cast(setting(top_p, top_ps, row, row, rows), tl.float32)
        if not p >= 1:
            cut = _top_p_cut(every, scale, p)
    if FORM != "mask":
        mass = kept_mass(every, scale, cut, end)
        inverse_mass = 1 / tl.where(mass > 0, mass, 1.0)

    for start in tl.range(0, VOCABULARY, TILE, num_stages=stages(TILE)):
        columns = start + every.lanes
        if FORM == "mask":
            keys, _ = read(every, columns)
            values = tl.load(at(scores, (row, columns)), columns < VOCABULARY)  # keys lose the sign of a zero
            values = tl.where(is_kept(keys, columns, cut, end), values, float("-inf"))
        else:
            values = kept_weights(every, columns, scale, cut, end) * inverse_mass
        tl.store(at(out, (row, columns)), values, columns < VOCABULARY)
