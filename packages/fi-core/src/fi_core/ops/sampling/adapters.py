"""FlashInfer's samplers. Each is `sample` with some of its filters, and with `indices` to name each draw's row."""

from typing import cast

from torch import Generator, Tensor

from fi_core.api import public
from fi_core.ops.sampling.draw import Drawn, draw


def _is_joint(order: str) -> bool:
    if order not in ("top_k_first", "joint"):
        raise ValueError(f"filter_apply_order is {order!r}, but must be 'top_k_first' or 'joint'")
    return order == "joint"


@public
def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
) -> Tensor:
    """Draw a token from the softmax of each row."""
    return cast(Tensor, draw(logits, False, indices, generator, seed, offset, check_nan))


@public
def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw a token from each row. A row with nothing above 0 gives token 0, and False with `return_valid`."""
    return draw(probs, True, indices, generator, seed, offset, check_nan, return_valid)


@public
def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw from exactly the `top_k` likeliest tokens of each row. The lower index wins a tie; 0 or less keeps all."""
    return draw(probs, True, indices, generator, seed, offset, check_nan, return_valid, top_k=top_k)


@public
def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw from the tokens whose strictly likelier ones sum to less than `top_p` of their row."""
    return draw(probs, True, indices, generator, seed, offset, check_nan, return_valid, top_p=top_p)


@public
def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw from the tokens that are at least `min_p` times as likely as the likeliest of their row."""
    return draw(probs, True, indices, generator, seed, offset, check_nan, return_valid, min_p=min_p)


@public
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    return_valid: bool = False,
) -> Drawn:
    """Draw after both filters. `top_p` is a share of the top k for "top_k_first", and of the whole row for "joint"."""
    joint = _is_joint(filter_apply_order)
    return draw(
        probs, True, indices, generator, seed, offset, check_nan, return_valid, top_k=top_k, top_p=top_p, joint=joint
    )


@public
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
) -> Tensor:
    """`top_k_top_p_sampling_from_probs` on the softmax of each row, which is never written."""
    joint = _is_joint(filter_apply_order)
    return cast(
        Tensor, draw(logits, False, indices, generator, seed, offset, check_nan, top_k=top_k, top_p=top_p, joint=joint)
    )
