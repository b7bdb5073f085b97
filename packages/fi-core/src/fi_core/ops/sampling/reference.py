import math

import torch
from torch import Tensor

GROUP = 256  # consecutive tokens that enter a draw's first race together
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


def token_times(
    seed: int, seeds: Tensor | None, offset: int, offsets: Tensor | None, draw: Tensor, token: Tensor
) -> Tensor:
    """Exponential variates. The token with the largest weight over its time is a draw in proportion to weight."""
    return -torch.log1p(-uniforms(seed, seeds, offset, offsets, draw, token))


def group_times(
    seed: int, seeds: Tensor | None, offset: int, offsets: Tensor | None, draw: Tensor, group: Tensor, attempt: int
) -> Tensor:
    """The same for groups of tokens, from numbers that no token has. Each attempt gets new ones."""
    number = 4 * (2**31 + attempt // 4 % 256 * 2**23 + group) + attempt % 4
    return token_times(seed, seeds, offset, offsets, draw, number)


def race(
    weights: Tensor, seed: int, seeds: Tensor | None, offset: int, offsets: Tensor | None, draws: Tensor, attempt: int
) -> Tensor:
    """A token for each of `draws`, in proportion to its row of `weights`: first a group, then one of its tokens."""
    groups = torch.nn.functional.pad(weights, (0, -weights.shape[1] % GROUP)).reshape(len(weights), -1, GROUP)
    scores = groups.sum(2)
    row, group = scores.nonzero(as_tuple=True)
    scores[row, group] /= group_times(seed, seeds, offset, offsets, draws[row], group, attempt)
    winners = scores.argmax(1)

    scores = groups[torch.arange(len(groups), device=groups.device), winners]
    row, place = scores.nonzero(as_tuple=True)
    scores[row, place] /= token_times(seed, seeds, offset, offsets, draws[row], winners[row] * GROUP + place)
    return winners * GROUP + scores.argmax(1)


def live_scores(scores: Tensor, are_probs: bool) -> Tensor:
    """In fp64, with `-inf` for each token that can never be drawn."""
    return scores.double().where(scores > (0 if are_probs else -math.inf), -math.inf)


def weights_of(x: Tensor, are_probs: bool, temperature: Tensor) -> Tensor:
    """Probabilities, up to a factor for each row, from `live_scores`. Tokens at `+inf` share everything."""
    top = x.amax(1, keepdim=True)
    if are_probs:
        weights = x.where(top < math.inf, x == top)
    else:
        weights = ((x - top) / temperature).exp().masked_fill((x == top) | (temperature == math.inf), 1)
    return weights.masked_fill(x == -math.inf, 0)


def in_top_k(x: Tensor, k: Tensor) -> Tensor:
    """Exactly `k` tokens of each row, where the lower index wins a tie. `k` is a column, and `x` has no NaN."""
    keeps_all = (k <= 0) | (k >= x.shape[1])
    k = k.masked_fill(keeps_all, 1)
    kth = x.topk(int(k.max())).values.gather(1, k - 1)
    larger, tied = x > kth, x == kth
    return keeps_all | larger | (tied & (tied.cumsum(1) <= k - larger.sum(1, keepdim=True)))


def setting_column(number: float, values: Tensor | None, dtype: torch.dtype, rows: Tensor) -> Tensor:
    """A setting's value for each of `rows`: `number`, unless there are `values` for each, for all, or by row."""
    values = rows.new_full((1,), number, dtype=dtype) if values is None else values.to(dtype)
    return (values.expand(len(rows)) if len(values) in (1, len(rows)) else values[rows])[:, None]


def refuse_nan(scores: Tensor, are_probs: bool = False) -> None:
    if not scores.is_meta and len(rows := scores.isnan().any(1).nonzero()):
        raise ValueError(f"{'probs' if are_probs else 'logits'} has NaN in row {int(rows[0])}, which check_nan forbids")


def sample(
    logits: Tensor,
    indices: Tensor | None,
    from_probs: bool,
    mask: Tensor | None,
    temperature: float,
    temperatures: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
    min_p: float,
    min_ps: Tensor | None,
    joint: bool,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    check_nan: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, whether each row had any to draw, and the tokens' log-probabilities before the filters."""
    if check_nan:
        refuse_nan(logits, from_probs)
    rows = torch.arange(len(logits), device=logits.device) if indices is None else indices
    if len(outside := rows[(rows < 0) | (rows >= len(logits))]):
        raise ValueError(f"indices holds {int(outside[0])}, but needs one of the {len(logits)} rows of logits")
    if not len(rows):
        return rows, rows.bool(), rows.float()

    x = live_scores(logits[rows], from_probs)
    if mask is not None:
        columns = torch.arange(x.shape[1], device=x.device)
        x = x.where((mask[rows][:, columns // 32] >> columns % 32) & 1 == 1, -math.inf)
    t = setting_column(temperature, temperatures, torch.float32, rows)
    weights = weights_of(x, from_probs, t.where(t > 0, 1))
    kept = weights * in_top_k(x, setting_column(top_k, top_ks, torch.int64, rows).where(t > 0, 1))
    p = setting_column(top_p, top_ps, torch.float32, rows)[:, 0]
    nucleus = (p * (weights if joint else kept).sum(1)).masked_fill(p >= 1, math.inf)
    least = setting_column(min_p, min_ps, torch.float32, rows).clamp(max=1) * weights.amax(1, keepdim=True).float()
    kept = kept.masked_fill(weights.float() < least, 0)

    # A winner outside the nucleus rules out itself and all that is no likelier, so top-p needs no sort.
    tokens, valid = torch.zeros_like(rows, dtype=torch.int64), weights.any(1)
    pending, attempt = valid.nonzero()[:, 0], 0
    while len(pending):
        tokens[pending] = race(kept[pending], seed, seeds, offset, offsets, pending, attempt)
        kept[pending] *= x[pending] > x[pending, tokens[pending], None]
        likelier = kept[pending].sum(1)
        pending, attempt = pending[(likelier > 0) & ~(likelier < nucleus[pending])], attempt + 1
    return tokens, valid, (weights.gather(1, tokens[:, None])[:, 0] / weights.sum(1)).log().float()
