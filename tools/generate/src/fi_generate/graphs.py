"""What an engine does on a GPU before its first step: building kernels and capturing CUDA graphs."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

import fi_core
from fi_core.sizes import ceil_div

from .model import Llama

_Result = TypeVar("_Result")


def build_kernels(specs: Sequence[fi_core.Spec]) -> None:
    # The call that needs a missing kernel falls back to a general one, or raises this again.
    with contextlib.suppress(fi_core.KernelUnavailableError):
        fi_core.build(specs)


def capture(step: Callable[[int], _Result], sizes: Sequence[int]) -> dict[int, tuple[torch.cuda.CUDAGraph, _Result]]:
    """Return a graph of `step(size)` for each size, with the tensors that it fills. Each step also runs once."""
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    for size in sorted(sizes, reverse=True):  # the largest first, so that the others fit in its memory
        with fi_core.unobserved():
            step(size)  # cuBLAS must set itself up outside a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            graphs[size] = graph, step(size)
    return graphs


def try_products(model: Llama, tokens: int, logit_rows: int, step: int = 1) -> None:
    """Run the products on up to so many rows, in multiples of `step`. Their kernels change with the count of tiles."""

    def counts(most: int) -> set[int]:
        return {ceil_div(rows, step) * step for rows in (*range(8, min(most, 256), 8), *range(256, most, 32), most)}

    for rows in sorted(counts(tokens)):
        model.hidden_states(model.embedding.new_empty(rows, dtype=torch.int32), lambda _, q, k, v: q.new_empty(q.shape))
    for rows in sorted(counts(logit_rows)):
        model.logits(model.embedding.new_empty(rows, model.config.hidden_size))


def doublings(last: int) -> list[int]:
    """Return 1, 2, 4 and so on, ending with `last`."""
    return sorted({min(2**exponent, last) for exponent in range(last.bit_length() + 1)})
