import math

import torch
from torch import Tensor

_WORD = 2**32 - 1


def philox(key: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> Tensor:
    """Philox 4x32-10: four random words, on a last axis, from a 64-bit key and four words. All are held in int64."""
    key_low, key_high = key & _WORD, key >> 32
    a, b, c, d = (word & _WORD for word in counter)
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((right >> 32) ^ b ^ key_low) & _WORD, right, ((left >> 32) ^ d ^ key_high) & _WORD, left
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return torch.stack([a, b, c, d], -1) & _WORD


def uniforms(
    seed: int, seeds: Tensor | None, offset: int, offsets: Tensor | None, draw: Tensor, number: Tensor
) -> Tensor:
    """Variate `number` of each `draw`, between 0 and 1. Draws that share a seed and an offset differ by their place."""

    def of_draw(shared: int, values: Tensor | None) -> Tensor:
        return torch.full_like(draw, shared) if values is None else values.long()[draw * (len(values) > 1)]

    place = draw * all(values is None or len(values) == 1 for values in (seeds, offsets))
    key, counter = of_draw(seed, seeds), of_draw(offset, offsets)
    words = philox(key, (number // 4, place, counter, counter >> 32)).gather(1, number[:, None] % 4)[:, 0]
    return (words.double() + 0.5) / 2**32


def _weights(logits: Tensor, top: Tensor) -> Tensor:
    """Probabilities over the largest. Tokens at `+inf` share everything."""
    return (logits.double() - top).exp().masked_fill(logits == top, 1).masked_fill(logits == -math.inf, 0)


def kept_tokens(logits: Tensor, k: Tensor, p: Tensor, joint: bool) -> Tensor:
    """Which tokens pass both filters. `k` and `p` are columns, and `logits` has no NaN."""
    k = k.where((k > 0) & (k < logits.shape[1]), logits.shape[1])
    best = logits.topk(int(k.max())).values
    kth = best.gather(1, k - 1)
    larger, tied = logits > kth, logits == kth
    in_top_k = larger | (tied & (tied.cumsum(1) <= k - larger.sum(1, keepdim=True)))

    weights = _weights(best, best[:, :1]) * (torch.arange(best.shape[1], device=k.device) < k)
    total = (_weights(logits, best[:, :1]) if joint else weights).sum(1, keepdim=True)
    runners_up = (weights.cumsum(1)[:, :-1] < p * total).sum(1, keepdim=True)
    return in_top_k & ((logits >= best.gather(1, runners_up)) | (p >= 1)) & (logits > -math.inf)


def refuse_nan(logits: Tensor) -> None:
    if not logits.is_meta and len(rows := logits.isnan().any(1).nonzero()):
        raise ValueError(f"logits has NaN in row {int(rows[0])}, which check_nan forbids")


def sample(
    logits: Tensor,
    indices: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
    joint: bool,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    check_nan: bool,
) -> Tensor:
    if check_nan:
        refuse_nan(logits)
    rows = torch.arange(len(logits), device=logits.device) if indices is None else indices
    if len(outside := rows[(rows < 0) | (rows >= len(logits))]):
        raise ValueError(f"indices holds {int(outside[0])}, but needs one of the {len(logits)} rows of logits")
    if not len(rows):
        return rows

    def for_each_draw(number: float, values: Tensor | None, dtype: torch.dtype) -> Tensor:
        values = logits.new_full((1,), number, dtype=dtype) if values is None else values.to(dtype)
        return values.expand(len(rows)) if len(values) in (1, len(rows)) else values[rows]

    x = logits[rows].float().nan_to_num(-math.inf, math.inf, -math.inf)
    k, p = for_each_draw(top_k, top_ks, torch.int64), for_each_draw(top_p, top_ps, torch.float32)
    draw, token = kept_tokens(x, k[:, None], p[:, None], joint).nonzero(as_tuple=True)

    # The token with the largest weight over an exponential variate is a draw in proportion to weight.
    times = -torch.log1p(-uniforms(seed, seeds, offset, offsets, draw, token))
    scores = _weights(x[draw, token], x.amax(1)[draw]) / times
    return torch.zeros_like(x).index_put_((draw, token), scores.float()).argmax(1)
