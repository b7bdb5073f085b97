"""The sizes in docs/limits.md: each passes at its limit, and is refused just past it."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

import fi_attention
import fi_core
import fi_dllm
import fi_gemm
import fi_moe
from fi_attention import Batch
from fi_core import ops
from fi_core.gpu import gpu_finder

E4M3 = torch.float8_e4m3fn
each_card = pytest.mark.parametrize("card", ["h100", "a100"])


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def floats(*shape):
    return halves(*shape).float()


def ints(*shape):
    return halves(*shape).int()


def attention(tokens=1, heads=1, keys=8, size=128, requests=None):
    batch = requests and Batch.ragged(ints(requests + 1), ints(requests + 1))
    fi_attention.attention(halves(tokens, heads, size), *[halves(keys, heads, size)] * 2, batch)


def decode(requests, pages=8):
    batch = Batch.from_table(ints(requests, pages), ints(requests))
    fi_attention.attention(halves(requests, 8, 128), *[halves(9, 16, 2, 128)] * 2, batch)


def latent_attention(tokens=1, heads=16, slots=8, pages=8):
    fi_attention.latent_attention(
        halves(tokens, heads, 576), halves(pages, 1, 576), scale=1.0, slots=ints(tokens, slots)
    )


def select_slots(tokens=1, heads=16, pages=8, page_size=1, top_k=8):
    q, cache = halves(tokens, heads, 32).to(E4M3), halves(pages, page_size, 36).byte()
    fi_attention.select_slots(q, cache, floats(tokens, heads), Batch.from_table(ints(tokens, 8), ints(tokens)), top_k)


def append(tokens=1, heads=1, size=1024):
    rows, cache = halves(tokens, heads, size), halves(2, 2, 16, heads, size)
    fi_attention.append_paged_kv_cache(rows, rows, ints(tokens), ints(tokens), cache, ints(2), ints(2), ints(1))


def append_latent(size):
    rows, caches = (halves(1, size), halves(1, 64)), (halves(2, 16, size), halves(2, 16, 64))
    fi_attention.append_paged_mla_kv_cache(*rows, ints(1), ints(1), *caches, ints(2), ints(2), ints(1))


def rope(tokens=1, heads=1, size=64):
    rows = halves(tokens, heads, size)
    fi_attention.apply_rope_with_cos_sin_cache(ints(tokens), rows, rows, size, floats(8, 64))


def mamba(batch=1, width=16):
    x, b = halves(batch, 2, 8), halves(batch, 1, width)
    fi_attention.selective_state_update(floats(batch, 2, 8, width), x, x, floats(2, 8, width), b, b, halves(2, 8))


def delta_step(batch=1, size=128):
    q, gate = halves(batch, 1, 2, size), halves(batch, 1, 2)
    state = floats(batch, 2, size, size)
    fi_attention.gated_delta_step(q, q, q, state=state, a=gate, b=gate, A_log=floats(2), dt_bias=floats(2))


def delta_prefill(sequences=1, size=128, length=1000, heads=2):
    q = halves(length * sequences, heads, size)
    fi_attention.chunk_gated_delta_rule(q, q, q, cu_seqlens=ints(sequences + 1))


def verify(batch=1, positions=2, vocabulary=8):
    draft, target = floats(batch, positions - 1, vocabulary), floats(batch, positions, vocabulary)
    ops.chain_speculative_sampling(draft, ints(batch, positions - 1), target, seed=0)


def linear(rows=1, depth=8, width=8):
    fi_gemm.linear(halves(rows, depth), halves(width, depth), batch_invariant=True)  # which keeps it from cuBLAS


def moe(tokens=1, experts=8, top_k=2):
    layer = fi_moe.prepare_experts(halves(experts, 128, 64), halves(experts, 64, 64))
    fi_moe.moe(halves(tokens, 64), (ints(tokens, top_k), floats(tokens, top_k)), layer)


# The call at a size, its limit, the step to the next valid size, and the argument that the error names.
LIMITS = {
    "norm": (lambda n: ops.rmsnorm(halves(1, n), halves(n)), 2**28, 1, "input"),
    "activation": (lambda n: ops.silu_and_mul(halves(1, n)), 2**30, 2, "input"),
    "softmax": (lambda n: ops.softmax(halves(1, n)), 2**30, 1, "logits"),
    "renormalising": (lambda n: ops.top_p_renorm_probs(halves(1, n), 0.5), 2**30, 1, "probs"),
    "top-k": (lambda n: ops.top_k(halves(1, n), 8), 2**30, 1, "input"),
    "sampling": (lambda n: ops.sample(halves(1, n), seed=0), 2**24, 1, "logits"),
    "drafts' vocabulary": (lambda n: verify(vocabulary=n), 2**24, 1, "draft_probs"),
    "drafts": (lambda n: verify(positions=n), 4096, 1, "target_probs"),
    "denoising": (lambda n: fi_dllm.propose(halves(1, 4, n), mask_id=0), 2**24, 1, "logits"),
    "head size": (lambda n: attention(size=n), 512, 1, "q"),
    "heads": (lambda n: attention(heads=n), 65535, 1, "q"),
    "queries": (lambda n: attention(tokens=n), 2**30, 1, "q"),
    "keys": (lambda n: attention(keys=n), 2**30, 1, "k"),
    "requests": (lambda n: attention(requests=n), 2**30, 1, "batch"),
    "latent heads": (lambda n: latent_attention(heads=n), 65535, 1, "q"),
    "latent queries": (lambda n: latent_attention(tokens=n // 16), 2**30, 16, "q"),
    "a query's slots": (lambda n: latent_attention(slots=n), 2**30, 1, "slots"),
    "latent cache": (lambda n: latent_attention(pages=n), 2**30, 1, "cache"),
    "index heads": (lambda n: select_slots(heads=n), 128, 1, "q"),
    "index cache": (lambda n: select_slots(pages=n), 2**30, 1, "cache"),
    "index page": (lambda n: select_slots(page_size=n // 36), 2**30, 36, "cache"),
    "index top-k": (lambda n: select_slots(top_k=n), 2**24, 1, "top_k"),
    "appended heads": (lambda n: append(heads=n), 65535, 1, "append_key"),
    "appended size": (lambda n: append(size=n), 4096, 1, "append_key"),
    "appended latent": (append_latent, 4096, 1, "append_ckv"),
    "rotated heads": (lambda n: rope(heads=n), 65535, 1, "query"),
    "rotated size": (lambda n: rope(size=n), 4096, 1, "query"),
    "mamba": (lambda n: mamba(width=n), 4096, 1, "state"),
    "delta step": (lambda n: delta_step(size=n), 512, 1, "q"),
    "delta prefill": (lambda n: delta_prefill(size=n), 256, 1, "q"),
    "delta prefill's tokens": (lambda n: delta_prefill(length=n), 2**30, 1, "q"),
    "delta prefill's heads": (lambda n: delta_prefill(heads=n), 65535, 1, "q"),
    "byte scales": (lambda n: fi_gemm.quantize(halves(1, n), "mxfp8", layout="128x4"), 2**28, 32, "x"),
    "product's rows": (lambda n: linear(rows=n), 2**30, 1, "x"),
    "product's depth": (lambda n: linear(depth=n), 2**30, 1, "x"),
    "product's width": (lambda n: linear(width=n), 2**30, 1, "out"),
    "routed experts": (lambda n: fi_moe.route(halves(1, n), 2), 4096, 1, "logits"),
    "local experts": (lambda n: moe(experts=n), 4096, 1, "w1"),
    "a token's experts": (lambda n: moe(top_k=n), 256, 1, "routing.ids"),
}
each_limit = pytest.mark.parametrize(("call", "limit", "step", "name"), LIMITS.values(), ids=list(LIMITS))

BATCHES = {
    "norm": lambda n: ops.rmsnorm(halves(n, 4096), halves(4096)),
    "activation": lambda n: ops.silu_and_mul(halves(n, 4096)),
    "softmax": lambda n: ops.softmax(halves(n, 1000)),
    "top-k": lambda n: ops.top_k(halves(n, 1000), 8, sorted=True),
    "sampling": lambda n: ops.sample(halves(n, 1000), seed=0),
    "drafts": verify,
    "denoising": lambda n: fi_dllm.propose(halves(n, 4, 1000), mask_id=0),
    "prefill": lambda n: attention(tokens=200 * n, keys=200 * n, requests=n),
    "decode": decode,
    "latent attention": latent_attention,
    "indexer": select_slots,
    "append": append,
    "rope": rope,
    "merge": lambda n: fi_attention.merge_states(halves(n, 20, 2, 128), floats(n, 20, 2)),
    "mamba": mamba,
    "delta step": delta_step,
    "delta prefill": delta_prefill,
    "quantiser": lambda n: fi_gemm.quantize(halves(n, 16, 128), "mxfp8"),
    "grouped product": lambda n: fi_gemm.grouped_linear(halves(n, 16, 64), halves(n, 64, 64), counts=ints(n)),
    "routing": lambda n: fi_moe.route(halves(4 * n, 8), 2),
    "experts": moe,
}


@contextlib.contextmanager
def grids_on(card):
    """Lists the grid of each launch in a dry run."""
    grids = []

    def noting(launch):
        return lambda spec, grid, *arguments: (grids.append(grid), launch(spec, grid, *arguments))[1]

    with fi_core.dry_run(card):
        gpu = gpu_finder.get()(None)
        gpu.launch, gpu.try_launch = noting(gpu.launch), noting(gpu.try_launch)
        yield grids


def assert_cuda_can_launch(grids):
    assert grids
    assert [(x, y, z) for x, y, z in grids if x >= 2**31 or max(y, z) > 65535] == []


@each_card
@each_limit
def test_a_size_at_its_limit_is_launched(call, limit, step, name, card):
    with grids_on(card) as grids:
        call(limit)
    assert_cuda_can_launch(grids)


@each_card
@each_limit
def test_a_size_past_its_limit_is_refused_before_any_launch(call, limit, step, name, card):
    with grids_on(card) as grids, pytest.raises(ValueError, match=rf"^{re.escape(name)} .*\b{limit}\b"):
        call(limit + step)
    assert grids == []


@each_card
def test_the_limit_of_all_tokens_experts(card):
    """Only the refusal: a call at the limit would take thousands of pieces."""
    with fi_core.dry_run(card), pytest.raises(ValueError, match=rf"routing\.ids .* {2**30}"):
        moe(tokens=2**29 + 1)


@each_card
@pytest.mark.parametrize("call", BATCHES.values(), ids=list(BATCHES))
def test_a_batch_is_not_bound_by_a_grids_short_axes(call, card):
    with grids_on(card) as grids:
        call(70_000)
    assert_cuda_can_launch(grids)


@pytest.mark.parametrize(
    ("call", "limit", "kernel"),
    [
        (lambda n: decode(2**13, pages=n), 2**16, "DecodeAttention"),
        (lambda n: ops.softmax(halves(n, 8)), 2**28 - 1, "Filter"),
    ],
    ids=["decode", "softmax"],
)
def test_what_hoppers_kernel_cannot_count_takes_another(call, limit, kernel):
    with fi_core.dry_run("h100") as inside:
        call(limit)
    with fi_core.dry_run("h100") as past:
        call(limit + 1)
    assert [spec.name for spec in inside] == [kernel]
    assert past and kernel not in [spec.name for spec in past]


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    stated = {2 ** int(power) for power in re.findall(r"2\^(\d+)", page)} | set(map(int, re.findall(r"\d+", page)))
    assert {limit for _, limit, _, _ in LIMITS.values()} <= stated
