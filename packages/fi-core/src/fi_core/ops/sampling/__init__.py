"""Drawing tokens from logits."""

import torch

from fi_core.api import public
from fi_core.checks import FLOATS, INDICES, check_tensor
from fi_core.operator import Operator
from fi_core.ops.sampling import launch, reference
from fi_core.ops.sampling.arguments import check_seeds, number_or_tensor

__all__ = ["top_k_top_p_sampling_from_logits"]

_sample = Operator("sample", reference=reference.sample, launcher=launch.sample, writes=["out"])


@public
def top_k_top_p_sampling_from_logits(
    logits: torch.Tensor,
    top_k: int | torch.Tensor,
    top_p: float | torch.Tensor,
    indices: torch.Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: int | torch.Tensor | None = None,
    offset: int | torch.Tensor | None = None,
) -> torch.Tensor:
    """Draw a token from the softmax of each row of `logits`, or of each row that `indices` names, after two filters.

    Top-k keeps exactly `top_k` tokens, and the lower index wins a tie; 0 or less keeps all. Top-p keeps a token if the
    strictly likelier ones sum to less than `top_p`: of the top k's probability for "top_k_first", of the whole row's
    for "joint". NaN counts as `-inf`, and a row with nothing above that gives token 0.

    The same `seed` and `offset` give the same tokens. If either has a value for each draw, a draw does not depend on
    its place in the batch. Without `seed`, every call or graph replay takes new seeds from `generator`.
    """
    rows, vocabulary = check_tensor("logits", logits, FLOATS, 2)
    if vocabulary == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but needs at least one column")
    if filter_apply_order not in ("top_k_first", "joint"):
        raise ValueError(f"filter_apply_order is {filter_apply_order!r}, but must be 'top_k_first' or 'joint'")
    draws = rows if indices is None else check_tensor("indices", indices, INDICES, 1)[0]
    k, k_values = number_or_tensor("top_k", top_k, INDICES, draws, rows)
    p, p_values = number_or_tensor("top_p", top_p, FLOATS, draws, rows)
    if not 0 <= p <= 1:
        raise ValueError(f"top_p is {p}, but must be from 0 to 1")
    seeds = check_seeds(logits, draws, generator, seed, offset)

    out = logits.new_empty(draws, dtype=torch.int32 if indices is None else indices.dtype)
    k, joint = min(k, vocabulary), filter_apply_order == "joint"
    _sample(logits, indices, k, k_values, p, p_values, joint, *seeds, check_nan, out)
    return out
