"""Example calls of the denoise step."""

from functools import partial

import torch

from fi_core.examples import Bound, Example, Inputs
from fi_dllm.denoise import Proposal, Rule, accept, denoise_step, propose

_VOCABULARY, _MASK = 20_000, 19_990


def _logits(make: Inputs, block: int) -> torch.Tensor:
    return 6 * make.normal(2, block, _VOCABULARY)


def _tokens(make: Inputs, block: int) -> torch.Tensor:
    return make.indices(_MASK if place % 3 else place for place in range(2 * block)).view(2, block)


def _propose(make: Inputs) -> Bound:
    return partial(propose, _logits(make, 4), temperature=0.8, seed=1)


def _accept(make: Inputs) -> Bound:
    proposal = Proposal(make.permutation(64).view(2, 32), *make.normal(2, 2, 32, dtype=torch.float32).sigmoid())
    return partial(accept, _tokens(make, 32), proposal, _MASK, Rule.entropy_budget(2.0))


def _denoise_step(make: Inputs) -> Bound:
    return partial(denoise_step, _logits(make, 32), _tokens(make, 32), _MASK, Rule.threshold(0.9))


EXAMPLES: dict[str, Example] = {
    "sampled candidates": _propose,
    "acceptance within an entropy budget": _accept,
    "denoise step": _denoise_step,
}
