"""An attention problem: its inputs, its size and its expected output."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import torch

from fi_bench.row import Check, Inputs, draw_dtype, dtype_label, random_inputs
from fi_core.testing import assert_matches

FP8 = torch.float8_e4m3fn
CHECKED_QUERIES = 256
MODEL_HEADS = (  # query heads, KV heads, head size
    (9, 3, 64),  # SmolLM2-135M
    (32, 8, 64),  # Llama-3.2-1B
    (64, 8, 64),  # gpt-oss
    (32, 32, 128),  # Llama-2-7B
    (24, 8, 128),  # Llama-3.2-3B
    (32, 8, 128),  # Llama-3.1-8B
    (64, 8, 128),  # Llama-3.1-70B
    (8, 1, 128),  # the same over 8 GPUs
    (28, 4, 128),  # Qwen2.5-7B
    (40, 8, 128),  # Qwen3-14B
    (32, 4, 128),  # Qwen3-30B-A3B
    (16, 8, 256),  # Gemma-2-9B
)


class PageTables(NamedTuple):
    indptr: torch.Tensor
    page_ids: torch.Tensor
    last_page_len: torch.Tensor


@dataclass(frozen=True)
class Attention:
    """KV is ragged without a `page_size`. Each request has at least as many keys as queries."""

    q_lens: list[int]
    kv_lens: list[int]
    heads: int = 32
    kv_heads: int = 8
    qk_dim: int = 128
    v_dim: int = 128
    page_size: int = 0
    dtype: torch.dtype = torch.bfloat16
    fp8_kv: bool = False
    window: int | None = None  # how many keys a query sees before its own
    mask: Literal["causal", "none", "blocks", "random", "tree"] = "causal"
    block: int = 1  # under a mask of blocks, a query sees its own block and every earlier one
    shared_pages: int = 0  # every request starts with the same ones

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_kv else self.dtype

    @property
    def needs_custom_mask(self) -> bool:
        return self.mask not in ("causal", "none")

    @property
    def kv_bytes(self) -> int:
        """Counts the keys that some query sees, and shared ones once."""
        keys = sum(kv if self.window is None else min(kv, q + self.window) for q, kv in self._lengths)
        keys -= (len(self.kv_lens) - 1) * self.shared_pages * self.page_size
        return keys * self.kv_heads * (self.qk_dim + self.v_dim) * self.kv_dtype.itemsize

    @property
    def q_and_out_bytes(self) -> int:
        return sum(self.q_lens) * self.heads * (self.qk_dim + self.v_dim) * self.dtype.itemsize

    @property
    def flops(self) -> float:
        """A custom mask spares no work. Over ragged KV the causal diagonal counts half, by convention."""
        if self.mask == "blocks":
            ends = (
                ((torch.arange(kv - q, kv) // self.block + 1) * self.block).clamp(max=kv) for q, kv in self._lengths
            )
            scores: float = sum(int(end.sum()) for end in ends)
        elif self.mask != "causal":
            scores = sum(q * kv for q, kv in self._lengths)
        else:
            seen = torch.cat([torch.arange(kv - q, kv) + 1 for q, kv in self._lengths])
            scores = int((seen if self.window is None else seen.clamp(max=self.window + 1)).sum())
            scores -= 0 if self.page_size else len(seen) / 2
        return 2 * self.heads * (self.qk_dim + self.v_dim) * scores

    @property
    def model_label(self) -> str:
        paging = f" page{self.page_size}" if self.page_size else ""
        options = (" fp8 KV" if self.fp8_kv else "") + ("" if self.window is None else f" window{self.window}")
        return f"h{self.heads}/{self.kv_heads} d{self.qk_dim}{paging} {dtype_label(self.dtype)}{options}"

    @cached_property
    def pages_by_request(self) -> list[torch.Tensor]:
        """Pages scattered over the pool, drawn once so that every contender reads the same addresses."""
        pool = torch.randperm(sum(self._page_counts), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
        shared, *own = torch.split(pool, self._page_counts)
        return [torch.cat([shared, pages]) for pages in own]

    @cached_property
    def masks_by_request(self) -> list[torch.Tensor]:
        """For a custom mask: which of a request's last `q_len` keys each query sees. It sees all earlier ones."""
        generator = torch.Generator().manual_seed(0)
        masks = [torch.eye(length, dtype=torch.bool) for length in self.q_lens]
        for mask in masks:
            if self.mask == "random":
                mask |= torch.rand(mask.shape, generator=generator) < 0.5
            else:
                for node in range(1, len(mask)):  # it sees what its parent sees
                    mask[node] |= mask[torch.randint(node, (), generator=generator)]
        return masks

    def visible(self, request: int, queries: torch.Tensor) -> torch.Tensor:
        """Which of the request's keys each of these `queries` sees."""
        earlier = self.kv_lens[request] - self.q_lens[request]
        if self.mask in ("random", "tree"):
            own = self.masks_by_request[request].to(queries.device)[queries]
            return torch.nn.functional.pad(own, (earlier, 0), value=True)
        keys = torch.arange(self.kv_lens[request], device=queries.device)
        if self.mask != "causal":
            block = self.block if self.mask == "blocks" else len(keys)
            return (queries[:, None] + earlier) // block >= keys // block
        age = queries[:, None] + earlier - keys
        return age >= 0 if self.window is None else (age >= 0) & (age <= self.window)

    def page_tables(self, device: torch.device, part: slice = slice(None)) -> PageTables:
        """Lists that `part` of each request's pages."""
        pages = [pages[part] for pages in self.pages_by_request]
        return PageTables(
            indptr(list(map(len, pages)), device),
            torch.cat(pages).to(device),
            int32([(length - 1) % self.page_size + 1 for length in self.kv_lens], device),
        )

    def block_table(self, device: torch.device) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(self.pages_by_request, batch_first=True).to(device)

    def with_drawn_model(self, rng: random.Random) -> "Attention":
        heads, kv_heads, dim = rng.choice(MODEL_HEADS)
        problem = replace(self, heads=heads, kv_heads=kv_heads, qk_dim=dim, v_dim=dim, dtype=draw_dtype(rng))
        if (problem.dtype, dim) != (torch.bfloat16, 128):  # FlashInfer needs a build for each combination
            return problem
        window = max(self.kv_lens) // rng.randint(2, 8) if rng.random() < 0.3 else None
        return replace(problem, window=window, fp8_kv=self.page_size > 0 and rng.random() < 0.3)

    def make_inputs(self, device: torch.device) -> Inputs:
        slots = (sum(self._page_counts), self.page_size) if self.page_size else (sum(self.kv_lens),)
        q_shape = (sum(self.q_lens), self.heads, self.qk_dim)
        kv_shapes = [(*slots, self.kv_heads, dim) for dim in (self.qk_dim, self.v_dim)]
        q, k, v = random_inputs(self.dtype, q_shape, *kv_shapes)(device)
        return q, k.to(self.kv_dtype), v.to(self.kv_dtype)

    def expect(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, precision: torch.dtype | None = None) -> Check:
        """Checks the first, the last and a sample of the other queries of every request.

        `precision` is the one in which the contender multiplies, where that is not q's.
        """
        rng = random.Random(0)
        per_request = max(8, CHECKED_QUERIES // len(self.q_lens))
        samples = [sorted({0, n - 1, *rng.sample(range(n), min(n, per_request))}) for n in self.q_lens]
        # One copy to the device for all requests, because each copy waits for the GPU.
        sampled = torch.tensor([query for sample in samples for query in sample], device=q.device)
        keys, values = self._by_request(k.to(q.dtype)), self._by_request(v.to(q.dtype))
        expected = []
        for request, queries in enumerate(torch.split(sampled, list(map(len, samples)))):
            rows, visible = queries + sum(self.q_lens[:request]), self.visible(request, queries)
            operands = q[rows], next(keys), next(values)
            exact = _attend(visible, torch.float32, *(operand.float() for operand in operands))
            expected.append((rows, exact, _attend(visible, precision or q.dtype, *operands)))
        rows, exact, baseline = (torch.cat(column) for column in zip(*expected, strict=True))

        def check(output: torch.Tensor) -> None:
            output = output.reshape(len(q), self.heads, self.v_dim)
            assert output.isfinite().all(), "the output holds NaN or infinity"
            assert_matches(output[rows], exact, baseline)

        return check

    @property
    def _lengths(self) -> Iterator[tuple[int, int]]:
        return zip(self.q_lens, self.kv_lens, strict=True)

    @cached_property
    def _page_counts(self) -> list[int]:
        """Of the shared pages, then of each request's own."""
        return [self.shared_pages, *(-(-length // self.page_size) - self.shared_pages for length in self.kv_lens)]

    def _by_request(self, kv: torch.Tensor) -> Iterator[torch.Tensor]:
        if not self.page_size:
            return iter(torch.split(kv, self.kv_lens))
        tables = zip(self.block_table(kv.device), self.pages_by_request, self.kv_lens, strict=True)
        return (kv[row[: len(pages)]].flatten(0, 1)[:length] for row, pages, length in tables)


def _attend(
    visible: torch.Tensor, precision: torch.dtype, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> torch.Tensor:
    """Textbook attention with its steps rounded to `precision`, sharing no code with the library's own reference."""

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.to(precision).to(x.dtype)

    grouped = rounded(q).reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = rounded(torch.einsum("qhgd,khd->hgqk", grouped, k) * q.shape[-1] ** -0.5)
    return rounded(torch.einsum("hgqk,khd->qhgd", scores.where(visible, -torch.inf).softmax(-1), v)).flatten(1, 2)


def int32(values: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def indptr(lengths: list[int], device: torch.device) -> torch.Tensor:
    return int32(list(accumulate(lengths, initial=0)), device)
