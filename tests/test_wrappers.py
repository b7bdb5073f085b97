"""The decode and prefill wrappers: their tables, their graph mode, and what they refuse."""

import math

import pytest
import torch

import fi_core
from attention_cases import DECODE, POISON, Case
from fi_attention import attention
from wrapper_cases import (
    CPU,
    CUDA,
    META,
    WRAPPERS,
    causal_if_prefill,
    each_kind,
    graph_mode,
    ints,
    later_cases,
    make_case,
    make_wrapper,
    paged_kinds,
    plan,
    planned,
    prefill_kinds,
    roomy_case,
    run,
    tables_of,
)


@each_kind
@pytest.mark.parametrize("place", ["host", "device", "mixed"])
def test_tables_may_be_anywhere(kind, place, device):
    case = make_case(kind, device)
    tables = tables_of(case, device if place == "device" else CPU)
    if place == "mixed":
        tables[-2] = tables[-2].to(device)
    case.expected().check(*run(planned(kind, case, tables=tables), case))


@each_kind
def test_int64_and_mixed_index_dtypes(kind):
    case = make_case(kind, CPU)
    tables = tables_of(case)
    for index, table in enumerate(tables):
        tables[index] = table.long()
        case.expected().check(*run(planned(kind, case, tables=tables), case))


@each_kind
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_dtypes_by_name(kind, dtype):
    case = make_case(kind, CPU, changes={"dtype": getattr(torch, dtype)})
    wrapper = planned(kind, case, q_data_type=dtype, kv_data_type=dtype, o_data_type=dtype)
    case.expected().check(run(wrapper, case, return_lse=False))


def test_data_type_fills_in_the_dtypes_left_as_none():
    case = make_case("decode", CPU, changes={"dtype": torch.bfloat16})
    case.expected().check(*run(planned("decode", case, q_data_type=None, data_type="bfloat16"), case))


@each_kind
def test_empty_batch(kind, device):
    case = make_case(kind, device, [], [])
    out, lse = run(planned(kind, case), case)
    assert (out.shape, lse.shape) == ((0, 8, 128), (0, 8))


@paged_kinds
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("stacked", [False, True])
def test_cache_forms(kind, kv_layout, stacked, device):
    case = make_case(kind, device)
    cache = [(x if kv_layout == "NHD" else x.transpose(1, 2)).contiguous() for x in (case.k, case.v)]
    wrapper = make_wrapper(kind, device, kv_layout)
    plan(wrapper, case)
    case.expected().check(*wrapper.run(case.q, torch.stack(cache, 1) if stacked else tuple(cache), return_lse=True))


@paged_kinds
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_pages_of_one_key_need_no_page_axis(kind, kv_layout):
    case = make_case(kind, CPU, changes={"page_size": 1})
    wrapper = make_wrapper(kind, CPU, kv_layout)
    plan(wrapper, case)
    pair = case.k[:, 0], case.v[:, 0]
    for cache in pair, torch.stack(pair, 1):
        case.expected().check(wrapper.run(case.q, cache))


def test_ragged_head_major(device):
    case = make_case("ragged", device, layout="head_major")
    wrapper = make_wrapper("ragged", device, "HND")
    plan(wrapper, case)
    case.expected().check(*wrapper.run(case.q, case.k.transpose(0, 1), case.v.transpose(0, 1), return_lse=True))


@prefill_kinds
def test_values_of_another_head_size(kind):
    case = make_case(kind, CPU, changes={"size": 192, "v_size": 128})
    case.expected(causal=True).check(*run(planned(kind, case, head_dim_vo=128, causal=True), case))


def test_several_queries_for_each_decoding_request_are_causal(device):
    case = Case(DECODE, 3, [70, 2, 0, 300], device)
    expected = case.expected(causal=True)
    expected.check(*run(planned("decode", case, q_len_per_req=3), case))
    expected.check(*run(planned("decode", case), case, q_len_per_req=3))
    with pytest.raises(ValueError, match="q has 12 rows, but needs 1 for each of 4"):
        run(planned("decode", case), case)


