"""One step of block diffusion: propose a token for each masked position, and accept some of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_integer, check_or_allocate, check_shape, check_tensor
from fi_core.memory import allocate
from fi_core.ops.sampling.arguments import Seeds, check_seeds, number_or_tensor
from fi_dllm.denoise import launch, reference
from fi_dllm.denoise.rule import Rule

__all__ = ["Proposal", "Rule", "accept", "denoise_step", "propose"]


class Proposal(NamedTuple):
    """Each is [requests, block]. A position that is not masked has its own token, confidence 1 and entropy 0."""

    candidates: Tensor  # in the dtype of the tokens, or else int32
    confidence: Tensor  # fp32: the candidate's probability, or NaN where the logits have no softmax
    entropy: Tensor  # fp32, in nats


_propose = Operator("propose", reference=reference.propose, launcher=launch.propose, writes=Proposal._fields)
_accept = Operator("accept", reference=reference.accept, launcher=launch.accept, writes=["tokens", "done"])
_denoise_step = Operator(
    "denoise_step",
    reference=reference.denoise_step,
    launcher=launch.denoise_step,
    writes=["tokens", "done", *Proposal._fields],
)


@public
def propose(
    logits: Tensor,
    tokens: Tensor | None = None,
    mask_id: int | None = None,
    *,
    temperature: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    out: Proposal | None = None,
) -> Proposal:
    """A candidate, its probability and the entropy for each position of `logits` [requests, block, vocabulary].

    At temperature 0 the candidate is the likeliest token, the lowest of any that tie, and probabilities are
    `softmax(logits)`. Otherwise it is drawn from `softmax(logits / temperature)`. The logit of `mask_id` counts as
    `-inf`, and with `tokens` only the positions that hold it are read. A row with NaN, `+inf` or nothing finite gives
    the lowest token that is not the mask, with NaN confidence and entropy.

    `temperature`, `seed` and `offset` may have a value for each request. Without `seed`, every call or graph replay
    takes new seeds from `generator`.
    """
    if tokens is None and mask_id is None:
        mask_id = -1
    shape, mask_id = _check_logits(logits, tokens, mask_id)
    dtype = torch.int32 if tokens is None else tokens.dtype
    if out is None:
        confidence, entropy = allocate(logits, shape, torch.float32), allocate(logits, shape, torch.float32)
        out = Proposal(allocate(logits, shape, dtype), confidence, entropy)
    else:
        _check_proposal("out", out, (dtype,), shape)
    _propose(logits, tokens, mask_id, *_check_sampling(logits, temperature, generator, seed, offset), *out)
    return out


@public
def accept(tokens: Tensor, proposal: Proposal, mask_id: int, rule: Rule, *, done: Tensor | None = None) -> Tensor:
    """Write the candidates that `rule` picks over the masks in `tokens` [requests, block].

    Returns a bool for each request, in `done` if given: whether it has no mask left. A position whose score is NaN, or
    whose candidate is the mask, comes last, and is accepted only to make up the rule's count.
    """
    shape = check_tensor("tokens", tokens, INDICES, 2)
    _check_proposal("proposal", proposal, INDICES, shape)
    done = check_or_allocate("done", done, torch.bool, shape[:1], tokens)
    _accept(tokens, *proposal, _check_mask_id(mask_id), *_check_rule(rule), done)
    return done


@public
def denoise_step(
    logits: Tensor,
    tokens: Tensor,
    mask_id: int,
    rule: Rule,
    *,
    temperature: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    seed: int | Tensor | None = None,
    offset: int | Tensor | None = None,
    out: Proposal | None = None,
    done: Tensor | None = None,
) -> Tensor:
    """`propose` and then `accept`, in fewer launches. Returns `done`, and writes the proposal to `out` if given."""
    check_tensor("tokens", tokens, INDICES)
    shape, mask_id = _check_logits(logits, tokens, mask_id)
    if out is not None:
        _check_proposal("out", out, (tokens.dtype,), shape)
    done = check_or_allocate("done", done, torch.bool, shape[:1], tokens)
    limits = _check_rule(rule)
    sampling = _check_sampling(logits, temperature, generator, seed, offset)
    _denoise_step(logits, tokens, mask_id, *sampling, *limits, done, *((None, None, None) if out is None else out))
    return done


def _check_mask_id(mask_id: int | None) -> int:
    return check_integer("mask_id", mask_id, -(2**31), 2**31 - 1)


def _check_logits(logits: Tensor, tokens: Tensor | None, mask_id: int | None) -> tuple[tuple[int, int], int]:
    requests, block, vocabulary = check_tensor("logits", logits, FLOATS, 3)
    if tokens is not None:
        check_shape("tokens", tokens, INDICES, (requests, block))
    mask_id = _check_mask_id(mask_id)
    if vocabulary == 0 or (vocabulary == 1 and mask_id == 0):
        raise ValueError(f"logits has shape {tuple(logits.shape)}, but needs a token that is not the mask")
    return (requests, block), mask_id


def _check_proposal(name: str, proposal: Proposal, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> None:
    if not isinstance(proposal, Proposal):
        raise TypeError(f"{name} is a {type(proposal).__name__}, but must be a Proposal")
    check_shape(f"{name}.candidates", proposal.candidates, dtypes, shape)
    check_shape(f"{name}.confidence", proposal.confidence, (torch.float32,), shape)
    check_shape(f"{name}.entropy", proposal.entropy, (torch.float32,), shape)


def _check_rule(rule: Rule) -> tuple[int, float | None, float | None]:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule is a {type(rule).__name__}, but must be a Rule")
    return rule.at_least, rule.above, rule.budget


def _check_sampling(
    logits: Tensor,
    temperature: float | Tensor,
    generator: torch.Generator | None,
    seed: int | Tensor | None,
    offset: int | Tensor | None,
) -> tuple[float, Tensor | None, *Seeds]:
    requests = logits.shape[0]
    temperature, temperatures = number_or_tensor("temperature", temperature, FLOATS, requests, requests)
    if not temperature >= 0:
        raise ValueError(f"temperature is {temperature}, but must be 0 or more")
    if temperature == 0 and temperatures is None:
        return 0.0, None, 0, None, 0, None  # nothing is drawn, so the generator stays as it is
    return temperature, temperatures, *check_seeds(logits, requests, generator, seed, offset)
