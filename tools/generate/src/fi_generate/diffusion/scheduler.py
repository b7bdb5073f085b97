"""Keeps the host's record of each request's blocks. It touches no tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..config import ModelConfig
from ..scheduler import Admission, Chunk, Limits, Request


class Blocks(NamedTuple):
    size: int
    mask_id: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Blocks":
        if config.block_size is None or config.block_size < 1:
            raise ValueError(f"block diffusion needs a block_size of at least 1, got {config.block_size}")
        if config.mask_id is None or not 0 <= config.mask_id < config.vocab_size:
            raise ValueError(f"block diffusion needs a mask_id from 0 to {config.vocab_size - 1}, got {config.mask_id}")
        return cls(config.block_size, config.mask_id)

    def round_down(self, tokens: int) -> int:
        return tokens - tokens % self.size

    def round_up(self, tokens: int) -> int:
        return tokens + -tokens % self.size


class BlockScheduler(Admission):
    """Its chunks are a prompt's whole blocks. The rest of the prompt shares a block with the first masks."""

    def __init__(self, limits: Limits, blocks: Blocks) -> None:
        if limits.chunk < blocks.size:
            raise ValueError(f"chunk must hold a block of {blocks.size} tokens, got {limits.chunk}")
        super().__init__(replace(limits, chunk=blocks.round_down(limits.chunk)))
        self.blocks = blocks

    def prefilled(self, chunks: Sequence[Chunk]) -> None:
        for request, _, stop in chunks:
            request.cached = stop

    def denoised(self, request: Request, canvas: list[int], cached: int) -> list[tuple[Request, int]]:
        """Record a round, which left `canvas` from the old `request.cached` on. Return the tokens that it settled."""
        size, mask_id = self.blocks
        known = len(request.tokens) - request.cached
        # Within a block, a stop token counts only once all before it is known; so a block comes out whole.
        settled = self.blocks.round_down(canvas.index(mask_id)) if mask_id in canvas else len(canvas)
        request.cached, request.draft = cached, canvas[max(known, settled) : settled + size]
        return self._extend(request, canvas[known:settled])

    def _ready_tokens(self, request: Request) -> int:
        return self.blocks.round_down(request.prompt_length)

    def _pages_needed(self, request: Request) -> int:
        return self.limits.pages_for(self.blocks.round_up(request.max_length))