@each_kind
@pytest.mark.parametrize("sm_scale", [None, 0.2])
def test_scales(kind, sm_scale, device):
    case = make_case(kind, device)
    wrapper, scale = planned(kind, case, sm_scale=sm_scale), sm_scale or 128**-0.5
    case.expected(scale=scale).check(*run(wrapper, case))
    case.expected(scale=scale / 4).check(*run(wrapper, case, k_scale=0.25))
    case.expected(scale=scale * 0.75, out_scale=0.5).check(*run(wrapper, case, q_scale=3, k_scale=0.25, v_scale=0.5))


@each_kind
def test_scales_may_be_tensors(kind):
    case = make_case(kind, CPU)
    results = run(planned(kind, case), case, q_scale=3, k_scale=torch.tensor(0.25), v_scale=torch.tensor([0.5]))
    case.expected(scale=128**-0.5 * 0.75, out_scale=0.5).check(*results)


@each_kind
def test_given_outputs_are_filled_and_returned(kind, device):
    case = make_case(kind, device)
    wrapper = planned(kind, case)
    out, lse = torch.full_like(case.q, POISON), torch.full(case.q.shape[:2], POISON, device=device)
    assert run(wrapper, case, out=out, lse=lse, return_lse=False) is out
    case.expected().check(out, lse)
    assert run(wrapper, case, lse=lse)[1] is lse


@prefill_kinds
@pytest.mark.parametrize(("base", "layout"), [("ln", "NH"), ("log2", "HN"), ("ln", "HN")])
def test_lse_base_and_layout(kind, base, layout, device):
    case = make_case(kind, device)
    wrapper = planned(kind, case)
    out, lse = run(wrapper, case, lse_base=base, lse_layout=layout)
    assert lse.is_contiguous()
    case.expected().check(out, (lse.T if layout == "HN" else lse) / (math.log(2) if base == "ln" else 1))
    given = torch.full_like(lse, POISON)
    run(wrapper, case, lse=given, lse_base=base, lse_layout=layout, return_lse=False)
    assert torch.equal(given, lse)


@each_kind
def test_hints_and_options_that_are_off_change_nothing(kind):
    case = make_case(kind, CPU)
    off = {"window_left": -1, "logits_soft_cap": 0.0, "fixed_split_size": -1, "disable_split_kv": False}
    hints = {"non_blocking": False, "seq_lens": torch.tensor(case.kv_lens)}
    if kind != "decode":
        hints |= {"use_fp16_qk_reduction": True, "max_sequence_kv": 300, "uniform_q_len": 0, "has_sinks": False}
    late = {"window_left": -1, "skip_softmax_threshold_scale_factor": 0.0}
    if kind == "paged":
        late |= {"use_fp16_softmax": False, "uses_spcompress": False}
    elif kind == "ragged":
        hints, late = hints | {"qo_indptr_cpu": case.batch.q_indptr, "kv_indptr_cpu": case.batch.kv_indptr}, {}
    wrapper = make_wrapper(kind, CPU, backend="fa3")
    plan(wrapper, case, **off, **hints)
    case.expected().check(*run(wrapper, case, enable_pdl=True, **late))


TENSOR = torch.ones(8)


@each_kind
def test_extra_positional_arguments_are_refused(kind):
    case = make_case(kind, CPU)
    with pytest.raises(NotImplementedError, match="^args is"):
        run(planned(kind, case), case, TENSOR)


