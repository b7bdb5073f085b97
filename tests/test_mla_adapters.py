"""FlashInfer's MLA names. Tests that take a device share a few kernels; the translation alone is tested on the CPU."""

import dataclasses
import math
import re

import pytest
import torch

import fi_attention
import fi_core
import fi_trace
from attention_cases import offsets
from fi_attention import BatchMLADecodeCuteDSLWrapper, BatchMLAPagedAttentionWrapper, concat_mla_k
from fi_core.testing import assert_matches
from mla_adapter_cases import (
    E4M3,
    HEADS,
    SCALE,
    SIZES,
    LatentCase,
    cute_dsl,
    ints,
    planned_wrapper,
    rows_of,
    trtllm,
    wrapper,
    xqa,
    xqa_batch,
)
from trace_cases import command
from views import assert_margin_untouched, view_in_nans

NAMES = dict(wrapper=wrapper, trtllm=trtllm, xqa_batch=xqa_batch, xqa=xqa, cute_dsl=cute_dsl)
each_name = pytest.mark.parametrize("name", NAMES)
each_size = pytest.mark.parametrize("sizes", SIZES, ids=str)
LN_2 = math.log(2)


def test_the_named_dimensions():
    heads = fi_attention.supported_mla_head_dimensions
    assert [dataclasses.astuple(x) for x in heads] == [(128, 64, 128, 512), (64, 64, 128, 256), (256, 0, 256, 512)]
    deepseek, smaller = fi_attention.deepseek_mla_dimensions, fi_attention.smaller_mla_dimensions
    assert heads == [deepseek, smaller, fi_attention.nope_mla_dimensions]
    layers = [fi_attention.MLALayerDimensions(*x) for x in ((deepseek, 128), (deepseek, 64), (smaller, 32))]
    assert fi_attention.supported_mla_layer_dimensions == layers
    assert fi_attention.MLAHeadDimensions(64, 64, 128, 256) in set(heads)


# Every size through every name.


@each_size
@pytest.mark.parametrize("causal", [False, True])
def test_the_wrapper(sizes, causal, any_device):
    case = LatentCase(any_device, sizes=sizes)
    case.expected(case.seen(causal)).check(*planned_wrapper(case, causal).run(*case.parts(), return_lse=True))


@each_size
@pytest.mark.parametrize(("name", "queries"), [("trtllm", 2), ("xqa_batch", 1), ("xqa", 1), ("cute_dsl", 2)])
def test_block_tables(name, queries, sizes, device):
    case = LatentCase(device, queries, (70, 3), sizes)
    case.expected().check(rows_of(NAMES[name](case)))


@each_size
def test_sparse(sizes, any_device):
    case = LatentCase(any_device, 2, (100, 5, 0), sizes)
    slots = case.chosen(32)
    out = trtllm(case, block_tables=case.by_request(slots), seq_lens=None, sparse_mla_top_k=32)()
    assert out.shape == (3, 2, HEADS, sizes[0])
    case.expected(slots).check(out.flatten(0, 1))


@each_name
@each_size
def test_fp8_queries_give_bf16(name, sizes):
    case = LatentCase("cpu", 1, sizes=sizes, dtype=E4M3)
    out = rows_of(NAMES[name](case, **dict(ckv_scale=1.0, kpe_scale=1.0) if name == "wrapper" else {}))
    assert out.dtype is torch.bfloat16
    case.expected().check(out)


@each_name
@pytest.mark.parametrize(("heads", "page_size"), [(1, 1), (5, 3), (128, 16)])
def test_any_head_count_and_page_size(name, heads, page_size):
    case = LatentCase("cpu", 1, (7, 20), heads=heads, page_size=page_size)
    case.expected().check(rows_of(NAMES[name](case)))


# The wrapper's options.


