from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs

ROWS, VOCABULARY = 7, 32000


def logits(make: Inputs) -> torch.Tensor:
    return 3 * make.normal(ROWS, VOCABULARY, dtype=torch.float32)


def probs(make: Inputs) -> torch.Tensor:
    return logits(make).softmax(1)


def _seeded(
    sampler: Callable[..., Any], scores: Callable[[Inputs], torch.Tensor], *args: Any, **kwargs: Any
) -> Example:
    return lambda make: partial(sampler, scores(make), *args, seed=1, offset=0, **kwargs)


def _whole_step(make: Inputs) -> Bound:
    return partial(
        ops.sample,
        3 * make.normal(ROWS, VOCABULARY),
        temperature=make.normal(ROWS, dtype=torch.float32).add(1).relu(),
        top_k=20 * make.permutation(ROWS),
        top_p=0.9,
        min_p=0.01,
        mask=make.normal(ROWS, VOCABULARY // 32, dtype=torch.float32).view(torch.int32),
        seed=make.permutation(ROWS).long(),
        return_logprobs=True,
    )


EXAMPLES: dict[str, Example] = {
    "a whole sampling step": _whole_step,
    "sampling from logits": _seeded(ops.sampling_from_logits, logits),
    "top-k top-p sampling": _seeded(ops.top_k_top_p_sampling_from_logits, logits, 50, 0.9),
    "sampling from probabilities": _seeded(ops.sampling_from_probs, probs, return_valid=True),
    "top-k sampling from probabilities": _seeded(ops.top_k_sampling_from_probs, probs, 50),
    "top-p sampling from probabilities": _seeded(ops.top_p_sampling_from_probs, probs, 0.9),
    "min-p sampling from probabilities": _seeded(ops.min_p_sampling_from_probs, probs, 0.05),
    "joint sampling from probabilities": _seeded(ops.top_k_top_p_sampling_from_probs, probs, 50, 0.5, None, "joint"),
}
