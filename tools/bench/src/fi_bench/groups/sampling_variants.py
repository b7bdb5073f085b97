"""The samplers on other inputs, an engine's whole sampling step, the filters, and speculative sampling."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_bench.groups.sampling import VOCABULARIES
from fi_bench.row import Call, Check, Inputs, Row, draw_size, ours_and_flashinfer, using
from fi_bench.samplers import FLAT, PEAKED, ROUNDING, Scores, allowed, check_tokens, fixed_seed, sampler

GROUP = "sampling-variants"
_MOST_TOP_K = 100


def _assert_close(actual: Tensor, exact: Tensor) -> None:
    torch.testing.assert_close(actual.double(), exact, rtol=ROUNDING, atol=1e-30)


def whole_step(scores: Scores) -> Row:
    """Settings for each row, a token mask and log-probabilities. FlashInfer gets its mask already unpacked."""

    def make_inputs(device: torch.device) -> Inputs:
        mask = torch.randint(-(2**31), 2**31, (scores.batch, -(-scores.vocab // 32)), device=device).int()
        banned = (mask[..., None] >> torch.arange(32, device=device) & 1 == 0).flatten(1)[:, : scores.vocab]
        temperature, top_p = 0.6 + 0.35 * torch.rand(2, scores.batch, device=device)
        top_k = torch.randint(20, _MOST_TOP_K + 1, (scores.batch,), device=device).int()
        return *scores.make(device), mask, banned, temperature, top_k, top_p

    def ours(library: Any, device: torch.device) -> Call:
        sample = partial(library.sample, return_logprobs=True, **fixed_seed(device))
        return lambda logits, mask, _, t, k, p: sample(logits, temperature=t, top_k=k, top_p=p, mask=mask)

    def in_steps(library: Any, device: torch.device) -> Call:
        draw = partial(library.top_k_top_p_sampling_from_probs, top_k_max=_MOST_TOP_K, **fixed_seed(device))

        def call(logits: Tensor, _: Tensor, banned: Tensor, t: Tensor, k: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
            probs = library.softmax(torch.where(banned, -torch.inf, logits), t)
            tokens = draw(probs, k, p)
            return tokens, probs.gather(1, tokens.long()[:, None])[:, 0].log()

        return call

    def expect(logits: Tensor, _: Tensor, banned: Tensor, t: Tensor, k: Tensor, p: Tensor) -> Check:
        probs = (logits.double().masked_fill(banned, -torch.inf) / t[:, None]).softmax(-1)

        def check(output: tuple[Tensor, Tensor]) -> None:
            tokens, logprobs = output
            check_tokens(probs, tokens, top_k=k, top_p=p)
            _assert_close(logprobs.exp(), probs.gather(1, tokens.long()[:, None])[:, 0])

        return check

    return Row(
        group=GROUP,
        name=f"sample, masked, with log-probabilities {scores.label}",
        make_inputs=make_inputs,
        expect=expect,
        ours=using("fi_core.ops", ours),
        peers={"fi": using("flashinfer", in_steps)},
        nbytes=scores.count * (scores.dtype.itemsize + 1 / 8),
    )


def _check_support(probs: Tensor, kept: Tensor, top_k: int = 0, top_p: float = 1.0) -> None:
    """The least likely token that is kept must pass the filter, and the likeliest below it must fail."""
    least, last = probs.where(kept, torch.inf).min(1, keepdim=True)
    assert (kept | (probs <= least)).all(), "a token is dropped, but a less likely one is kept"
    assert allowed(probs, last[:, 0], top_k, top_p).all(), "a token is kept that the filter rules out"
    next_one = probs.where(probs < least, 0).argmax(1)
    assert not allowed(probs, next_one, top_k, top_p, slack=-ROUNDING).any(), "a token is dropped that should be kept"


def _whole_rows(function: str, scores: Scores, setting: dict[str, Any], expect: Any, as_probs: bool = False) -> Row:
    [value] = setting.values()
    return Row(
        group=GROUP,
        name=f"{function} {value} {scores.label}",
        make_inputs=partial(scores.make, as_probs=as_probs),
        expect=expect,
        **ours_and_flashinfer("fi_core.ops", lambda library, device: partial(getattr(library, function), **setting)),
        nbytes=scores.count * (scores.dtype.itemsize + 4),
    )


def softmax(scores: Scores, temperature: float = 0.7) -> Row:
    def expect(logits: Tensor) -> Check:
        return partial(_assert_close, exact=(logits.double() / temperature).softmax(-1))

    return _whole_rows("softmax", scores, dict(temperature=temperature), expect)


def renorm(scores: Scores, **setting: Any) -> Row:
    def check(probs: Tensor, output: Tensor) -> None:
        _check_support(probs, output > 0, **setting)
        kept = probs * (output > 0)
        _assert_close(output, kept / kept.sum(1, keepdim=True))

    [name] = setting
    return _whole_rows(f"{name}_renorm_probs", scores, setting, lambda probs: partial(check, probs.double()), True)


def mask_logits(scores: Scores, top_k: int = 50) -> Row:
    def check(logits: Tensor, output: Tensor) -> None:
        kept = output != -torch.inf
        _check_support(logits.double().softmax(-1), kept, top_k)
        assert (output == logits)[kept].all(), "a kept logit has changed"

    return _whole_rows("top_k_mask_logits", scores, dict(top_k=top_k), lambda logits: partial(check, logits))


def chain(scores: Scores, drafts: int = 3) -> Row:
    """The target rules out each last draft, so every request needs a row of both models."""

    def make_inputs(device: torch.device) -> Inputs:
        [logits] = replace(scores, batch=scores.batch * (drafts + 1)).make(device)
        logits = logits.view(scores.batch, drafts + 1, -1)
        draft = (logits[:, :-1] + torch.randn_like(logits[:, :-1]) / 2).softmax(-1)
        ids = (draft / torch.empty_like(draft).exponential_()).argmax(-1)
        logits[:, -2].scatter_(1, ids[:, -1:], -torch.inf)
        return draft, ids.int(), logits.softmax(-1), *torch.zeros(2, scores.batch, dtype=torch.int32, device=device)

    def setup(library: Any, device: torch.device) -> Call:
        return partial(library.chain_speculative_sampling, **fixed_seed(device))

    def expect(draft: Tensor, ids: Tensor, target: Tensor, *counters: Tensor) -> Check:
        requests, positions = (torch.arange(size, device=ids.device) for size in ids.shape)

        def check(output: tuple[Tensor, Tensor, Tensor]) -> None:
            tokens, accepted, emitted = (tensor.long() for tensor in output)
            assert ((emitted >= 0) & (emitted <= accepted) & (accepted < drafts)).all(), "a count is out of range"
            assert ((tokens >= 0).sum(1) == emitted + 1).all(), "the tokens and their count disagree"
            assert (tokens[:, :-1] == ids)[positions < emitted[:, None]].all(), "a kept token is not the draft"
            assert ((tokens[requests, emitted] >= 0) & (tokens.amax(1) < scores.vocab)).all(), "a token is invalid"
            excess = target[requests, emitted] - draft[requests, emitted]
            assert (excess[requests, ids[requests, emitted]] < 0).all(), "a sure draft is rejected"
            assert (excess[requests, tokens[requests, emitted]] > 0).all(), "a token is drawn that the draft covers"

        return check

    return Row(
        group=GROUP,
        name=f"chain_speculative_sampling n{drafts} {scores.label}",
        make_inputs=make_inputs,
        expect=expect,
        **ours_and_flashinfer("fi_core.ops", setup),
        nbytes=2 * scores.count * scores.dtype.itemsize,
    )


def rows_for(scores: Scores) -> list[Row]:
    draw, sixteen_bit = partial(sampler, GROUP), replace(scores, dtype=torch.bfloat16)
    flat, peaked = replace(scores, spread=FLAT), replace(scores, spread=PEAKED)
    return [
        draw(sixteen_bit, "logits", top_k=50, top_p=0.9),
        draw(scores, "logits", top_k=1000, top_p=0.9),
        draw(flat, "logits", top_k=50, top_p=0.9),
        draw(flat, "probs", top_p=0.9),
        draw(peaked, "probs", top_p=0.9),
        draw(scores, "logits"),
        draw(scores, "probs"),
        draw(scores, "probs", min_p=0.05),
        draw(scores, "probs", top_k=50, top_p=0.9),
        whole_step(sixteen_bit),
        softmax(scores),
        renorm(scores, top_k=50),
        renorm(scores, top_p=0.9),
        mask_logits(scores),
        chain(scores),
    ]


def rows() -> list[Row]:
    widest = Scores(256)
    at_256 = [sampler(GROUP, replace(widest, dtype=torch.bfloat16), "logits", top_k=50, top_p=0.9), softmax(widest)]
    return [*rows_for(Scores(1)), *rows_for(Scores(64)), *at_256, renorm(widest, top_p=0.9)]


def _draw(makers: Sequence[Callable[[Scores], Row]], rng: random.Random) -> Row:
    scores = Scores(draw_size(rng, 1, 256), rng.choice(VOCABULARIES))
    row = rng.choice(makers)(scores)
    return replace(row, name=f"{row.name} v{scores.vocab}")


DRAWS = [
    partial(_draw, [whole_step]),
    partial(_draw, [softmax, partial(renorm, top_k=50), partial(renorm, top_p=0.9), mask_logits]),
    partial(_draw, [partial(chain, drafts=drafts) for drafts in (1, 3, 5)]),
]
