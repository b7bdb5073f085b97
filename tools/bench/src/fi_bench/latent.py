"""Latent attention problems, dense and sparse, and the indexer that chooses a sparse one's keys."""

from dataclasses import dataclass
from functools import cached_property

import torch

from fi_bench.attention import FP8, Attention
from fi_bench.row import Check, Inputs, dtype_label, random_inputs

# Hopper's FP8 products keep about 13 bits of their sums, so scores this close, relative to the largest, may swap.
SCORE_TOLERANCE = 2**-9


@dataclass(frozen=True)
class Latent(Attention):
    """One shared head, whose values are the first `v_dim` features of its keys. The inputs are `q` and the cache."""

    heads: int = 16
    kv_heads: int = 1
    qk_dim: int = 576
    v_dim: int = 512
    page_size: int = 64

    @property
    def scale(self) -> float:
        return float(self.qk_dim**-0.5)

    @property
    def kv_bytes(self) -> int:
        return sum(self.kv_lens) * self.qk_dim * self.kv_dtype.itemsize

    @property
    def model_label(self) -> str:
        cache = " fp8 cache" if self.fp8_kv else ""
        return f"h{self.heads} d{self.qk_dim}/{self.v_dim} page{self.page_size} {dtype_label(self.dtype)}{cache}"

    def make_inputs(self, device: torch.device) -> Inputs:
        shapes = (sum(self.q_lens), self.heads, self.qk_dim), (sum(self._page_counts), self.page_size, self.qk_dim)
        q, cache = random_inputs(self.dtype, *shapes)(device)
        return q, cache.to(self.kv_dtype)

    def expect_latent(self, q: torch.Tensor, cache: torch.Tensor, precision: torch.dtype | None = None) -> Check:
        keys = cache[:, :, None]
        return self.expect(q, keys, keys[..., : self.v_dim], precision)

    def slots_of(self, request: int, keys: torch.Tensor) -> torch.Tensor:
        pages = self.pages_by_request[request].to(keys.device)
        return (pages[keys // self.page_size] * self.page_size + keys % self.page_size).int()


@dataclass(frozen=True)
class Sparse(Latent):
    """Each query attends to `top_k` of the keys up to its own, in no order. It has at least that many."""

    top_k: int = 2048

    @property
    def kv_bytes(self) -> int:
        return sum(min(kv, q * self.top_k) for q, kv in self._lengths) * self.qk_dim * self.kv_dtype.itemsize

    @property
    def flops(self) -> float:
        return 2 * self.heads * (self.qk_dim + self.v_dim) * sum(self.q_lens) * self.top_k

    @cached_property
    def chosen_by_request(self) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        draws = (torch.rand(q, kv, generator=generator).add(1).tril(kv - q) for q, kv in self._lengths)
        return [draw.topk(self.top_k).indices for draw in draws]

    def visible(self, request: int, queries: torch.Tensor) -> torch.Tensor:
        chosen = self.chosen_by_request[request].to(queries.device)[queries]
        return chosen.new_zeros(len(queries), self.kv_lens[request], dtype=torch.bool).scatter(1, chosen, True)

    def slots(self, device: torch.device) -> torch.Tensor:
        return torch.cat([self.slots_of(*pair) for pair in enumerate(self.chosen_by_request)]).to(device)


@dataclass(frozen=True)
class Indexer(Latent):
    """The inputs are FP8 queries, the index cache and the heads' weights."""

    heads: int = 64
    qk_dim: int = 128
    v_dim: int = 0
    top_k: int = 2048

    @property
    def kv_bytes(self) -> int:
        return sum(self.kv_lens) * (self.qk_dim + 4)

    def make_inputs(self, device: torch.device) -> Inputs:
        q, keys = (x.to(FP8) for x in super().make_inputs(device))
        scales = torch.rand(keys.shape[:2], device=device) + 0.5
        cache = torch.cat([keys.flatten(1).view(torch.uint8), scales.view(torch.uint8)], 1)
        return q, cache.view(len(keys), self.page_size, 1, -1), torch.randn(q.shape[:2], device=device)

    def expect_slots(self, q: torch.Tensor, cache: torch.Tensor, weights: torch.Tensor) -> Check:
        """Checks the first and the last query of every request, by the scores of their slots, so that ties are free."""
        keys, scales = torch.split(cache.flatten(1), [self.page_size * self.qk_dim, self.page_size * 4], 1)
        keys, scales = keys.reshape(-1, self.qk_dim), scales.contiguous().view(torch.float32).flatten()
        expected = {}
        for request, (q_len, kv_len) in enumerate(self._lengths):
            for query in {0, q_len - 1}:
                row = sum(self.q_lens[:request]) + query
                slots = self.slots_of(request, torch.arange(kv_len - q_len + query + 1, device=q.device))
                products = q[row].float() @ keys[slots].view(FP8).float().T
                expected[row] = slots, weights[row] @ products.relu() * scales[slots]

        def check(output: torch.Tensor) -> None:
            for row, (slots, scores) in expected.items():
                chosen = scores[torch.isin(slots, output[row])]
                assert len(chosen) == min(self.top_k, len(slots)), f"query {row} has {len(chosen)} of its own slots"
                shortfall = scores.topk(len(chosen)).values - chosen.sort(descending=True).values
                assert shortfall.max() <= SCORE_TOLERANCE * scores.abs().max(), f"query {row} lacks a better key"

        return check
