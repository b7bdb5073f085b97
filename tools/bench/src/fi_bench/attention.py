"""A causal attention problem: its inputs, its expected output, and how each library is asked to solve it."""

import random
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fi_bench.row import Call, Check, Inputs, draw_dtype, dtype_label, random_inputs
from fi_core.testing import assert_matches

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

    @property
    def kv_bytes(self) -> int:
        return sum(self.kv_lens) * self.kv_heads * (self.qk_dim + self.v_dim) * self.dtype.itemsize

    @property
    def q_and_out_bytes(self) -> int:
        return sum(self.q_lens) * self.heads * (self.qk_dim + self.v_dim) * self.dtype.itemsize

    @property
    def flops_per_score(self) -> int:
        return 2 * self.heads * (self.qk_dim + self.v_dim)

    @property
    def model_label(self) -> str:
        paging = f" page{self.page_size}" if self.page_size else ""
        return f"h{self.heads}/{self.kv_heads} d{self.qk_dim}{paging} {dtype_label(self.dtype)}"

    @cached_property
    def pages_by_request(self) -> tuple[torch.Tensor, ...]:
        """Pages scattered over the pool, drawn once so that every contender reads the same addresses."""
        counts = [-(-length // self.page_size) for length in self.kv_lens]
        pool = torch.randperm(sum(counts), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
        return torch.split(pool, counts)

    def page_tables(self, device: torch.device) -> PageTables:
        return PageTables(
            _indptr([len(pages) for pages in self.pages_by_request], device),
            torch.cat(self.pages_by_request).to(device),
            _int32([(length - 1) % self.page_size + 1 for length in self.kv_lens], device),
        )

    def block_table(self, device: torch.device) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(self.pages_by_request), batch_first=True).to(device)

    def with_drawn_model(self, rng: random.Random) -> "Attention":
        heads, kv_heads, dim = rng.choice(MODEL_HEADS)
        return replace(self, heads=heads, kv_heads=kv_heads, qk_dim=dim, v_dim=dim, dtype=draw_dtype(rng))

    def make_inputs(self, device: torch.device) -> Inputs:
        slots = (sum(map(len, self.pages_by_request)), self.page_size) if self.page_size else (sum(self.kv_lens),)
        q_shape = (sum(self.q_lens), self.heads, self.qk_dim)
        kv_shapes = [(*slots, self.kv_heads, dim) for dim in (self.qk_dim, self.v_dim)]
        return random_inputs(self.dtype, q_shape, *kv_shapes)(device)

    def expect(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Check:
        """Checks the first, the last and a sample of the other queries of every request."""
        rng = random.Random(0)
        per_request = max(8, CHECKED_QUERIES // len(self.q_lens))
        expected = []
        for request, (q_len, kv_len) in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            sample = {0, q_len - 1, *rng.sample(range(q_len), min(q_len, per_request))}
            queries = torch.tensor(sorted(sample), device=q.device)
            rows, positions = queries + sum(self.q_lens[:request]), queries + kv_len - q_len
            operands = q[rows], self._tokens_of(request, k), self._tokens_of(request, v)
            exact = _attend(positions, *(operand.float() for operand in operands))
            expected.append((rows, exact, _attend(positions, *operands)))
        rows, exact, baseline = (torch.cat(column) for column in zip(*expected, strict=True))

        def check(output: torch.Tensor) -> None:
            output = output.reshape(len(q), self.heads, self.v_dim)
            assert output.isfinite().all(), "the output holds NaN or infinity"
            assert_matches(output[rows], exact, baseline)

        return check

    def _tokens_of(self, request: int, kv: torch.Tensor) -> torch.Tensor:
        if self.page_size:
            return kv[self.pages_by_request[request].to(kv.device)].flatten(0, 1)[: self.kv_lens[request]]
        return kv.narrow(0, sum(self.kv_lens[:request]), self.kv_lens[request])

    # The contenders. The first three serve both fi_attention and FlashInfer, whose wrappers share their names.

    def ragged_wrapper(self, library: Any, device: torch.device, **options: Any) -> Call:
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(_workspace(device), **options)
        indptrs = _indptr(self.q_lens, device), _indptr(self.kv_lens, device)
        wrapper.plan(*indptrs, self.heads, self.kv_heads, self.qk_dim, self.v_dim, causal=True, q_data_type=self.dtype)
        return lambda q, k, v: wrapper.run(q, k, v)

    def paged_wrapper(self, library: Any, device: torch.device, **options: Any) -> Call:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(_workspace(device), **options)
        tables = _indptr(self.q_lens, device), *self.page_tables(device)
        sizes = self.heads, self.kv_heads, self.qk_dim, self.page_size
        wrapper.plan(*tables, *sizes, causal=True, q_data_type=self.dtype)
        return lambda q, k, v: wrapper.run(q, (k, v))

    def decode_wrapper(self, library: Any, device: torch.device) -> Call:
        wrapper, plan = self.unplanned_decode(library, device, self.page_tables(device))
        plan()
        return lambda q, k, v: wrapper.run(q, (k, v))

    def unplanned_decode(self, library: Any, device: torch.device, tables: PageTables) -> tuple[Any, Call]:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(_workspace(device), use_tensor_cores=True, backend="fa2")
        sizes = self.heads, self.kv_heads, self.qk_dim, self.page_size
        return wrapper, partial(wrapper.plan, *tables, *sizes, q_data_type=self.dtype)

    def xqa(self, flashinfer: Any, device: torch.device) -> Call:
        decode = flashinfer.decode.xqa_batch_decode_with_kv_cache
        layout = _workspace(device), self.block_table(device), _int32(self.kv_lens, device), max(self.kv_lens)
        return lambda q, k, v: decode(q, (k, v), *layout, bmm1_scale=self.qk_dim**-0.5)

    def fa4(self, flash_attn: Any, device: torch.device) -> Call:
        layout = {
            "cu_seqlens_q": _indptr(self.q_lens, device),
            "max_seqlen_q": max(self.q_lens),
            "max_seqlen_k": max(self.kv_lens),
        }
        if self.page_size:
            layout |= {"page_table": self.block_table(device), "seqused_k": _int32(self.kv_lens, device)}
        else:
            layout |= {"cu_seqlens_k": _indptr(self.kv_lens, device)}
        return lambda q, k, v: flash_attn.flash_attn_varlen_func(q, k, v, causal=True, **layout)[0]

    def cudnn(self, device: torch.device) -> Call:
        """Needs ragged KV and one length for all queries and keys."""

        def call(*qkv: torch.Tensor) -> torch.Tensor:
            q, k, v = (x.view(len(self.q_lens), -1, *x.shape[1:]).transpose(1, 2) for x in qkv)
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return out.transpose(1, 2)

        return call


def _attend(positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Textbook attention in the operands' precision, sharing no code with the library's own reference."""
    grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * q.shape[-1] ** -0.5
    future = torch.arange(len(k), device=k.device) > positions[:, None]
    return torch.einsum("hgqk,khd->qhgd", scores.masked_fill(future, -torch.inf).softmax(-1), v).flatten(1, 2)


def _int32(values: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _indptr(lengths: list[int], device: torch.device) -> torch.Tensor:
    return _int32(list(accumulate(lengths, initial=0)), device)


def _workspace(device: torch.device) -> torch.Tensor:
    """Only FlashInfer needs it large, and zeroed for the semaphores of XQA."""
    return torch.zeros(512 << 20 if device.type == "cuda" else 1 << 10, dtype=torch.uint8, device=device)
