import math

import torch
from torch import Tensor


def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    peak = torch.cat([s, s.new_full((len(s), 1, s.shape[2]), -math.inf)], 1).amax(1)
    weights = (s - peak.masked_fill(peak == -math.inf, 0)[:, None]).exp2()
    total = weights.sum(1)
    values = (weights[..., None] * v.float().masked_fill(s[..., None] == -math.inf, 0)).sum(1)
    return (values / total.masked_fill(total == 0, 1)[..., None]).to(v.dtype), peak + total.log2()


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    new_v, new_s = merge_state(v, s, v_other, s_other)
    return (new_v, new_s) if mask is None else (new_v.where(mask[:, None, None], v), new_s.where(mask[:, None], s))
