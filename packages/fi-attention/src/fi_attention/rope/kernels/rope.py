import triton
import triton.language as tl

from fi_core.kernels.parts import at, report, wait_for_inputs


@triton.jit
def _features(tensor, token, heads, columns, END: tl.constexpr, HEAD_SIZE: tl.constexpr):
    """Pointers to these columns of these heads, and which of them exist and come before column `END`."""
    if len(tensor.shape) == 2:
        pointers, count = at(tensor, (token, heads * HEAD_SIZE + columns)), tensor.shape[1] // HEAD_SIZE
    else:
        pointers, count = at(tensor, (token, heads, columns)), tensor.shape[1]
    return pointers, (heads < count) & (columns < END)


@triton.jit
def _load(tensor, token, heads, columns, END: tl.constexpr, HEAD_SIZE: tl.constexpr):
    pointers, inside = _features(tensor, token, heads, columns, END, HEAD_SIZE)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _store(tensor, values, token, heads, columns, END: tl.constexpr, HEAD_SIZE: tl.constexpr):
    pointers, inside = _features(tensor, token, heads, columns, END, HEAD_SIZE)
    tl.store(pointers, values, inside)


@triton.jit
def _angles(positions, cos_sin_cache, token, errors, PAIRS: tl.constexpr):
    """A token's cosines and sines, which are NaN if its position is bad, and whether it is."""
    HALF: tl.constexpr = cos_sin_cache.shape[1] // 2
    pairs = tl.arange(0, PAIRS)[None, :]
    position = tl.load(at(positions, (token,)))
    is_bad = (position < 0) | (position >= cos_sin_cache.shape[0])
    inside = pairs < tl.where(is_bad, 0, HALF)
    cos = tl.load(at(cos_sin_cache, (position, pairs)), inside, float("nan"))
    sin = tl.load(at(cos_sin_cache, (position, pairs + HALF)), inside, float("nan"))
    report(errors, "positions", is_bad)
    return cos.to(tl.float32), sin.to(tl.float32), is_bad


@triton.jit
def _rotate(
    source,
    target,
    token,
    heads,
    positions,
    cos_sin_cache,
    errors,
    HEAD_SIZE: tl.constexpr,
    IS_NEOX: tl.constexpr,
    PAIRS: tl.constexpr,
):
    ROTARY: tl.constexpr = cos_sin_cache.shape[1]
    # The features are loaded before the angles, so that they arrive while the position is looked up.
    if IS_NEOX:
        columns = tl.arange(0, PAIRS)[None, :]
        x = _load(source, token, heads, columns, ROTARY // 2, HEAD_SIZE)
        y = _load(source, token, heads, columns + ROTARY // 2, ROTARY, HEAD_SIZE)
    else:
        columns = tl.arange(0, 2 * PAIRS)[None, :]
        x, y = _load(source, token, heads, columns, ROTARY, HEAD_SIZE).reshape(heads.shape[0], PAIRS, 2).split()
    cos, sin, is_bad = _angles(positions, cos_sin_cache, token, errors, PAIRS)
    x, y = x * cos - y * sin, y * cos + x * sin
    if IS_NEOX:
        _store(target, x, token, heads, columns, ROTARY // 2, HEAD_SIZE)
        _store(target, y, token, heads, columns + ROTARY // 2, ROTARY, HEAD_SIZE)
    else:
        _store(target, tl.interleave(x, y), token, heads, columns, ROTARY, HEAD_SIZE)

    if ROTARY < HEAD_SIZE:
        if is_bad | (source.ptr.to(tl.int64) != target.ptr.to(tl.int64)):  # in place, the rest is there already
            rest = tl.arange(0, triton.next_power_of_2(HEAD_SIZE - ROTARY))[None, :] + ROTARY
            unrotated = tl.where(is_bad, float("nan"), _load(source, token, heads, rest, HEAD_SIZE, HEAD_SIZE))
            _store(target, unrotated, token, heads, rest, HEAD_SIZE, HEAD_SIZE)


@triton.jit
def rope(
    query,
    key,
    positions,
    cos_sin_cache,
    query_out,
    key_out,
    errors,
    HEAD_SIZE: tl.constexpr,
    IS_NEOX: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    Q_TILES: tl.constexpr,
    K_TILES: tl.constexpr,
):
    """Each program rotates `HEADS` query heads or key heads of one token."""
    token, tile = tl.program_id(0) // (Q_TILES + K_TILES), tl.program_id(0) % (Q_TILES + K_TILES)
    heads = tl.where(tile < Q_TILES, tile, tile - Q_TILES) * HEADS + tl.arange(0, HEADS)[:, None]
    wait_for_inputs()
    if tile < Q_TILES:
        _rotate(query, query_out, token, heads, positions, cos_sin_cache, errors, HEAD_SIZE, IS_NEOX, PAIRS)
    else:
        _rotate(key, key_out, token, heads, positions, cos_sin_cache, errors, HEAD_SIZE, IS_NEOX, PAIRS)
