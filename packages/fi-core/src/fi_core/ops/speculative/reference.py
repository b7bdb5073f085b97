import torch
from torch import Tensor

from fi_core.ops.sampling.reference import group_times, race


def _positive(values: Tensor) -> Tensor:
    """With 0 for NaN too."""
    return values.float().where(values > 0, 0)


def verify_chain(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    accepted_before: Tensor | None,
    emitted_before: Tensor | None,
    seed: int,
    seeds: Tensor | None,
    offset: int,
    offsets: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, drafts, vocabulary), ids = draft_probs.shape, draft_token_ids.long()
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"draft_token_ids holds {int(outside[0])}, but needs tokens from 0 to {vocabulary - 1}")
    requests, positions = torch.arange(batch, device=ids.device), torch.arange(drafts + 1, device=ids.device)

    # The test is u * draft < target, for the uniform u = exp(-time). The race below takes attempt 0 of these times.
    pairs = requests.repeat_interleave(drafts), positions[:-1].repeat(batch)
    times = group_times(seed, seeds, offset, offsets, *pairs, 1).view(batch, drafts)
    draft, target = (probs.gather(2, ids[..., None])[..., 0].double() for probs in (draft_probs, target_probs))
    passes = times > draft.log() - target.log()
    accepted, emitted = passes.sum(1), passes.cumprod(1).sum(1)

    target, rejected = _positive(target_probs[requests, emitted]), emitted < drafts
    excess = torch.zeros_like(target)
    excess[rejected] = _positive(target[rejected] - _positive(draft_probs[requests[rejected], emitted[rejected]]))
    weights = excess.where(excess.any(1, keepdim=True), target).double()
    tokens = torch.nn.functional.pad(ids, (0, 1)).where(positions < emitted[:, None], -1)
    if batch:
        tokens[requests, emitted] = race(weights, seed, seeds, offset, offsets, requests, 0)
    return (
        tokens,
        accepted if accepted_before is None else accepted_before + accepted,
        emitted if emitted_before is None else emitted_before + emitted,
    )
