"""Runs one step on the device: the model over a paged cache, then sampling. Decode steps replay a CUDA graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention import Batch, append_paged_kv_cache, attention
from fi_core import Card, Spec, dry_run, unobserved
from fi_core.ops import top_k_top_p_sampling_from_logits

from .config import ModelConfig
from .model import Llama
from .scheduler import Chunk, Limits
from .step import Step, StepBuffer


class Output(NamedTuple):
    """For each request, the logits after its last token and the token drawn from them."""

    logits: Tensor
    tokens: Tensor


class Runner:
    def __init__(self, model: Llama, limits: Limits) -> None:
        config = model.config
        self.model, self.limits = model, limits
        self.buffer = StepBuffer(limits, config.vocab_size, model.device)
        shape = (config.layers, 2, limits.pages, limits.page_size, config.kv_heads, config.head_size)
        self.cache = [(keys, values) for keys, values in torch.empty(shape, dtype=model.dtype, device=model.device)]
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

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            pages = self.cache[layer]
            append_paged_kv_cache(
                k, v, step.batch_indices, step.positions, pages, step.page_ids, step.kv_indptr, step.last_page_len
            )
            return attention(q, *pages, batch, causal=True)

        hidden = self.model.hidden_states(step.tokens, step.positions, attend)
        logits = self.model.logits(hidden if step.is_decode else hidden.index_select(0, step.q_indptr[1:] - 1))
        scaled = logits / step.temperature[:, None]
        tokens = top_k_top_p_sampling_from_logits(scaled, step.top_k, step.top_p, seed=step.seed, offset=step.offset)
        return Output(logits, tokens)

    def capture_graphs(self) -> None:
        sizes = _batch_sizes(self.limits)
        self.buffer.upload([], padding=sizes[-1])
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(sizes):  # the largest first, so that the others fit in its memory
            step = self.buffer.view(size, size)
            with unobserved():
                self.forward(step)  # cuBLAS must set itself up outside a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                self.graphs[size] = graph, self.forward(step)


def kernel_specs(config: ModelConfig, limits: Limits, dtype: torch.dtype, card: str | Card) -> list[Spec]:
    """List the kernels that any step within `limits` can use on `card`. Needs no GPU and no weights."""
    runner = Runner(Llama(replace(config, layers=1), dtype, "meta"), limits)
    # Kernels change only between broad regimes of batch size and tokens per request, so doubling meets them all.
    with dry_run(card) as specs:
        for requests in _batch_sizes(limits):
            for extra_tokens in [0, *_doublings(limits.chunk - requests)]:
                runner.forward(runner.buffer.view(requests + extra_tokens, requests))
    return specs


def _batch_sizes(limits: Limits) -> list[int]:
    return _doublings(min(limits.max_batch, limits.chunk))


def _doublings(last: int) -> list[int]:
    """Return 1, 2, 4 and so on, ending with `last`."""
    return sorted({min(2**exponent, last) for exponent in range(last.bit_length() + 1)})
