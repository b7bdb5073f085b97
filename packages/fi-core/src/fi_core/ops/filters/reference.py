import math

import torch
from torch import Tensor

from fi_core.ops.sampling.reference import in_top_k, live_scores, setting_column, weights_of


def in_top_p(weights: Tensor, p: Tensor) -> Tensor:
    """The largest weights of each row, and those whose strictly larger ones sum to less than `p` of the row."""
    ordered = weights.sort(descending=True).values
    sums = ordered.cumsum(1)
    runners_up = (sums[:, :-1] < p * sums[:, -1:]).sum(1, keepdim=True)
    return (weights >= ordered.gather(1, runners_up)) | (p >= 1)


def filter_rows(
    scores: Tensor,
    form: str,
    temperature: float,
    temperatures: Tensor | None,
    top_k: int,
    top_ks: Tensor | None,
    top_p: float,
    top_ps: Tensor | None,
) -> Tensor:
    has_top_k = form == "mask" or top_k > 0 or top_ks is not None
    dtype = scores.dtype if has_top_k else torch.float32
    if not len(scores):
        return scores.to(dtype)
    rows, x = torch.arange(len(scores), device=scores.device), live_scores(scores, form == "renorm")
    if has_top_k:
        x = x.where(in_top_k(x, setting_column(top_k, top_ks, torch.int64, rows)), -math.inf)
    if form == "mask":
        return x.to(dtype)

    t = setting_column(temperature, temperatures, torch.float32, rows)
    weights = weights_of(x, form == "renorm", t.where(t > 0, math.inf))
    if top_p < 1 or top_ps is not None:
        weights = weights * in_top_p(weights, setting_column(top_p, top_ps, torch.float32, rows))
    return (weights / weights.sum(1, keepdim=True)).nan_to_num(0).to(dtype)