def test_separate_tensors_and_given_outputs_with_a_natural_lse(device):
    case = LatentCase(device)
    out, lse = case.q.new_empty(6, HEADS, 512), torch.empty(6, HEADS, device=device)
    run, parts = planned_wrapper(case).run, [x.contiguous() for x in case.parts()]
    results = run(*parts, out, lse, True, return_lse_base_on_e=True)
    assert results[0] is out and results[1] is lse
    case.expected().check(out, lse / LN_2)
    returned = run(*parts, out, lse.zero_(), return_lse_base_on_e=True)
    assert returned is out
    case.expected().check(out, lse / LN_2)


def test_an_fp8_cache_whose_parts_have_different_scales(any_device):
    case = LatentCase(any_device, kv_dtype=E4M3)
    results = wrapper(case, ckv_scale=0.5, kpe_scale=2.0, return_lse=True)()
    case.expected(cache_scales=(0.5, 2.0)).check(*results)


def test_an_fp8_cache_with_no_rope_part_needs_one_scale():
    case = LatentCase("cpu", sizes=(512, 0), kv_dtype=E4M3)
    case.expected(cache_scales=(0.5, 1.0)).check(wrapper(case, ckv_scale=0.5)())


def test_the_wrappers_sinks_query_scale_and_fp8_output():
    case, sinks = LatentCase("cpu"), 4 + torch.randn(HEADS)
    out = wrapper(case, sinks=sinks, q_scale=0.5, o_scale=0.25, out=torch.empty(6, HEADS, 512, dtype=E4M3))()
    assert_matches(out, case.expected(scale=SCALE / 2, out_scale=4.0, sinks=sinks).out)


def test_a_page_table_given_to_run_replaces_the_plans_pages():
    case, other = LatentCase("cpu"), LatentCase("cpu", kv_lens=(5, 100, 64))
    other.expected().check(planned_wrapper(case).run(*other.parts(), kv_len=other.lengths, page_table=other.table))


@pytest.mark.parametrize("q_lens", [1, (2, 0, 1)], ids=str)
def test_host_tables_are_copied_and_unused_page_ids_are_free(q_lens, device):
    case = LatentCase(device, q_lens)
    case.table[:, -1] = -1
    tables, planned = case.tables("cpu"), BatchMLAPagedAttentionWrapper(case.q)
    planned.plan(*tables, *case.layer())
    for table in tables:
        table.fill_(-5)
    case.expected().check(*planned.run(*case.parts(), return_lse=True))


def test_rows_after_the_last_request_are_padding():
    case = LatentCase("cpu", 1)
    q_nope, q_pe, *cache = case.parts()
    out = planned_wrapper(case).run(q_nope.repeat(2, 1, 1), q_pe.repeat(2, 1, 1), *cache)
    case.expected().check(out[:3])


def graph_wrapper(device):
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (4, 4, 20, 3)]
    return BatchMLAPagedAttentionWrapper(buffers[0], True, *buffers), buffers


def write_buffers(buffers, case):
    for buffer, table in zip(buffers, case.tables(), strict=True):
        buffer[: len(table)] = table


def test_graph_mode_reads_its_buffers_with_or_without_a_plan(device):
    planned, buffers = graph_wrapper(device)
    case = LatentCase(device, 1)
    planned.plan(*case.tables("cpu"), *case.layer())
    assert all(torch.equal(x[: len(table)], table) for x, table in zip(buffers, case.tables(), strict=True))
    case.expected().check(*planned.run(*case.parts(), return_lse=True))

    case = LatentCase(device, (2, 0, 2), (9, 0, 65))
    write_buffers(buffers, case)
    case.expected().check(*planned.run(*case.parts(), return_lse=True))
    planned.plan(*case.tables("cpu"), *case.layer(causal=False))  # with more rows than the first
    case.expected(case.seen(False)).check(*planned.run(*case.parts(), return_lse=True))


@pytest.mark.gpu
def test_one_graph_serves_any_lengths():
    planned, buffers = graph_wrapper("cuda")
    case, graph = LatentCase("cuda"), torch.cuda.CUDAGraph()
    planned.plan(*case.tables("cpu"), *case.layer())
    with torch.cuda.graph(graph):
        results = planned.run(*case.parts(), return_lse=True)
    for q_lens, kv_lens in ((1, 1, 4), (128, 0, 5)), ((6, 0, 0), (6, 127, 1)):
        other = LatentCase("cuda", q_lens, kv_lens)
        case.q.copy_(other.q), case.cache.copy_(other.cache), write_buffers(buffers, other)
        graph.replay()
        other.expected().check(*results)