GOOD_PLAN = {
    "qo_indptr": ints(0, 2, 3),
    "paged_kv_indptr": ints(0, 2, 3),
    "paged_kv_indices": ints(0, 1, 2),
    "paged_kv_last_page_len": ints(16, 1),
    "num_qo_heads": 8,
    "num_kv_heads": 2,
    "head_dim_qk": 128,
    "page_size": 16,
}


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("qo_indptr", [0, 2, 3], TypeError),
        ("qo_indptr", None, TypeError),
        ("qo_indptr", ints(0, 2), ValueError),
        ("qo_indptr", ints(1, 2, 3), ValueError),
        ("qo_indptr", ints(0, 4, 3), ValueError),
        ("paged_kv_indptr", ints(), ValueError),
        ("paged_kv_indptr", ints(0, 2, 3).float(), ValueError),
        ("paged_kv_indptr", ints(-1, 2, 3), ValueError),
        ("paged_kv_indptr", ints(0, 3, 2), ValueError),
        ("paged_kv_indptr", ints(0, 2, 4), ValueError),
        ("paged_kv_indices", ints(0, 1, 2)[None], ValueError),
        ("paged_kv_indices", ints(0, -1, 2), ValueError),
        ("paged_kv_indices", ints(0, 1, 2).to(META), ValueError),
        ("paged_kv_last_page_len", ints(16), ValueError),
        ("paged_kv_last_page_len", ints(17, 1), ValueError),
        ("paged_kv_last_page_len", ints(16, -1), ValueError),
        ("num_qo_heads", 7, ValueError),
        ("num_qo_heads", 8.0, TypeError),
        ("num_kv_heads", 0, ValueError),
        ("head_dim_qk", 513, ValueError),
        ("head_dim_vo", 0, ValueError),
        ("page_size", 0, ValueError),
        ("q_data_type", "float17", ValueError),
        ("q_data_type", torch.int8, ValueError),
        ("kv_data_type", torch.bfloat16, ValueError),
        ("o_data_type", torch.float8_e5m2, ValueError),
        ("sm_scale", TENSOR, TypeError),
        ("window_left", 4.5, TypeError),
        ("logits_soft_cap", -1.0, ValueError),
        ("logits_soft_cap", math.nan, ValueError),
        ("fixed_split_size", "4", TypeError),
        ("custom_mask", torch.ones(65), ValueError),
        ("custom_mask", torch.ones(64, dtype=torch.bool), ValueError),
        ("custom_mask", torch.ones(65, dtype=torch.bool, device=META), ValueError),
        ("packed_custom_mask", [255] * 9, TypeError),
        ("packed_custom_mask", torch.ones(8, dtype=torch.uint8), ValueError),
    ],
)
def test_a_bad_plan_is_refused_and_leaves_the_last_one_in_force(name, value, error, device):
    case = make_case("paged", device)
    wrapper = planned("paged", case, causal=True)
    with pytest.raises(error, match=rf"^{name}\b"):
        wrapper.plan(**GOOD_PLAN | {name: value})
    case.expected(causal=True).check(*run(wrapper, case))


@pytest.mark.parametrize(
    ("kind", "table", "name"),
    [("decode", 0, "indptr"), ("decode", 1, "indices"), ("decode", 2, "last_page_len"), ("ragged", 1, "kv_indptr")],
)
def test_errors_use_the_wrappers_own_names(kind, table, name):
    case = make_case(kind, CPU)
    tables = tables_of(case)
    tables[table][1] = -1
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        planned(kind, case, tables=tables)


@paged_kinds
def test_last_page_len_is_ignored_without_pages(kind):
    case = make_case(kind, CPU)
    case.batch.last_page_len[2] = 99
    case.expected().check(*run(planned(kind, case), case))


@each_kind
@pytest.mark.parametrize(
    ("message", "error", "change"),
    [
        ("q is a list", TypeError, lambda c: {"q": []}),
        ("q has dtype", ValueError, lambda c: {"q": c.q.float(), "k": c.k.float(), "v": c.v.float()}),
        ("q has shape", ValueError, lambda c: {"q": c.q[:, :4]}),
        ("q has shape", ValueError, lambda c: {"q": c.q[0, 0, 0]}),
        ("q has 2 rows", ValueError, lambda c: {"q": c.q[:2]}),
        ("^k( .from paged_kv_cache.)? has dtype", ValueError, lambda c: {"k": c.k.bfloat16()}),
        ("^k( .from paged_kv_cache.)? has shape", ValueError, lambda c: {"k": c.k[:, :1], "v": c.v[:, :1]}),
        (
            "^k( .from paged_kv_cache.)? has shape",
            ValueError,
            lambda c: {"k": c.k.transpose(-2, -3), "v": c.v.transpose(-2, -3)},
        ),
        ("^v( .from paged_kv_cache.)? has shape", ValueError, lambda c: {"v": c.v[..., :64]}),
    ],
)
def test_run_refuses_tensors_that_differ_from_the_plan(kind, message, error, change):
    case = make_case(kind, CPU)
    wrapper = planned(kind, case)
    vars(case).update(change(case))
    with pytest.raises(error, match=message):
        run(wrapper, case)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("lse_base", "log10", ValueError),
        ("lse_layout", "NHD", ValueError),
        ("lse", torch.empty(8, 52), ValueError),
        ("out", torch.empty(52, 8, 128), ValueError),
        ("q_scale", TENSOR, ValueError),
        ("k_scale", "1", TypeError),
        ("v_scale", TENSOR[:1].half(), ValueError),
    ],
)
def test_run_refuses_bad_options(name, value, error):
    case = make_case("paged", CPU)
    with pytest.raises(error, match=rf"^{name}\b"):
        run(planned("paged", case), case, **{name: value})


