"""Inputs for the tests that import `flashinfer`, and an oracle that shares no code with the library."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention

from fi_core.testing import assert_matches

HEADS, KV_HEADS, SIZE, SLOTS = 4, 2, 64, 200
SIZES = HEADS, KV_HEADS, SIZE, 1  # the last is the page size
DTYPE = torch.float16


def ints(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def offsets(lengths, device="cpu"):
    return ints([0, *itertools.accumulate(lengths)], device)


def normal(*shape, device):
    return torch.randn(shape, dtype=DTYPE, device=device)


def random_cache(device):
    return tuple(normal(2, SLOTS, 1, KV_HEADS, SIZE, device=device))


def random_slots(lengths, device):
    return torch.randperm(SLOTS, dtype=torch.int32, device=device)[: sum(lengths)]


def causal(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def assert_attends(out, q, cache, slots, q_lens, kv_lens, masks=None, scale=None):
    """`cache` has pages of one token. Masks are causal by default."""
    masks = masks or list(map(causal, q_lens, kv_lens))
    expected = []
    for dtype in torch.float64, DTYPE:
        parts = []
        for rows, own, mask in zip(q.split(q_lens), slots.long().split(kv_lens), masks, strict=True):
            rows, k, v = (x.cpu().transpose(0, 1).to(dtype) for x in (rows, cache[0][own, 0], cache[1][own, 0]))
            parts.append(scaled_dot_product_attention(rows[None], k[None], v[None], mask, scale=scale, enable_gqa=True))
        expected.append(torch.cat(parts, 2)[0].transpose(0, 1))
    assert_matches(out, *expected)


def replayable(run, device):
    """`run` as engines repeat it: from a CUDA graph, where there is a GPU."""
    run()
    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    def replay():
        graph.replay()
        return out

    return replay
