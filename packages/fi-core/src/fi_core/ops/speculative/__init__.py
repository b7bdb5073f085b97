"""Verifying a chain of draft tokens against the target model's probabilities."""

import torch
from torch import Tensor

from fi_core.api import public
from fi_core.checks import FLOATS, INDICES, check_shape, check_tensor
from fi_core.memory import allocate
from fi_core.operator import Operator
from fi_core.ops.sampling.arguments import check_seeds
from fi_core.ops.speculative import launch, reference

__all__ = ["chain_speculative_sampling"]

_verify_chain = Operator(
    "verify_chain",
    reference=reference.verify_chain,
    launcher=launch.verify_chain,
    writes=["tokens", "accepted", "emitted"],
)


def _counter(name: str, given: Tensor | None, like: Tensor, batch: int) -> Tensor:
    if given is None:
        return allocate(like, (batch,), torch.int32)
    check_shape(name, given, INDICES, (batch,))
    return given


@public
def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each request's drafts up to the first rejection, and draw one more token, so that all follow the target.

    The inputs are `[batch, n, vocabulary]`, `[batch, n]` and `[batch, n + 1, vocabulary]`. Returns int32 tokens
    `[batch, n + 1]` padded with -1, how many drafts pass their own test, and how many are kept. Both counts are added
    to a given counter, in place. Seeds work as in the samplers.
    """
    batch, drafts, vocabulary = check_tensor("draft_probs", draft_probs, FLOATS, 3)
    if vocabulary == 0:
        raise ValueError(f"draft_probs has shape {tuple(draft_probs.shape)}, but needs at least one column")
    check_shape("draft_token_ids", draft_token_ids, INDICES, (batch, drafts))
    check_shape("target_probs", target_probs, FLOATS, (batch, drafts + 1, vocabulary))
    before = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    accepted = _counter("maybe_output_accepted_token_num", before[0], draft_probs, batch)
    emitted = _counter("maybe_output_emitted_draft_token_num", before[1], draft_probs, batch)
    seeds = check_seeds(draft_probs, batch, generator, seed, offset)

    tokens = allocate(draft_probs, (batch, drafts + 1), torch.int32)
    _verify_chain(draft_probs, draft_token_ids, target_probs, *before, *seeds, tokens, accepted, emitted)
    return tokens, accepted, emitted