@each_kind
def test_misuse_of_the_wrapper_itself(kind):
    with pytest.raises(TypeError, match="float_workspace_buffer is a NoneType"):
        WRAPPERS[kind](None)
    with pytest.raises(ValueError, match="kv_layout is 'DHN'"):
        make_wrapper(kind, CPU, "DHN")
    with pytest.raises(RuntimeError, match="call plan first"):
        run(make_wrapper(kind, CPU), make_case(kind, CPU))


@each_kind
def test_host_tables_are_copied(kind, device):
    case = make_case(kind, device)
    tables = tables_of(case, CPU)
    wrapper = planned(kind, case, tables=tables)
    for table in tables:
        table.fill_(-1)
    case.expected().check(*run(wrapper, case))


def test_wrappers_keep_nothing_in_a_shared_workspace(device):
    workspace = torch.zeros(64, dtype=torch.uint8, device=device)
    pairs = [(wrapper(workspace), make_case(kind, device)) for kind, wrapper in WRAPPERS.items()]
    for pair in pairs:
        plan(*pair)
    for wrapper, case in pairs:
        case.expected().check(*run(wrapper, case))
    assert not workspace.any()


@each_kind
def test_graph_mode_plans_into_its_buffers_and_runs_from_them(kind, device):
    case, wrapper = graph_mode(kind, device)
    assert wrapper.is_cuda_graph_enabled
    assert not make_wrapper(kind, device).is_cuda_graph_enabled
    plan(wrapper, case, [table for table in case.batch[1:] if table is not None])
    case.expected().check(*run(wrapper, case))

    through_plan, _, through_buffers = later_cases(kind, device)
    plan(wrapper, through_plan, [table.long() for table in tables_of(through_plan, CPU)])
    assert all(map(torch.equal, tables_of(case), tables_of(through_plan)))
    through_plan.expected().check(*run(wrapper, through_plan))
    case.copy_tables_from(through_buffers)
    through_buffers.expected().check(*run(wrapper, through_buffers))


@each_kind
def test_graph_mode_refuses_bad_buffers(kind):
    *first, last = tables_of(make_case(kind, CPU))
    for bad, message in (None, "is None"), (last[1:], "entries"), (last.float(), "dtype"), (last.to(META), "is on"):
        with pytest.raises(ValueError, match=rf"_buf(fer)? .*{message}"):
            make_wrapper(kind, CPU, buffers=[*first, bad])


@pytest.mark.parametrize(
    ("kind", "message", "q_lens", "kv_lens", "room", "options"),
    [
        ("decode", "indptr has 3 requests", 1, [5] * 3, None, {}),
        ("decode", "indices has 502 entries", 1, [5] * 4, 501, {}),
        ("decode", "q_len_per_req is 2", 1, [5] * 4, None, {"q_len_per_req": 2}),
        ("paged", "paged_kv_indptr has 5 requests", 1, [5] * 5, None, {}),
        ("paged", "paged_kv_indices has 502 entries", 1, [5] * 4, 501, {}),
        ("paged", "qo_indptr ends at 604", 151, [5] * 4, None, {}),
        ("ragged", "qo_indptr ends at 604", 151, [5] * 4, None, {}),
    ],
)
def test_graph_mode_refuses_a_plan_that_does_not_fit(kind, message, q_lens, kv_lens, room, options, device):
    case, wrapper = graph_mode(kind, device)
    plan(wrapper, case)
    before = tables_of(case)
    with pytest.raises(ValueError, match=f"^{message}"):
        plan(wrapper, make_case(kind, device, q_lens, kv_lens, room=room), **options)
    assert all(map(torch.equal, tables_of(case), before))


def test_max_total_num_rows_replaces_the_first_plans_bound():
    case, wrapper = graph_mode("paged", CPU, max_total_num_rows=600)
    plan(wrapper, make_case("paged", CPU))
    plan(wrapper, roomy_case("paged", CPU, [150] * 4, [150] * 4))
    with pytest.raises(ValueError, match="^qo_indptr ends at 604"):
        plan(wrapper, make_case("paged", CPU, 151))