@pytest.mark.gpu
def test_the_host_runs_ahead_and_never_waits():
    cases, decode = [LatentCase("cuda"), LatentCase("cuda", (2, 7), (300, 9))], LatentCase("cuda", 1)
    tables, planned = [case.tables("cpu") for case in cases], BatchMLAPagedAttentionWrapper(decode.q)
    calls = [NAMES[name](decode) for name in NAMES if name != "wrapper"]
    try:
        for mode in "default", "error":  # the first round loads the kernels
            torch.cuda._sleep(50_000_000)
            torch.cuda.set_sync_debug_mode(mode)
            results = []
            for case, its_tables in zip(cases, tables, strict=True):
                planned.plan(*its_tables, *case.layer())
                results.append(planned.run(*case.parts(), return_lse=True))
            outs = [rows_of(call) for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for case, result in zip(cases, results, strict=True):
        case.expected().check(*result)
    for out in outs:
        decode.expected().check(out)


# The functions' options.


def test_ragged_queries_with_sinks_tensor_scales_and_a_natural_lse(any_device):
    case, sinks = LatentCase(any_device, (3, 0, 2)), 4 + torch.randn(HEADS, device=any_device)
    scales = dict(zip(("bmm1_scale", "bmm2_scale"), torch.tensor([0.0625, 0.5], device=any_device), strict=True))
    options = dict(cum_seq_lens_q=case.q_indptr, max_q_len=3, return_lse=True, return_lse_base="basee")
    out, lse = trtllm(case, kv_cache=case.cache[:, None], sinks=[sinks], **scales, **options)()
    case.expected(scale=0.0625, out_scale=0.5, sinks=sinks).check(out, lse / LN_2)


@pytest.mark.parametrize("base", [None, "base2", "basee"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_given_lse_is_filled(base, return_lse):
    case, lse = LatentCase("cpu", 2), torch.empty(6, HEADS)
    result = trtllm(case, lse=lse, return_lse=return_lse, return_lse_base=base)()
    assert not return_lse or result[1] is lse
    case.expected().check((result[0] if return_lse else result).flatten(0, 1), lse / (LN_2 if base == "basee" else 1))


def test_sparse_with_ragged_queries_and_lengths_of_the_lists():
    case, lengths = LatentCase("cpu"), ints([8, 0, 3, 1, 8, 7])
    slots = case.chosen(8)
    call = trtllm(case, block_tables=slots, sparse_mla_top_k=8, cum_seq_lens_q=case.q_indptr, return_lse=True)
    case.expected(slots).check(*call())
    shortened = [row[:length] for row, length in zip(slots, lengths, strict=True)]
    case.expected(shortened).check(*call(sparse_mla_top_k_lens=lengths))
    with pytest.raises(ValueError, match="sparse_mla_top_k_lens is on meta"):
        call(sparse_mla_top_k_lens=lengths.to("meta"))


@pytest.mark.parametrize("name", ["trtllm", "xqa_batch", "cute_dsl"])
@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_given_output_is_scaled_filled_and_returned(name, has_gaps):
    case = LatentCase("cpu", 2)
    out = case.q.new_empty(3, 2, HEADS, 512)
    out = view_in_nans(out) if has_gaps else out
    returned = NAMES[name](case, out=out, **{"output_scale" if name == "cute_dsl" else "bmm2_scale": 0.5})()
    assert returned is out
    case.expected(out_scale=0.5).check(out.flatten(0, 1))
    if has_gaps:
        assert_margin_untouched(out)


def test_xqas_output_may_lack_the_axis_of_queries():
    case, sinks = LatentCase("cpu", 1), 4 + torch.randn(HEADS)
    out = case.q.new_empty(3, HEADS, 512)
    returned = xqa_batch(case, out=out, sinks=sinks)()
    assert returned is out
    case.expected(sinks=sinks).check(out)


@pytest.mark.parametrize("shape", [(-1, 576), (-1, 64, 1, 576), (-1, 1, 64, 576)], ids=str)
def test_xqas_caches_and_scales(shape):
    case = LatentCase("cpu", 1, dtype=E4M3)
    cache, lengths = case.cache.view(shape), case.lengths.to(torch.uint32)[:, None]
    call = xqa(case, k_cache=cache, v_cache=cache[..., :512], seq_lens=lengths, kv_scale=torch.tensor(0.5))
    case.expected(cache_scales=(0.5, 0.5)).check(rows_of(call))


def test_the_cute_dsl_wrappers_output_dtype():
    case = LatentCase("cpu", 1)
    out = rows_of(cute_dsl(case, E4M3, kv_cache=case.cache[:, None]))
    assert out.dtype is E4M3
    assert_matches(out, case.expected().out)


# Hard cases. Every case also has NaN in the slots past its requests' lengths.


def test_requests_with_no_cache_and_a_table_with_no_columns(device):
    case = LatentCase(device, 1, (0,) * 16)
    out, lse = trtllm(case, block_tables=case.table[:, :0], return_lse=True)()
    assert not out.any() and (lse == -math.inf).all()
    case = LatentCase(device, 1, (0, 70, 0))
    out, lse = trtllm(case, return_lse=True)()
    case.expected().check(out[:, 0], lse)


@pytest.mark.parametrize(("q_lens", "kv_lens"), [((1, 2, 1), (0, 70, 0)), ((8,), (3,))], ids=str)
def test_queries_that_see_no_key(q_lens, kv_lens, device):
    case = LatentCase(device, q_lens, kv_lens)
    out, lse = wrapper(case, return_lse=True)()
    assert not out[0].any() and (lse[0] == -math.inf).all()
    case.expected().check(out, lse)


@each_name
def test_no_requests(name):
    case = LatentCase("cpu", 1)
    case.q, case.table, case.lengths, case.q_indptr = case.q[:0], case.table[:0], case.lengths[:0], case.q_indptr[:1]
    case.by_request = lambda rows: rows[:, None]
    returned = rows_of(NAMES[name](case))
    assert returned.shape == (0, HEADS, 512)


def test_the_tail_of_the_last_page(any_device):
    case = LatentCase(any_device, 1, (13,), page_size=4)
    with_nans = rows_of(trtllm(case))
    case.expected().check(with_nans)
    with_zeros = rows_of(trtllm(case, kv_cache=case.cache.nan_to_num(0)))
    assert torch.equal(with_zeros, with_nans)


def test_views_of_wider_tensors(device):
    case = LatentCase(device)
    out = view_in_nans(case.q.new_zeros(6, HEADS, 512))
    case.expected().check(*planned_wrapper(case).run(*map(view_in_nans, case.parts()), out, return_lse=True))
    assert_margin_untouched(out)


def test_very_negative_scores(any_device):
    case = LatentCase(any_device, (2,), (1,))
    case.q.fill_(64), case.cache.fill_(-64)
    out, lse = planned_wrapper(case, causal=False).run(*case.parts(), return_lse=True)
    assert (out == -64).all()
    assert_matches(lse, torch.full(lse.shape, -64 * 64 * 576 * SCALE / LN_2, dtype=torch.float64))


@pytest.mark.gpu
def test_a_page_past_2_to_the_32_elements():
    case = LatentCase("cuda", 2, (20,))
    expected, skipped = case.expected(), 2**32 // case.cache[0].numel() + 1
    cache = case.cache.new_empty(skipped + len(case.cache), *case.cache.shape[1:])
    cache[skipped:] = case.cache
    case.cache, case.table = cache, case.table + skipped
    expected.check(rows_of(trtllm(case)))
    expected.check(*wrapper(case, return_lse=True)())


def test_a_length_in_a_buffer_that_its_pages_cannot_hold_fails_only_its_request(kernel_device):
    case = LatentCase(kernel_device)
    planned, buffers = graph_wrapper(kernel_device)
    planned.plan(*case.tables("cpu"), *case.layer())
    buffers[3][1] = 3 * 64 + 1
    expected, results = case.expected(), planned.run(*case.parts(), return_lse=True)
    with pytest.raises(ValueError, match="kv_lens"):
        fi_core.check_errors(wait=True)
    expected.out[3] = expected.lse[3] = math.nan
    expected.check(*results)


# Tracing.


@each_name
@each_size
def test_every_name_has_a_definition(name, sizes):
    call = NAMES[name](LatentCase("cpu", 1, sizes=sizes, dtype=torch.bfloat16))
    definition = fi_trace.fi_trace(call.func, **call.keywords)
    rope = f"_kpe{sizes[1]}" if sizes[1] else ""
    assert definition["op_type"] == "mla_paged"
    assert definition["name"].startswith(f"mla_paged_decode_h16_ckv{sizes[0]}{rope}_ps64")


def test_the_definitions_of_prefill_and_of_sparse_attention():
    case = LatentCase("cpu", 2, dtype=torch.bfloat16)
    calls = wrapper(case), trtllm(case, block_tables=case.by_request(case.chosen(32)), sparse_mla_top_k=32)
    prefill, sparse = (fi_trace.fi_trace(call.func, **call.keywords)["name"] for call in calls)
    assert prefill.startswith("mla_paged_prefill_causal_h16_ckv512_kpe64_ps64")
    assert sparse == "dsa_sparse_attention_h16_ckv512_kpe64_topk32_ps64"


def without_spare_pages(case):
    counts = [-(-length // case.page_size) for length in case.kv_lens]
    page_ids = torch.cat([row[:count] for row, count in zip(case.table, counts, strict=True)])
    return case.q_indptr, ints(offsets(counts)), page_ids, case.lengths


@pytest.mark.parametrize(
    ("name", "q_lens", "page_size"),
    [
        ("mla_paged_decode_h16_ckv512_kpe64_ps1", 1, 1),
        ("mla_paged_decode_h16_ckv512_kpe64_ps4", 1, 4),
        ("mla_paged_prefill_causal_h16_ckv512_kpe64_ps1", (3, 1, 2), 1),
    ],
)
def test_a_plan_from_the_host_records_and_replays_under_the_canonical_name(name, q_lens, page_size, tmp_path):
    case = LatentCase("cpu", q_lens, (9, 0, 8), page_size=page_size, dtype=torch.bfloat16)
    planned = BatchMLAPagedAttentionWrapper(case.q)
    planned.plan(*without_spare_pages(case), *case.layer())
    with fi_trace.record(tmp_path):
        results = planned.run(*case.parts(), return_lse=True)
    case.expected().check(*results)
    assert [file.stem for file in tmp_path.glob("definitions/mla_paged/*")] == [name]
    report = command("replay", tmp_path, "--device", "cpu")
    assert "1 of 1 workloads passed" in report


def test_lengths_that_may_leave_a_page_spare_stay_in_the_definition():
    case = LatentCase("cpu", 1, (9, 0, 8), page_size=1, dtype=torch.bfloat16)
    *tables, lengths = without_spare_pages(case)
    in_graph, with_spare_page = graph_wrapper("cpu")[0], BatchMLAPagedAttentionWrapper(case.q)
    in_graph.plan(*tables, lengths, *case.layer())
    with_spare_page.plan(*tables, ints([9, 0, 7]), *case.layer())
    names = [fi_trace.fi_trace(x.run, **wrapper(case).keywords)["name"] for x in (in_graph, with_spare_page)]
    assert names == [f"mla_paged_{stage}_h16_ckv512_kpe64_ps1_lens" for stage in ("prefill_causal", "decode")]


# Errors.

PLAN = (
    "qo_indptr kv_indptr kv_indices kv_len_arr num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale "
    "q_data_type kv_data_type"
)
SUPPORTED = re.escape("(512, 64) or (256, 64) or (512, 0)")


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(head_dim_ckv=384), ValueError, rf"head_dim_ckv and head_dim_kpe .*\(384, 64\).*{SUPPORTED}"),
        (dict(head_dim_ckv=256, head_dim_kpe=0), ValueError, SUPPORTED),
        (dict(num_heads=0), ValueError, "num_heads is 0"),
        (dict(page_size=0), ValueError, "page_size is 0"),
        (dict(sm_scale=None), TypeError, "sm_scale is a NoneType"),
        (dict(q_data_type=torch.int8), ValueError, "q_data_type is torch.int8"),
        (dict(kv_data_type=torch.bfloat16), ValueError, "kv_data_type is torch.bfloat16"),
        (dict(use_profiler=True), NotImplementedError, "use_profiler"),
        (dict(qo_indptr=ints([0, 3, 2, 6])), ValueError, "qo_indptr falls"),
        (dict(kv_indptr=ints([0, 3, 6, 10])), ValueError, "kv_indptr ends at 10"),
        (dict(kv_indices=ints([0, 1, -1, 3, -1, -1, 6, -2, 8])), ValueError, r"kv_indices\[7\] is -2"),
        (dict(kv_len_arr=ints([70, 193, 1])), ValueError, r"kv_len_arr\[1\] is 193, .* room, 192"),
        (dict(kv_len_arr=ints([70, -1, 1])), ValueError, r"kv_len_arr\[1\] is -1"),
        (dict(kv_len_arr=ints([70])), ValueError, "kv_len_arr has 1 entries"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(change, error, message):
    case = LatentCase("cpu")
    planned = planned_wrapper(case)
    arguments = dict(zip(PLAN.split(), (*case.tables(), *case.layer(causal=False)), strict=True))
    with pytest.raises(error, match=message):
        planned.plan(**arguments | change)
    case.expected().check(planned.run(*case.parts()))


def test_graph_mode_needs_buffers_that_fit():
    with pytest.raises(ValueError, match="qo_indptr is None"):
        BatchMLAPagedAttentionWrapper(zeros(0), use_cuda_graph=True)
    for kv_lens, message in ((5, 5), "fix them at 3"), ((500, 1, 1), "buffer holds 20"):
        case = LatentCase("cpu", 1, kv_lens)
        with pytest.raises(ValueError, match=message):
            graph_wrapper("cpu")[0].plan(*case.tables(), *case.layer())


@pytest.mark.parametrize("kind", [BatchMLAPagedAttentionWrapper, BatchMLADecodeCuteDSLWrapper])
def test_run_needs_a_plan(kind):
    with pytest.raises(RuntimeError, match="call plan first"):
        kind(zeros(0)).run(*[None] * 6)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("wrapper", dict(q_nope=None), TypeError, "q_nope is a NoneType"),
        ("wrapper", dict(q_nope=zeros(3, 8, 512)), ValueError, r"q_nope .* end in \(16, 512\)"),
        ("wrapper", dict(q_nope=zeros(3, 16, 512).bfloat16()), ValueError, "q_nope has dtype"),
        ("wrapper", dict(q_nope=zeros(2, 16, 512), q_pe=zeros(2, 16, 64)), ValueError, "q_nope has 2 rows"),
        ("wrapper", dict(q_pe=zeros(3, 16, 0)), ValueError, r"q_pe .* end in \(16, 64\)"),
        ("wrapper", dict(ckv_cache=zeros(9, 32, 512)), ValueError, r"ckv_cache .* end in \(64, 512\)"),
        ("wrapper", dict(ckv_cache=zeros(9, 64, 256)), ValueError, r"\(3, 16, 512\).*\(9, 64, 256\)"),
        ("wrapper", dict(kpe_scale=2.0), ValueError, "need an FP8 cache"),
        ("wrapper", dict(o_scale=2.0), TypeError, "out, with an o_scale,"),
        ("wrapper", dict(kv_len=ints([1, 1, 1])), TypeError, "page_table is a NoneType"),
        ("wrapper", dict(ckv_scale_arr=zeros(9, 64, 4)), NotImplementedError, "ckv_scale_arr"),
        ("wrapper", dict(profiler_buffer=zeros(9)), NotImplementedError, "profiler_buffer"),
        ("trtllm", dict(kv_lora_rank=448, qk_rope_head_dim=128), ValueError, SUPPORTED),
        ("trtllm", dict(kv_cache=zeros(9, 64, 320)), ValueError, r"\(3, 1, 16, 576\) and kv_cache \(9, 64, 320\)"),
        ("trtllm", dict(kv_lora_rank=256), ValueError, "both must end in .* 320"),
        ("trtllm", dict(kv_cache=zeros(9, 2, 64, 576)), ValueError, "size 1 on axis 1"),
        ("trtllm", dict(query=zeros(3, 16, 576)), ValueError, "query .* needs 4 dimensions"),
        ("trtllm", dict(query=zeros(1, 3, 16, 576)), ValueError, "table has 3 requests"),
        ("trtllm", dict(seq_lens=None), TypeError, "seq_lens is a NoneType"),
        ("trtllm", dict(sparse_mla_top_k=8), ValueError, r"block_tables .* needs \(3, 1, 8\)"),
        ("trtllm", dict(sparse_mla_top_k=-1), ValueError, "sparse_mla_top_k is -1"),
        ("trtllm", dict(sparse_mla_top_k_lens=ints([1, 1, 1])), ValueError, "needs a sparse_mla_top_k"),
        ("trtllm", dict(return_lse_base="ln"), ValueError, "return_lse_base is 'ln'"),
        ("trtllm", dict(sinks=[zeros(16)] * 2), ValueError, "sinks holds 2"),
        ("trtllm", dict(out=zeros(3, 1, 16, 576)), ValueError, r"out .* needs \(3, 1, 16, 512\)"),
        ("xqa_batch", dict(qk_rope_head_dim=32), ValueError, SUPPORTED),
        ("xqa", dict(q=zeros(3, 1, 16, 128)), ValueError, rf"\(3, 1, 16, 128\) .* \(9, 64, 576\).*{SUPPORTED}"),
        ("xqa", dict(q=zeros(3, 2, 16, 576)), ValueError, "size 1 on axis 1"),
        ("xqa", dict(v_cache=zeros(9, 64, 576)), ValueError, "v_cache is another tensor"),
        ("xqa", dict(k_cache=zeros(9, 64, 576).bfloat16()), ValueError, "^k_cache has dtype"),
        ("xqa", dict(page_size=32), ValueError, "page_size is 32"),
        ("xqa", dict(output=None), TypeError, "output is a NoneType"),
        ("cute_dsl", dict(q=zeros(3, 1, 8, 576)), ValueError, r"q .* end in \(16, 576\)"),
        ("cute_dsl", dict(kv_cache=zeros(9, 32, 576)), ValueError, r"kv_cache .* end in \(64, 576\)"),
        ("cute_dsl", dict(out=zeros(3, 1, 16, 512).bfloat16()), ValueError, "out has dtype"),
    ],
)
def test_bad_arguments(name, change, error, message):
    with pytest.raises(error, match=message):
        NAMES[name](LatentCase("cpu", 1), **change)()


@pytest.mark.parametrize("scales", [(None, None), (0.5, None), (None, 0.5), (0.0, 1.0), (1.0, math.inf)], ids=str)
def test_an_fp8_cache_needs_both_its_scales(scales):
    with pytest.raises(ValueError, match=r"(ckv|kpe)_scale is"):
        wrapper(LatentCase("cpu", kv_dtype=E4M3), ckv_scale=scales[0], kpe_scale=scales[1])()


UNIMPLEMENTED = dict(
    skip_softmax_threshold_scale_factor=0.1, uses_shared_paged_kv_idx=False, kv_scale_format="pow2_fp32",
    enable_dcp=True, cp_world=2, cp_rank=1, causal_seqlens_kv_global=ints([1, 1, 1]), use_fp16_softmax=True,
    batch_invariant=True,
)  # fmt: skip


@pytest.mark.parametrize("option", UNIMPLEMENTED)
def test_an_unimplemented_option_is_refused(option):
    with pytest.raises(NotImplementedError, match=f"{option} is"):
        trtllm(LatentCase("cpu", 1), **{option: UNIMPLEMENTED[option]})()


def test_the_cute_dsl_plan_refuses_other_sizes_and_variants():
    with pytest.raises(ValueError, match=f"kv_lora_rank and qk_rope_head_dim .*{SUPPORTED}"):
        BatchMLADecodeCuteDSLWrapper(None).plan(kv_lora_rank=128)
    with pytest.raises(NotImplementedError, match="variant"):
        BatchMLADecodeCuteDSLWrapper(None).plan(variant="alibi")


@each_name
def test_tensors_on_two_devices_are_refused(name):
    case = LatentCase("cpu", 1)
    case.cache = case.cache.to("meta")
    with pytest.raises(ValueError, match="is on meta"):
        NAMES[name](case)()


# concat_mla_k.


@pytest.mark.parametrize(
    ("dtype", "heads", "nope", "rope", "margin"),
    [
        (torch.float16, 128, 128, 64, 8),
        (torch.float16, 3, 72, 10, 1),
        (torch.float16, 5, 256, 0, 8),
        (torch.float16, 1, 2056, 64, 8),
        (E4M3, 20, 128, 64, 16),
        (torch.float8_e5m2, 20, 64, 64, 16),
    ],
    ids=str,
)
def test_concat_copies_every_bit_between_views(dtype, heads, nope, rope, margin, any_device):
    def random_bits(heads, size):
        whole = torch.randint(256, (9, heads + 2, (size + 2 * margin) * dtype.itemsize), dtype=torch.uint8)
        whole = whole.to(any_device).view(dtype)
        return whole, whole[1:-1, 1:-1, margin:-margin]

    (whole, k), (_, k_nope), (_, k_rope) = (random_bits(*x) for x in ((heads, nope + rope), (heads, nope), (1, rope)))
    bits = torch.uint8 if dtype.itemsize == 1 else torch.int16
    expected = whole.view(bits).clone()
    inside = expected[1:-1, 1:-1, margin:-margin]
    inside[..., :nope], inside[..., nope:] = k_nope.view(bits), k_rope.view(bits)
    returned = concat_mla_k(k, k_nope, k_rope)
    assert returned is None
    concat_mla_k(k[:0], k_nope[:0], k_rope[:0])
    assert torch.equal(whole.view(bits), expected)


@pytest.mark.gpu
def test_concat_past_2_to_the_31_elements():
    tokens = 2**31 // (128 * 192) + 2
    k = torch.empty(tokens, 128, 192, dtype=torch.float16, device="cuda")
    k_nope, k_rope = k.new_empty(1, 128, 128).normal_().expand(tokens, -1, -1), k.new_empty(tokens, 1, 64).normal_()
    concat_mla_k(k, k_nope, k_rope)
    assert torch.equal(k[-1], torch.cat([k_nope[-1], k_rope[-1].expand(128, -1)], 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(k=zeros(2, 4, 128)), r"k has shape \(2, 4, 128\), but needs \(2, 4, 192\)"),
        (dict(k_rope=zeros(2, 4, 64)), r"k_rope has shape \(2, 4, 64\), but needs \(2, 1, 64\)"),
        (dict(k_rope=zeros(2, 1, 64, dtype=E4M3)), "k_rope has dtype"),
        (dict(k_nope=zeros(2, 128)), "k_nope .* needs 3 dimensions"),
    ],
)
def test_concat_refuses_parts_that_do_not_fit(change, message):
    with pytest.raises(ValueError, match=message):
        concat_mla_k(**dict(k=zeros(2, 4, 192), k_nope=zeros(2, 4, 128), k_rope=zeros(2, 1, 64)) | change)
