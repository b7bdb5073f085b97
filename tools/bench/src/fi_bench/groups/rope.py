"""What lies between a layer's projection and its attention: Q/K norm, RoPE and the cache write."""

import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fi_bench.row import Call, Check, Inputs, Row, draw_dtype, draw_size, dtype_label, using
from fi_core.testing import assert_matches

FP8 = torch.float8_e4m3fn
PAGE_SIZE = 16
# FlashInfer computes its angles in fp32, and would fail the check at far positions.
MAX_POSITION = 1024
CHECKED_TOKENS = 32
MLA_ROTARY, MLA_LATENT = 64, 512
MODELS = ((9, 3, 64), (14, 2, 64), (16, 8, 128), (28, 4, 128), (32, 8, 128), (64, 8, 64), (64, 4, 128), (16, 8, 256))
ROTATIONS = [
    f"{name}{twin}"
    for name in (
        "apply_rope",
        "apply_rope_pos_ids",
        "apply_llama31_rope",
        "apply_llama31_rope_pos_ids",
        "apply_rope_with_cos_sin_cache",
    )
    for twin in ("", "_inplace")
]


class Tables(NamedTuple):
    """What all layers of a step share, and so do all sets of inputs."""

    indptr: Tensor
    offsets: Tensor
    batch_indices: Tensor
    positions: Tensor
    kv_indices: Tensor
    kv_indptr: Tensor
    last_page_len: Tensor
    slots: Tensor
    cos_sin: Tensor
    norm_weight: Tensor


