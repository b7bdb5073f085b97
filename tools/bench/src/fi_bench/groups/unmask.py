"""One denoise step of a block-diffusion model, on blocks that are wholly masked."""

import random
from functools import partial
from typing import Any

import torch

from fi_bench.groups.sampling import VOCABULARIES
from fi_bench.measure import MAX_SETS
from fi_bench.row import Call, Check, Row, draw_dtype, draw_size, dtype_label, using
from fi_core.cards import is_capturing

THRESHOLD = 0.95
ROUNDING = 1e-5  # a confidence this near the threshold, or the best, may fall on either side


def _in_torch(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    confidence, candidates = logits.float().softmax(-1).max(-1)
    return candidates, (confidence > THRESHOLD) | (confidence == confidence.amax(-1, keepdim=True))


def unmask(
    batch: int, block: int = 32, vocab: int = 157184, dtype: torch.dtype = torch.bfloat16, is_fused: bool = True
) -> Row:
    mask_id = vocab - 1

    def make_inputs(device: torch.device) -> tuple[torch.Tensor]:
        logits = torch.randn(batch, block, vocab, dtype=dtype, device=device)
        logits[..., mask_id] = -20
        logits[1::2, ::3, vocab // 2] = 20  # every other request has positions that pass the threshold
        return (logits,)

    def setup(library: Any, device: torch.device) -> Call:
        """A step skips the positions that others have filled, so a graph first masks a block for each of its calls."""
        blocks = torch.empty(MAX_SETS, batch, block, dtype=torch.int32, device=device)
        rule, used = library.Rule.threshold(THRESHOLD), 0

        def call(logits: torch.Tensor) -> torch.Tensor:
            nonlocal used
            if not (used and is_capturing()):
                blocks.fill_(mask_id)
            tokens, used = blocks[used], used + 1 if is_capturing() else 0
            if is_fused:
                library.denoise_step(logits, tokens, mask_id, rule)
            else:
                library.accept(tokens, library.propose(logits, tokens, mask_id), mask_id, rule)
            return tokens

        return call

    def expect(logits: torch.Tensor) -> Check:
        confidence = torch.stack([request.double().softmax(-1).amax(-1) for request in logits])
        cut = confidence.amax(-1, keepdim=True).clamp(max=THRESHOLD)

        def check(output: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> None:
            tokens = output if isinstance(output, torch.Tensor) else output[0].where(output[1], mask_id)
            accepted = tokens != mask_id
            assert (tokens == logits.argmax(-1))[accepted].all(), "an accepted token is not the likeliest"
            assert accepted.any(-1).all(), "a request accepted nothing"
            assert accepted[confidence > cut * (1 + ROUNDING)].all(), "a confident position is still masked"
            assert not accepted[confidence < cut * (1 - ROUNDING)].any(), "a doubtful position was accepted"

        return check

    name = f"unmask {batch}x{block} v{vocab}" + f" {dtype_label(dtype)}" * (dtype is not torch.bfloat16)
    return Row(
        group="unmask",
        name=name + " by propose() and accept()" * (not is_fused),
        make_inputs=make_inputs,
        expect=expect,
        ours=using("fi_dllm", setup),
        peers={"torch": lambda device: _in_torch},
        nbytes=batch * block * vocab * dtype.itemsize,
    )


def rows() -> list[Row]:
    return [unmask(1), unmask(16)]


def _draw(is_fused: bool, rng: random.Random) -> Row:
    block, vocab = rng.choice([4, 8, 16, 32, 64]), rng.choice([*VOCABULARIES, 157184])
    return unmask(draw_size(rng, 1, 2048 // block), block, vocab, draw_dtype(rng), is_fused)


DRAWS = [partial(_draw, True), partial(_draw, False)]
