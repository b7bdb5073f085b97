"""Runs one step on the device: the model over a paged cache, then sampling. Decode steps replay a CUDA graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention import Batch, attention
from fi_core import Card, Spec, dry_run
from fi_core.ops import sample

from .cache import cached_pass, new_cache
from .config import ModelConfig
from .graphs import capture, doublings, try_products
from .model import Llama
from .scheduler import Chunk, Limits
from .step import Step, StepBuffer


class Output(NamedTuple):
    """For each request, the logits after its last token and the token drawn from them."""

    logits: Tensor
    tokens: Tensor


class Runner:
    """Owns the cache and the graphs, and turns a step of chunks into logits and sampled tokens."""

    def __init__(self, model: Llama, limits: Limits) -> None:
        model.prepare()
        self.model, self.limits = model, limits
        self.buffer = StepBuffer(limits, model.device)
        self.cache = new_cache(model, limits)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Output]] = {}

    def run(self, chunks: Sequence[Chunk]) -> Output:
        """Compute one step. The output is valid until the next one."""
        requests, tokens = len(chunks), sum(chunk.stop - chunk.start for chunk in chunks)
        if tokens > requests or not self.graphs:
            self.buffer.upload(chunks)
            return self.forward(self.buffer.view(tokens, requests))
        size = min(size for size in self.graphs if size >= requests)
        self.buffer.upload(chunks, padding=size - requests)
        graph, output = self.graphs[size]
        graph.replay()
        return Output(output.logits[:requests], output.tokens[:requests])

    def forward(self, step: Step) -> Output:
        q_indptr = None if step.is_decode else step.q_indptr
        batch = Batch.paged(step.kv_indptr, step.page_ids, step.last_page_len, q_indptr)
        hidden = cached_pass(
            self.model, self.cache, step.rows, lambda q, k, v, pages: attention(q, *pages, batch, causal=True)
        )
        logits = self.model.logits(hidden if step.is_decode else hidden.index_select(0, step.q_indptr[1:] - 1))
        tokens = sample(
            logits, temperature=step.temperature, top_k=step.top_k, top_p=step.top_p, seed=step.seed, offset=step.offset
        )
        if self.model.ranks:
            self.model.ranks.agree(tokens)
        return Output(logits, tokens)

    def capture_graphs(self) -> None:
        sizes = _batch_sizes(self.limits)
        self.buffer.upload([], padding=sizes[-1])
        self.graphs = capture(lambda size: self.forward(self.buffer.view(size, size)), sizes)


def kernel_specs(config: ModelConfig, limits: Limits, dtype: torch.dtype, card: str | Card) -> list[Spec]:
    """List the kernels that any step within `limits` can use on `card`. Needs no GPU and no weights."""
    with dry_run(card) as specs:
        runner = Runner(Llama(replace(config, layers=1), dtype, "meta"), limits)
        try_products(runner.model, limits.chunk, _batch_sizes(limits)[-1])
        # Other kernels change only between broad regimes of batch size and request length, so doubling meets them all.
        for requests in _batch_sizes(limits):
            for extra_tokens in [0, *doublings(limits.chunk - requests)]:
                runner.forward(runner.buffer.view(requests + extra_tokens, requests))
    return specs


def _batch_sizes(limits: Limits) -> list[int]:
    return doublings(min(limits.max_batch, limits.chunk))
