"""Drawing tokens from logits or probabilities."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Generator, Tensor

from fi_core.api import public
from fi_core.ops.sampling.adapters import (
    min_p_sampling_from_probs,
    sampling_from_logits,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from fi_core.ops.sampling.draw import Drawn, draw

__all__ = [
    "min_p_sampling_from_probs",
    "sample",
    "sampling_from_logits",
    "sampling_from_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_sampling_from_probs",
]


class _Options(TypedDict, total=False):
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor
    joint: bool
    mask: Tensor | None
    generator: Generator | None
    seed: int | Tensor | None
    offset: int | Tensor | None


@overload
def sample(logits: Tensor, *, return_logprobs: Literal[False] = False, **options: Unpack[_Options]) -> Tensor: ...
@overload
def sample(logits: Tensor, *, return_logprobs: Literal[True], **options: Unpack[_Options]) -> tuple[Tensor, Tensor]: ...
@public
def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    joint: bool = False,
    mask: Tensor | None = None,
    generator: Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_logprobs: bool = False,
) -> Drawn:
    """Draw an int32 token from each row of `logits`, after `mask`, temperature, top-k, top-p and min-p in that order.

    Each setting is a number or has a value for each row. Temperature 0 takes the first of the largest logits. With
    `joint`, `top_p` is a share of the whole row and not of its top k. Bit `t % 32` of `mask[row, t // 32]` allows token
    `t`. NaN counts as `-inf`, and a row with nothing above that gives token 0 and a log-probability of NaN.

    `return_logprobs` adds each token's log-probability after the mask and the temperature, but before the filters.

    The same `seed` and `offset` give the same tokens. If either has a value for each row, a draw does not depend on
    its place in the batch. Without `seed`, every call or graph replay takes new seeds from `generator`.
    """
    if not isinstance(joint, bool):
        raise TypeError(f"joint is a {type(joint).__name__}, but must be a bool")
    return draw(
        logits,
        False,
        None,
        generator,
        seed,
        offset,
        mask=mask,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        joint=joint,
        return_logprobs=return_logprobs,
    )
