"""How each library is asked to solve a latent attention problem. FlashInfer's names serve fi_attention too."""

import random
from functools import partial
from importlib import import_module
from typing import Any

import torch

from fi_bench.attention import FP8, indptr, int32
from fi_bench.attention_calls import workspace
from fi_bench.latent import Indexer, Latent, Sparse
from fi_bench.row import Call, Row, Setup, Staged, using

FP8_QUERIES = "(flashmla with FP8 queries)"
FLASHMLA_PAGE_SIZE = 64
FLASHMLA_SPARSE_HEADS = 64


def latent_attention(library: Any, device: torch.device, problem: Latent) -> Call:
    if isinstance(problem, Sparse):
        return partial(library.latent_attention, slots=problem.slots(device), scale=problem.scale)
    causal = max(problem.q_lens) > 1
    return partial(library.latent_attention, batch=_batch(library, device, problem), scale=problem.scale, causal=causal)


def latent_row(group: str, name: str, problem: Latent, ours: Any = latent_attention) -> Row:
    return Row(
        group=group,
        name=name,
        make_inputs=problem.make_inputs,
        expect=problem.expect_latent,
        expect_of_peer={FP8_QUERIES: partial(problem.expect_latent, precision=FP8)},
        ours=using("fi_attention", ours, problem=problem),
        peers=_peers(problem),
        nbytes=problem.kv_bytes + problem.q_and_out_bytes,
        flops=problem.flops,
    )


def by_any_name(rng: random.Random, kind: str, problem: Latent) -> Row:
    names: dict[str, Any] = {"latent_attention()": latent_attention, "the wrapper": wrapper}
    if len(set(problem.q_lens)) == 1 and not isinstance(problem, Sparse):
        names["trtllm's name"] = trtllm_decode
    name = rng.choice(list(names))
    sizes = f"b{len(problem.q_lens)} q{sum(problem.q_lens)} kv{sum(problem.kv_lens)} longest {max(problem.kv_lens)}"
    return latent_row("mla", f"{kind} {sizes} {problem.model_label} by {name}", problem, names[name])


def _peers(problem: Latent) -> dict[str, Setup]:
    """FlashMLA has only DeepSeek's size, and FlashInfer needs a build for each other size and dtype."""
    peers: dict[str, Setup] = {}
    if (problem.qk_dim, problem.v_dim) != (576, 512):
        return peers
    if problem.dtype == torch.bfloat16:
        peers["fi-fa3"] = using("flashinfer.mla", wrapper, problem=problem)
    if isinstance(problem, Sparse):
        peers["flashmla"] = using("flash_mla", flashmla_sparse, problem=problem)
    elif problem.page_size == FLASHMLA_PAGE_SIZE and len(set(problem.q_lens)) == 1:
        if not problem.fp8_kv:
            peers["flashmla"] = using("flash_mla", flashmla, problem=problem)
        elif problem.q_lens[0] == 1:  # on a prompt, its FP8 scheduler can abort the process
            peers[FP8_QUERIES] = using("flash_mla", flashmla, problem=problem)
    return peers


def wrapper(library: Any, device: torch.device, problem: Latent) -> Call:
    """In a sparse problem each query is a request, and its slots are pages of one token, as in vLLM."""
    if isinstance(problem, Sparse):
        lengths = [problem.top_k] * sum(problem.q_lens)
        tables = indptr([1] * len(lengths), device), indptr(lengths, device), problem.slots(device).flatten()
        page_size, causal = 1, False
    else:
        lengths, tables = problem.kv_lens, (indptr(problem.q_lens, device), *problem.page_tables(device)[:2])
        page_size, causal = problem.page_size, max(problem.q_lens) > 1
    parts = [problem.v_dim, problem.qk_dim - problem.v_dim]
    options = page_size, causal, problem.scale, problem.dtype, problem.kv_dtype
    planned = library.BatchMLAPagedAttentionWrapper(workspace(device), backend="fa3")
    planned.plan(*tables, int32(lengths, device), problem.heads, *parts, *options)
    scales = {"ckv_scale": 1.0, "kpe_scale": 1.0} if problem.fp8_kv else {}

    def stage(q: torch.Tensor, cache: torch.Tensor) -> Call:
        pages = cache.view(-1, page_size, problem.qk_dim)
        return partial(planned.run, *torch.split(q, parts, -1), *torch.split(pages, parts, -1), **scales)

    return Staged(stage)  # as FlashMLA's are, the views are not timed