@dataclass(frozen=True)
class Step:
    """Up to 128 tokens are decodes. More are that many equal chunks of prompts."""

    tokens: int
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    dtype: torch.dtype = torch.bfloat16

    @property
    def requests(self) -> int:
        return min(self.tokens, 128)

    @property
    def pages(self) -> int:
        """Those that can be written: each request's chunk starts anywhere in a page."""
        return self.requests * ((math.ceil(self.tokens / self.requests) + PAGE_SIZE - 2) // PAGE_SIZE + 1)

    def nbytes(self, heads: int, written_bytes: int = 2) -> int:
        return self.tokens * heads * self.size * (self.dtype.itemsize + written_bytes)

    def projection(self, device: torch.device) -> Tensor:
        return torch.randn(self.tokens, self.heads + 2 * self.kv_heads, self.size, dtype=self.dtype, device=device)

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        return qkv.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], 1)

    def cache(self, device: torch.device, dtype: torch.dtype, *row: int) -> Tensor:
        return torch.zeros(self.pages, PAGE_SIZE, *(row or (self.kv_heads, self.size)), dtype=dtype, device=device)

    def inputs(self, device: torch.device, cache_dtype: torch.dtype | None = None) -> Inputs:
        return self.projection(device), *(self.cache(device, cache_dtype or self.dtype) for _ in range(2))

    @functools.cache  # noqa: B019
    def tables(self, device: torch.device, rotary_size: int = 0) -> Tables:
        generator, requests = torch.Generator().manual_seed(0), self.requests
        indptr = torch.arange(requests + 1) * self.tokens // requests
        offsets = torch.randint(MAX_POSITION // 2, (requests,), generator=generator)
        batch_indices = torch.arange(requests).repeat_interleave(indptr.diff())
        positions = torch.arange(self.tokens) + (offsets - indptr[:-1])[batch_indices]
        lengths = offsets + indptr.diff()
        kv_indptr = functional.pad(((lengths - 1) // PAGE_SIZE + 1).cumsum(0), (1, 0))
        # Only the pages that this step writes need to exist.
        written, nth_written = torch.unique(kv_indptr[batch_indices] + positions // PAGE_SIZE, return_inverse=True)
        pages = torch.randperm(self.pages, generator=generator)[: len(written)]
        kv_indices = torch.zeros(int(kv_indptr[-1]), dtype=torch.int64).index_put((written,), pages)
        slots = pages[nth_written] * PAGE_SIZE + positions % PAGE_SIZE
        indices = indptr, offsets, batch_indices, positions, kv_indices, kv_indptr, (lengths - 1) % PAGE_SIZE + 1, slots
        angles = torch.outer(torch.arange(MAX_POSITION), frequencies(rotary_size or self.size))
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(device, torch.float32)
        weight = torch.randn(self.size, generator=generator).to(device, self.dtype)
        return Tables._make([*(x.to(device, torch.int32) for x in indices), cos_sin, weight])


def frequencies(size: int, is_llama: bool = False) -> Tensor:
    """Those of the functions' default arguments."""
    plain = torch.pow(5e5 if is_llama else 1e4, -torch.arange(0, size, 2, dtype=torch.float64) / size)
    return torch.lerp(plain / 8, plain, ((plain * 8192 / math.tau - 1) / 3).clamp(0, 1)) if is_llama else plain


def rotated(x: Tensor, positions: Tensor, is_llama: bool = False) -> Tensor:
    angles = torch.outer(positions, frequencies(x.shape[-1], is_llama).to(x.device))[:, None]
    cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def expecting(step: Step, formula: Callable[..., Sequence[Tensor]], caches: int = 0) -> Callable[..., Check]:
    """Holds some tokens of each output to `formula(first input, positions)`. The last `caches` outputs are paged."""

    def expect(data: Tensor, *_: Tensor) -> Check:
        tables = step.tables(data.device)
        tokens = torch.linspace(0, step.tokens - 1, CHECKED_TOKENS, device=data.device).long()
        results = [formula(x, tables.positions[tokens]) for x in (data[tokens].float(), data[tokens])]

        def check(outputs: Sequence[Tensor]) -> None:
            for index, (output, exact, baseline) in enumerate(zip(outputs, *results, strict=True)):
                rows = output[tokens] if index < len(outputs) - caches else output.flatten(0, 1)[tables.slots[tokens]]
                assert_matches(rows, exact.reshape(rows.shape), baseline.reshape(rows.shape).to(rows.dtype))

        return check

    return expect


def row(step: Step, name: str, setup: Callable[..., Call], **fields: Any) -> Row:
    fields = {"ours": using("fi_attention", setup), "peers": {"fi": using("flashinfer", setup)}, **fields}
    return Row(group="rope", name=f"{name} {step.tokens}x{step.heads}/{step.kv_heads}x{step.size}", **fields)


def rotation(name: str, step: Step) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        rotate, tables = getattr(library, name), step.tables(device)
        where = (tables.positions,) if "pos_ids" in name else (tables.indptr, tables.offsets)

        def call(qkv: Tensor) -> Sequence[Tensor]:
            q, k, _ = step.split(qkv)
            arguments = (tables.positions, q, k, step.size, tables.cos_sin) if "cos_sin" in name else (q, k, *where)
            return rotate(*arguments) or (q, k)

        return call

    def formula(qkv: Tensor, positions: Tensor) -> Sequence[Tensor]:
        return step.split(rotated(qkv, positions, "llama" in name))[:2]

    return row(
        step,
        name,
        setup,
        make_inputs=lambda device: (step.projection(device),),
        expect=expecting(step, formula),
        nbytes=step.nbytes(step.heads + step.kv_heads),
    )


def quantization(step: Step, appends: bool, is_mla: bool = False) -> Row:
    """Half of a GQA head rotates. MLA's one key head is its value too."""
    step = replace(step, kv_heads=1, size=MLA_ROTARY + MLA_LATENT) if is_mla else step
    rotary = MLA_ROTARY if is_mla else step.size // 2
    name = "rope_quantize_fp8_append_paged_kv_cache" if appends else "mla_" * is_mla + "rope_quantize_fp8"

    def make_inputs(device: torch.device) -> Inputs:
        if appends and is_mla:
            return step.projection(device), *(step.cache(device, FP8, size) for size in (MLA_LATENT, MLA_ROTARY))
        return step.inputs(device, FP8) if appends else (step.projection(device),)

    def setup(library: Any, device: torch.device, **options: bool) -> Call:
        quantize, tables = getattr(library, name), step.tables(device, rotary)
        lookup = tables.kv_indices, tables.kv_indptr, tables.batch_indices, tables.positions

        def call(qkv: Tensor, *cache: Tensor) -> Sequence[Tensor]:
            q, k, v = step.split(qkv)
            k = k[:, 0] if is_mla else k
            parts, angles = (q[..., :rotary], k[..., :rotary], q[..., rotary:], k[..., rotary:]), tables.cos_sin
            if appends:
                queries = quantize(*parts, None if is_mla else v, angles, tables.positions, cache, *lookup, **options)
                return *queries, *cache
            return tuple(quantize(*parts, angles, tables.positions, **options))

        return call

    def formula(qkv: Tensor, positions: Tensor) -> Sequence[Tensor]:
        q_rope, k_rope, _ = step.split(rotated(qkv[..., :rotary], positions))
        q_nope, k_nope, _ = step.split(qkv[..., rotary:])
        if not appends:
            return q_rope, k_rope, q_nope, k_nope
        return q_rope, q_nope, *((k_nope, k_rope) if is_mla else (torch.cat([k_rope, k_nope], 2), step.split(qkv)[2]))

    return row(
        step,
        name,
        setup,
        peers={"fi": using("flashinfer.rope", setup), "fi-pdl": using("flashinfer.rope", setup, enable_pdl=True)},
        make_inputs=make_inputs,
        expect=expecting(step, formula, caches=2 * appends),
        nbytes=step.nbytes(step.heads + step.kv_heads * (1 + (appends and not is_mla)), written_bytes=1),
    )


def write(library: Any, tables: Tables, k: Tensor, v: Tensor, cache: Sequence[Tensor]) -> None:
    pages = tables.kv_indices, tables.kv_indptr, tables.last_page_len
    library.append_paged_kv_cache(k, v, tables.batch_indices, tables.positions, cache, *pages)


def append(step: Step) -> Row:
    def setup(library: Any, device: torch.device) -> Call:
        tables = step.tables(device)

        def call(qkv: Tensor, *cache: Tensor) -> Sequence[Tensor]:
            _, k, v = step.split(qkv)
            write(library, tables, k, v, cache)
            return cache

        return call

    expect = expecting(step, lambda qkv, _: step.split(qkv)[1:], caches=2)
    nbytes = step.nbytes(2 * step.kv_heads)
    return row(step, "append_paged_kv_cache", setup, make_inputs=step.inputs, expect=expect, nbytes=nbytes)


def fusion(step: Step, has_norm: bool) -> Row:
    """Our one call, beside FlashInfer's two norms, RoPE and cache write."""

    def fused(library: Any, device: torch.device) -> Call:
        tables = step.tables(device)
        norms = dict(q_norm=tables.norm_weight, k_norm=tables.norm_weight) if has_norm else {}

        def call(qkv: Tensor, *cache: Tensor) -> Sequence[Tensor]:
            q, k, v = step.split(qkv)
            library.rope_and_cache(q, k, v, tables.positions, tables.cos_sin, cache, tables.slots, out=q, **norms)
            return q, *cache

        return call

    def apart(library: Any, device: torch.device) -> Call:
        tables = step.tables(device)

        def call(qkv: Tensor, *cache: Tensor) -> Sequence[Tensor]:
            q, k, v = step.split(qkv)
            for x in (q, k) if has_norm else ():
                library.rmsnorm(x, tables.norm_weight, out=x)
            library.apply_rope_with_cos_sin_cache_inplace(tables.positions, q, k, step.size, tables.cos_sin)
            write(library, tables, k, v, cache)
            return q, *cache

        return call

    def formula(qkv: Tensor, positions: Tensor) -> Sequence[Tensor]:
        weight = step.tables(qkv.device).norm_weight.to(qkv.dtype)
        normed = functional.rms_norm(qkv, weight.shape, weight, eps=1e-6) if has_norm else qkv
        return *step.split(rotated(normed, positions))[:2], step.split(qkv)[2]

    return row(
        step,
        "rope_and_cache" + " norm" * has_norm,
        apart,
        ours=using("fi_attention", fused),
        make_inputs=step.inputs,
        expect=expecting(step, formula, caches=2),
        nbytes=step.nbytes(step.heads + 2 * step.kv_heads),
    )


def each_name(step: Step) -> list[Row]:
    return [
        *(rotation(name, step) for name in ROTATIONS),
        *(quantization(step, appends, is_mla) for appends in (False, True) for is_mla in (False, True)),
        append(step),
    ]


def rows() -> list[Row]:
    fusions = [fusion(Step(tokens), has_norm) for has_norm in (True, False) for tokens in (1, 16, 128)]
    return [*fusions, fusion(Step(8192), True), *each_name(Step(16)), *each_name(Step(8192))]


def _draw(make_row: Callable[[Step, random.Random], Row], rng: random.Random) -> Row:
    step = Step(draw_size(rng, 1, 16384), *rng.choice(MODELS), draw_dtype(rng))
    drawn = make_row(step, rng)
    return replace(drawn, name=f"{drawn.name} {dtype_label(step.dtype)}")


DRAWS = [
    functools.partial(_draw, lambda step, rng: fusion(step, has_norm=rng.random() < 0.5)),
    functools.partial(_draw, lambda step, rng: rotation(rng.choice([x for x in ROTATIONS if "cos_sin" in x]), step)),
    functools.partial(
        _draw, lambda step, rng: rotation(rng.choice([x for x in ROTATIONS if "cos_sin" not in x]), step)
    ),
    functools.partial(_draw, lambda step, rng: quantization(step, appends=False, is_mla=rng.random() < 0.5)),
    functools.partial(_draw, lambda step, rng: quantization(step, appends=True, is_mla=rng.random() < 0.5)),
    functools.partial(_draw, lambda step, rng: append(step)),
]
