import math

import torch
from torch import Tensor

from fi_core.ops.sampling.reference import uniforms


def propose(
    logits: Tensor,
    tokens: Tensor | None,
    mask_id: int,
    temperature: float,
    temperatures: Tensor | None,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    requests, block, vocabulary = logits.shape
    candidates = logits.new_full((requests, block), mask_id, dtype=torch.int32) if tokens is None else tokens.clone()
    request, position = (candidates == mask_id).nonzero(as_tuple=True)
    x = logits[request, position].double()
    if 0 <= mask_id < vocabulary:
        x[:, mask_id] = -math.inf

    heat = x.new_tensor(temperature) if temperatures is None else temperatures
    heat = heat.float().expand(requests)[request, None]
    probabilities = (x / heat.clamp(2.0**-64, 2.0**64).where(heat > 0, 1)).softmax(1)
    choice = x.argmax(1, keepdim=True)
    if (heat > 0).any():
        reached = probabilities.cumsum(1)
        target = uniforms(seed, seeds, offset, offsets, request, position)[:, None] * reached[:, -1:]
        choice = (reached <= target).sum(1, keepdim=True).where(heat > 0, choice)
    choice = choice.masked_fill(probabilities[:, :1].isnan(), int(mask_id == 0))

    confidence, entropy = (torch.full_like(candidates, known, dtype=torch.float32) for known in (1, 0))
    candidates[request, position] = choice[:, 0].to(candidates.dtype)
    confidence[request, position] = probabilities.gather(1, choice)[:, 0].float()
    entropy[request, position] = torch.special.entr(probabilities).sum(1).float()
    return candidates, confidence, entropy


def accept(
    tokens: Tensor,
    candidates: Tensor,
    confidence: Tensor,
    entropy: Tensor,
    mask_id: int,
    at_least: int,
    threshold: float | None,
    budget: float | None,
) -> tuple[Tensor, Tensor]:
    is_masked = tokens == mask_id
    scores = confidence if budget is None else -entropy
    scores = scores.masked_fill(scores.isnan() | (candidates == mask_id) | ~is_masked, -math.inf)
    scores, order = scores.sort(dim=1, descending=True, stable=True)

    is_chosen = is_masked.gather(1, order).cumsum(1) <= at_least
    if threshold is not None:
        is_chosen |= scores > threshold
    if budget is not None:
        is_chosen |= (-scores.cumsum(1) <= budget) & (scores > -math.inf)
    is_accepted = is_masked & is_chosen.scatter(1, order, is_chosen)
    candidates = candidates.masked_fill(candidates == mask_id, int(mask_id == 0)).to(tokens.dtype)
    return candidates.where(is_accepted, tokens), (is_accepted == is_masked).all(1)


def denoise_step(
    logits: Tensor,
    tokens: Tensor,
    mask_id: int,
    temperature: float,
    temperatures: Tensor | None,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
    at_least: int,
    threshold: float | None,
    budget: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    proposal = propose(logits, tokens, mask_id, temperature, temperatures, seed, seeds, offset, offsets)
    return *accept(tokens, *proposal, mask_id, at_least, threshold, budget), *proposal
