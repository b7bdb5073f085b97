"""Runs prefill and denoising on the device. A denoising step, with all its bookkeeping, replays a CUDA graph."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fi_attention import Batch, Mask, attention
from fi_core import Card, Spec, dry_run
from fi_dllm import Rule, denoise_step

from ..cache import cached_pass, new_cache
from ..config import ModelConfig
from ..graphs import capture, doublings, try_products
from ..model import Llama
from ..scheduler import Chunk, Limits, Request
from ..step import Rows, Step, StepBuffer
from .rounds import Round, RoundBuffer
from .scheduler import Blocks


class BlockRunner:
    def __init__(self, model: Llama, limits: Limits, rule: Rule, steps: int) -> None:
        if steps < 1:
            raise ValueError(f"steps must be at least 1, got {steps}")
        model.prepare()
        config, device = model.config, model.device
        self.model, self.limits, self.rule, self.steps = model, limits, rule, steps
        self.blocks = Blocks.of(config)
        self.prompts = StepBuffer(limits, device)
        self.rounds = RoundBuffer(limits, self.blocks, steps, config.max_positions, device)
        self.cache = new_cache(model, limits)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def prefill(self, chunks: Sequence[Chunk]) -> None:
        """Put whole blocks of prompts in the cache."""
        self.prompts.upload(chunks)
        self.store(self.prompts.view(sum(chunk.stop - chunk.start for chunk in chunks), len(chunks)))

    def run_round(self, requests: Sequence[Request]) -> list[tuple[list[int], int]]:
        """Run `steps` steps without waiting for any. Return each request's canvas and its number of cached tokens."""
        size = min((size for size in self.graphs if size >= len(requests)), default=len(requests))
        self.rounds.upload(requests, padding=size - len(requests))
        for _ in range(self.steps):
            self.run_step(size)
        state = self.rounds.view(len(requests))
        return list(zip(state.canvas.tolist(), state.start.tolist(), strict=True))

    def run_step(self, size: int) -> Tensor:
        if not self.graphs:
            return self.step(self.rounds.view(size))
        graph, logits = self.graphs[size]
        graph.replay()
        return logits

    def store(self, step: Step) -> None:
        self._hidden_states(step.rows, Batch.paged(step.kv_indptr, step.page_ids, step.last_page_len, step.q_indptr))

    def step(self, state: Round) -> Tensor:
        """Pass each request's present block through the model, and return the `[requests, block, vocabulary]` logits.

        A block with masks gets some of them filled. For one with none this is the commit pass, which stores the keys
        and values of its final tokens; then its request moves on. A request stays on its last block.
        """
        (size, mask_id), (requests, table_width) = self.blocks, state.page_table.shape
        device, int32 = self.model.device, torch.int32
        positions = state.start[:, None] + torch.arange(size, dtype=int32, device=device)
        columns = (positions - state.origin[:, None]).long()
        tokens = state.canvas.gather(1, columns)
        filled = (tokens != mask_id).sum(1)
        stop = state.start + size

        # The cache write takes its pages as one list, in which each request owns a full row of the table.
        kv_indptr = torch.arange(0, (requests + 1) * table_width, table_width, dtype=int32, device=device)
        fields = tokens, positions, state.batch_indices, state.page_table, kv_indptr
        batch = Batch.from_table(state.page_table, stop.minimum(state.end))
        hidden = self._hidden_states(Rows(*(field.flatten() for field in fields)), batch)
        logits = self.model.logits(hidden).view(requests, size, -1)

        offset = state.start + filled  # grows with each step that draws, whatever the batch and the length of a round
        denoise_step(logits, tokens, mask_id, self.rule, temperature=state.temperature, seed=state.seed, offset=offset)
        if self.model.ranks:
            self.model.ranks.agree(tokens)
        state.canvas.scatter_(1, columns, tokens)
        state.start.copy_(stop.where((filled == size) & (stop < state.end), state.start))
        return logits

    def capture_graphs(self) -> None:
        self.rounds.upload([], padding=self.limits.max_batch)
        self.graphs = capture(lambda size: self.step(self.rounds.view(size)), doublings(self.limits.max_batch))

    def _hidden_states(self, rows: Rows, batch: Batch) -> Tensor:
        mask = Mask.blocks(self.blocks.size)
        return cached_pass(self.model, self.cache, rows, lambda q, k, v, pages: attention(q, *pages, batch, mask=mask))


def diffusion_kernel_specs(
    config: ModelConfig, limits: Limits, rule: Rule, dtype: torch.dtype, card: str | Card
) -> list[Spec]:
    """List the kernels that any prefill or step within `limits` can use on `card`. Needs no GPU and no weights."""
    with dry_run(card) as specs:
        runner = BlockRunner(Llama(replace(config, layers=1), dtype, "meta"), limits, rule, steps=1)
        size = runner.blocks.size
        try_products(runner.model, max(limits.chunk // size, limits.max_batch) * size, limits.max_batch * size, size)
        for requests in doublings(limits.max_batch):
            runner.step(runner.rounds.view(requests))
            for blocks in doublings(limits.chunk // size):
                if blocks >= requests:
                    runner.store(runner.prompts.view(blocks * size, requests))
    return specs
