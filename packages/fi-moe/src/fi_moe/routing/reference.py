import torch

BIASED = ("deepseek_v3", "minimax2")  # they select by sigmoid plus bias, and have a scale


def formula_of(method: str, normalize: bool) -> str:
    """How a method weighs the experts that it selected."""
    if method in ("softmax", "top_k"):
        return "softmax_of_all" if method == "softmax" else "logit"
    if method in ("renormalize", "renormalize_naive"):
        return "softmax"
    return "sigmoid_share" if normalize and method in (*BIASED, "sigmoid_renormalize") else "sigmoid"


def _sigmoid(x: torch.Tensor) -> torch.Tensor:
    return x.double().sigmoid().float()  # in fp32 the last bit depends on an element's place, which would break ties


def _nan_as_highest(scores: torch.Tensor) -> torch.Tensor:
    return scores.where(~scores.isnan(), torch.inf)


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Their indices, best first. Ties go to the lower index."""
    return _nan_as_highest(scores).argsort(dim=1, descending=True, stable=True)[:, :count]


def _best_in_groups(scores: torch.Tensor, count: int, groups: int, kept_groups: int) -> torch.Tensor:
    size = scores.shape[1] // groups
    group_scores = _nan_as_highest(scores).reshape(len(scores), groups, size).topk(2).values.sum(2)
    kept = _best(group_scores, kept_groups).sort().values
    candidates = (kept[:, :, None] * size + torch.arange(size, device=scores.device)).flatten(1)
    return candidates.gather(1, _best(scores.gather(1, candidates), count))


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    method: str,
    top_k: int,
    groups: int,
    kept_groups: int,
    scale: float,
    normalize: bool,
    weights_dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the ids, the weights, and the ids again as int16."""
    scores = logits = logits.float()
    if method in BIASED:
        scores = _sigmoid(logits) if bias is None else _sigmoid(logits) + bias.float()
    ids = _best_in_groups(scores, top_k, groups, kept_groups) if groups > 1 else _best(scores, top_k)
    formula, weights = formula_of(method, normalize), logits.gather(1, ids)
    if formula == "softmax_of_all":
        weights = logits.softmax(1).gather(1, ids)
    elif formula == "softmax":
        weights = weights.softmax(1)
    elif formula != "logit":
        weights = _sigmoid(weights)
    if formula == "sigmoid_share":
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) * scale
    return ids.int(), weights.to(weights_dtype), ids.short()
