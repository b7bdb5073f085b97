"""The kernel behind every form of RoPE. An absent argument compiles away, and so does the work on it."""

import triton
import triton.language as tl

from fi_attention.rope.kernels.angles import Angles, Frequencies, cos_sin, load_position
from fi_attention.rope.kernels.heads import Pages, Stream, columns_of, load, locate, store
from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def _halves(values):
    return values.reshape(values.shape[0], values.shape[1] // 2, 2).split()


@triton.jit
def _weights(stream, is_token, weight_offset, START: tl.constexpr, COUNT: tl.constexpr):
    """Loaded for each row, which gives them the layout of the features."""
    columns, inside = columns_of(START, COUNT)
    return tl.load(at(stream.norm_weight, (columns,)), is_token & inside, 0.0).to(tl.float32) + weight_offset


@triton.jit
def _rotate(stream, angles, pages, norm, token, head, is_token, errors, IS_NEOX: tl.constexpr, POSITIONS: tl.constexpr):
    ROTARY: tl.constexpr = stream.ROTARY
    HALF: tl.constexpr = ROTARY // 2
    REST: tl.constexpr = stream.SIZE - ROTARY
    HAS_NORM: tl.constexpr = stream.norm_weight is not None

    # Every load comes before the first store, so that all of them are in flight together.
    if IS_NEOX:
        x, y = load(stream, token, head, is_token, 0, HALF), load(stream, token, head, is_token, HALF, HALF)
    else:
        x, y = _halves(load(stream, token, head, is_token, 0, ROTARY))
    if REST > 0:
        moves_rest = is_token
        if not HAS_NORM and stream.scale is None:  # in place, the rest is there already
            is_in_place = stream.source.ptr.to(tl.int64) == stream.out.ptr.to(tl.int64)
            moves_rest &= head < tl.where(is_in_place, 0, 2**30)
        rest = load(stream, token, head, moves_rest, ROTARY, REST)
    position = load_position(angles, token, is_token, stream.source.shape[0])
    if HAS_NORM:
        eps, weight_offset = norm
        if IS_NEOX:
            x_weight = _weights(stream, is_token, weight_offset, 0, HALF)
            y_weight = _weights(stream, is_token, weight_offset, HALF, HALF)
        else:
            x_weight, y_weight = _halves(_weights(stream, is_token, weight_offset, 0, ROTARY))
        if REST > 0:
            rest_weight = _weights(stream, is_token, weight_offset, ROTARY, REST)
    cos, sin, is_bad = cos_sin(angles, position, HALF)
    slot = locate(stream, pages, token, is_token, errors)

    if HAS_NORM:
        squares = tl.sum(x * x + y * y, 1, keep_dims=True)
        if REST > 0:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        factor = tl.rsqrt(squares * (1 / stream.SIZE) + eps)
        x, y = x * factor * x_weight, y * factor * y_weight
        if REST > 0:
            rest = rest * factor * rest_weight
    x, y = x * cos - y * sin, y * cos + x * sin

    if IS_NEOX:
        store(stream, x, token, head, is_token, slot, 0, HALF)
        store(stream, y, token, head, is_token, slot, HALF, HALF)
    else:
        store(stream, tl.interleave(x, y), token, head, is_token, slot, 0, ROTARY)
    is_bad &= is_token
    if REST > 0:
        store(stream, tl.where(is_bad, float("nan"), rest), token, head, moves_rest | is_bad, slot, ROTARY, REST)
    if angles.table is not None:
        report(errors, POSITIONS, is_bad)


@triton.jit
def _convert(stream, pages, token, head, is_token, errors):
    values = load(stream, token, head, is_token, 0, stream.SIZE)
    store(stream, values, token, head, is_token, locate(stream, pages, token, is_token, errors), 0, stream.SIZE)


@triton.jit
def _run(
    streams, angles, pages, norm, tile, first_token, tokens, errors, IS_NEOX: tl.constexpr, POSITIONS: tl.constexpr
):
    """Work on the `tile`-th tile of these tokens, where each stream's tiles follow those of the one before."""
    for i in tl.static_range(5):  # Triton 3.6 cannot take the `len` of a tuple that holds None
        if streams[i].source is not None:
            tile = _run_stream(streams[i], angles, pages, norm, tile, first_token, tokens, errors, IS_NEOX, POSITIONS)


@triton.jit
def _run_stream(
    stream, angles, pages, norm, tile, first_token, tokens, errors, IS_NEOX: tl.constexpr, POSITIONS: tl.constexpr
):
    HEADS: tl.constexpr = stream.source.shape[1] // (1 if len(stream.source.shape) == 3 else stream.SIZE)
    tiles = tl.cdiv(tokens * HEADS, stream.ROWS)
    if HEADS > 0 and (tile >= 0) & (tile < tiles):
        row = (tile * stream.ROWS + tl.arange(0, stream.ROWS)[:, None]).to(tl.uint32)
        token, head = first_token + (row // HEADS).to(tl.int32), (row % HEADS).to(tl.int32)
        is_token = row.to(tl.int32) < tokens * HEADS
        wait_for_inputs()
        if stream.ROTARY > 0:
            _rotate(stream, angles, pages, norm, token, head, is_token, errors, IS_NEOX, POSITIONS)
        else:
            _convert(stream, pages, token, head, is_token, errors)
    return tile - tiles


@triton.jit
def rope(
    query,
    key,
    query_nope,
    key_nope,
    value,
    query_out,
    key_out,
    query_nope_out,
    key_nope_out,
    key_cache,
    key_nope_cache,
    value_cache,
    table,
    query_weight,
    key_weight,
    positions,
    indptr,
    slots,
    batch_indices,
    cache_positions,
    kv_indices,
    kv_indptr,
    query_scale,
    key_scale,
    value_scale,
    eps,
    weight_offset,
    ratio,
    base,
    gain,
    slope,
    bias,
    errors,
    IS_NEOX: tl.constexpr,
    POSITIONS: tl.constexpr,
    ROTARY: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    NOPE_SIZE: tl.constexpr,
    NOPE_ROWS: tl.constexpr,
    NOPE_COLUMN: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_ROWS: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    GROUP_TILES: tl.constexpr,
):
    """Each program takes one tile of heads from one input. `POSITIONS` is the name under which bad ones are reported.

    Tiles run across tokens, so that they are full for any number of heads. The inputs take turns in groups of tokens,
    so that a token's row of the table is still in L2 when it is needed again.
    """
    first_token = tl.program_id(0) // GROUP_TILES * GROUP_TOKENS
    _run(
        (
            Stream(key, key_out, key_cache, key_weight, key_scale, ROTARY, ROWS, SIZE, 0),
            Stream(query, query_out, None, query_weight, query_scale, ROTARY, ROWS, SIZE, 0),
            Stream(value, None, value_cache, None, value_scale, 0, VALUE_ROWS, VALUE_SIZE, 0),
            Stream(key_nope, key_nope_out, key_nope_cache, None, key_scale, 0, NOPE_ROWS, NOPE_SIZE, NOPE_COLUMN),
            Stream(query_nope, query_nope_out, None, None, query_scale, 0, NOPE_ROWS, NOPE_SIZE, 0),
        ),
        Angles(positions, indptr, table, Frequencies(ratio, base, gain, slope, bias)),
        Pages(slots, batch_indices, cache_positions, kv_indices, kv_indptr),
        (eps, weight_offset),
        tl.program_id(0) % GROUP_TILES,
        first_token,
        tl.minimum(query.shape[0] - first_token, GROUP_TOKENS),
        errors,
        IS_NEOX,
        POSITIONS,
    )
