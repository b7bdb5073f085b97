"""Drawing the next token from fp32 logits."""

import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fi_bench.row import Call, Check, Row, draw_size, ours_and_flashinfer

VOCABULARIES = (32000, 49152, 50257, 128256, 129280, 151936, 201088, 262144)


def top_k_top_p(batch: int, vocab: int = 151936, top_k: int = 50, top_p: float = 0.9) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        seed, offset = torch.tensor([1], device=device), torch.tensor([0], device=device)
        return partial(library.top_k_top_p_sampling_from_logits, top_k=top_k, top_p=top_p, seed=seed, offset=offset)

    def expect(logits: torch.Tensor) -> Check:
        best = logits.topk(top_k).values
        probs = best.double().softmax(-1)
        # A sampler sums in fp32, so a token within its rounding of the boundary may fall on either side.
        beyond_top_p = probs.cumsum(-1) - probs >= top_p + top_k * torch.finfo(torch.float32).eps
        lowest_allowed = best.masked_fill(beyond_top_p, torch.inf).amin(-1, keepdim=True)

        def check(tokens: torch.Tensor) -> None:
            assert tokens.shape == (batch,), f"{batch} rows gave tokens of shape {tuple(tokens.shape)}"
            assert ((tokens >= 0) & (tokens < vocab)).all(), "a token is outside the vocabulary"
            drawn = logits.gather(1, tokens.long()[:, None])
            assert (drawn >= lowest_allowed).all(), "a token is one that top-k or top-p rules out"

        return check

    return Row(
        group="sampling",
        name=f"top-k{top_k} top-p{str(top_p).lstrip('0')} logits b{batch}",
        make_inputs=lambda device: (3 * torch.randn(batch, vocab, device=device),),
        expect=expect,
        **ours_and_flashinfer("fi_core.ops", setup),
        nbytes=4 * batch * vocab,
    )


def rows() -> list[Row]:
    return [top_k_top_p(batch) for batch in (1, 64, 256)]


def draw(rng: random.Random) -> Row:
    vocab = rng.choice(VOCABULARIES)
    row = top_k_top_p(draw_size(rng, 1, 512), vocab, rng.choice([20, 40, 50, 64, 1000]), rng.choice([0.8, 0.9, 0.95]))
    return replace(row, name=f"{row.name} v{vocab}")