def trtllm_decode(library: Any, device: torch.device, problem: Latent) -> Call:
    """Needs as many queries in each request."""
    sizes = 128, problem.v_dim, problem.qk_dim - problem.v_dim
    tables = problem.block_table(device), int32(problem.kv_lens, device), max(problem.kv_lens)
    decode, scratch = library.trtllm_batch_decode_with_kv_cache_mla, workspace(device)
    return lambda q, cache: decode(_by_request(q, problem), cache, scratch, *sizes, *tables, bmm1_scale=problem.scale)


def flashmla(flash_mla: Any, device: torch.device, problem: Latent) -> Call:
    """Its first call makes the schedule, which is not timed. Nor is the rounding of queries for an FP8 cache."""
    table, lengths = problem.block_table(device), int32(problem.kv_lens, device)
    schedule, _ = flash_mla.get_mla_metadata(use_legacy=True)
    options: dict[str, Any] = {"softmax_scale": problem.scale, "causal": problem.q_lens[0] > 1, "use_legacy": True}
    if problem.fp8_kv:
        schedule.tile_scheduler_metadata, schedule.num_splits = flash_mla.get_mla_decoding_metadata(
            lengths, problem.q_lens[0] * problem.heads, 1, is_fp8_kvcache=True, use_legacy=True
        )
        one = torch.ones(1, device=device)
        options |= {"is_fp8_kvcache": True, "descale_q": one, "descale_k": one}

    def stage(q: torch.Tensor, cache: torch.Tensor) -> Call:
        arguments = _by_request(q.to(cache.dtype), problem), cache[:, :, None], table, lengths, problem.v_dim, schedule
        return lambda: flash_mla.flash_mla_with_kvcache(*arguments, **options)[0]

    return Staged(stage)


def flashmla_sparse(flash_mla: Any, device: torch.device, problem: Sparse) -> Call:
    """It takes heads in multiples of 64, so engines pad theirs. The padding is not timed."""
    slots, options = problem.slots(device)[:, None], {"use_legacy": True, "return_log2_lse": False}

    def stage(q: torch.Tensor, cache: torch.Tensor) -> Call:
        padded = torch.nn.functional.pad(q, (0, 0, 0, -problem.heads % FLASHMLA_SPARSE_HEADS))
        arguments = padded, cache.view(-1, 1, problem.qk_dim), slots, problem.scale, problem.v_dim
        return lambda: flash_mla.flash_mla_sparse_fwd(*arguments, **options)[0][:, : problem.heads]

    return Staged(stage)


def select_slots(library: Any, device: torch.device, problem: Indexer) -> Call:
    return partial(library.select_slots, batch=_batch(library, device, problem), top_k=problem.top_k)


def deepgemm_indexer(deep_gemm: Any, device: torch.device, problem: Indexer) -> Call:
    """Needs one query in each request, and pages of 64. Its schedule is not timed."""
    table, lengths = problem.block_table(device), int32(problem.kv_lens, device)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths[:, None], problem.page_size, deep_gemm.get_num_sms())
    tables = lengths[:, None], table, schedule, table.shape[1] * problem.page_size
    top_k = import_module("flashinfer").top_k_page_table_transform

    def call(q: torch.Tensor, cache: torch.Tensor, weights: torch.Tensor) -> Any:
        scores = deep_gemm.fp8_paged_mqa_logits(q[:, None], cache, weights, *tables, clean_logits=False)
        return top_k(scores, table, lengths, problem.top_k, page_size=problem.page_size)

    return call


def _batch(library: Any, device: torch.device, problem: Latent) -> Any:
    q_indptr = indptr(problem.q_lens, device) if len(set(problem.q_lens)) > 1 else None
    return library.Batch.from_table(problem.block_table(device), int32(problem.kv_lens, device), q_indptr)


def _by_request(q: torch.Tensor, problem: Latent) -> torch.Tensor:
    return q.view(len(problem.q_lens), -1, *q.shape[1:])