def test_an_int64_page_id_does_not_wrap_in_an_int32_buffer():
    case, wrapper = graph_mode("decode", CPU)
    tables = [table.long() for table in tables_of(case)]
    tables[1][1] += 2**32
    plan(wrapper, case, tables)
    with pytest.raises(ValueError, match="page_ids"):
        run(wrapper, case)


@each_kind
def test_run_compiles_whole(kind, device):
    options = {"k_scale": 0.5} | ({} if kind == "decode" else {"lse_base": "ln", "lse_layout": "HN"})
    wrapper = make_wrapper(kind, device)

    def layer(q, cache):
        return wrapper.run(q, *(cache.unbind(1) if kind == "ragged" else (cache,)), return_lse=True, **options)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for lengths in ([40, 9], [70, 300]), ([3, 50, 0], [2, 50, 9]), ([20] * 5, [33] * 5):
        case = make_case(kind, device, *lengths)
        plan(wrapper, case, **causal_if_prefill(kind))
        cache = torch.stack([case.k, case.v], 1)
        assert all(map(torch.equal, compiled(case.q, cache), layer(case.q, cache)))


@each_kind
@pytest.mark.parametrize("tables_on", [CPU, META], ids=str)
def test_a_dry_run_on_meta_tensors_lists_the_kernels_of_attention(kind, tables_on):
    case = make_case(kind, CPU, layout="dense")
    with fi_core.dry_run("a100") as wanted:
        attention(case.q, case.k, case.v, case.batch, return_lse=True)
    case.q, case.k, case.v = (x.to(META) for x in (case.q, case.k, case.v))
    wrapper = make_wrapper(kind, META)
    with fi_core.dry_run("a100") as specs:
        plan(wrapper, case, tables_of(case, tables_on))
        out, _ = run(wrapper, case)
    assert (out.device, out.shape) == (META, case.q.shape)
    assert specs == wanted != []


@pytest.mark.gpu
@each_kind
def test_device_tables_are_kept_by_reference(kind):
    case = roomy_case(kind, CUDA, [150] * 4, [150] * 4)
    wrapper = planned(kind, case, tables=[table for table in case.batch[1:] if table is not None])
    later = next(later_cases(kind, CUDA))
    case.copy_tables_from(later)
    later.expected().check(*run(wrapper, later))


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("update", ["plan from the host", "plan from the device", "overwrite the buffers"])
def test_a_captured_run_serves_later_lengths(kind, update):
    case, wrapper = graph_mode(kind, CUDA)
    options = causal_if_prefill(kind)
    plan(wrapper, case, **options)
    run(wrapper, case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(wrapper, case)
    for later in later_cases(kind, CUDA):
        case.copy_data_from(later)
        if update == "overwrite the buffers":
            case.copy_tables_from(later)
        else:
            plan(wrapper, later, tables_of(later, CPU if update == "plan from the host" else CUDA), **options)
        graph.replay()
        later.expected(**options).check(*results)


@pytest.mark.gpu
@paged_kinds
@pytest.mark.parametrize("use_cuda_graph", [False, True])
@pytest.mark.parametrize("spare_entries", [0, 50_000], ids=["small tables", "large tables"])
def test_the_host_runs_ahead(kind, use_cuda_graph, spare_entries):
    cases = [make_case(kind, CUDA), make_case(kind, CUDA, [1, 20, 30, 0], [500, 20, 31, 16])]

    def pinned_tables(case):
        tables = tables_of(case, CPU)
        tables[-2] = torch.nn.functional.pad(tables[-2], (0, spare_entries))
        return [table.pin_memory() for table in tables]

    buffers = [table.cuda() for table in pinned_tables(cases[1])]  # the second case has more pages
    wrapper = make_wrapper(kind, CUDA, buffers=buffers if use_cuda_graph else None)
    # The first rounds compile the kernels and fill the allocators' pools, which may wait for the GPU.
    for _ in range(3):
        tables, results = [pinned_tables(case) for case in cases], []
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)
        long_kernel = torch.cuda.current_stream().record_event()
        for case, own_tables in zip(cases, tables, strict=True):
            plan(wrapper, case, own_tables)
            for table in own_tables:
                table.fill_(-1)
            results.append(run(wrapper, case))
        host_was_ahead = not long_kernel.query()
        for case, result in zip(cases, results, strict=True):
            case.expected().check(*result)
    assert host_was_ahead
