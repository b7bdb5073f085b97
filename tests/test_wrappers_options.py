"""The options of the decode and prefill wrappers, their older method names, and `fast_decode_plan`."""

import functools

import pytest
import torch

import fi_attention
import fi_core
import fi_trace
from attention_cases import DECODE, E4M3, E5M2, Case
from fi_attention import fast_decode_plan
from wrapper_cases import (
    CPU,
    CUDA,
    META,
    causal_if_prefill,
    each_kind,
    flat_mask,
    graph_mode,
    inputs_of,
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

# Each of these compiles kernels of its own, so most single options run on the CPU alone.
MASKED = {"mask": "packed"}
CAPPED_FP8 = {"soft_cap": True, "kv_dtype": E4M3, "out_dtype": torch.bfloat16}
SCALES = {"q_scale": 3, "k_scale": 0.25, "v_scale": 0.5}
SCALED = {"scale": 0.75 * 128**-0.5, "out_scale": 0.5}


def operator_arguments(call):
    with fi_core.observers.list_calls() as calls:
        call()
    return calls[-1].arguments


@each_kind
@pytest.mark.parametrize("window", [0, 20])
@pytest.mark.parametrize("causal", [False, True])
def test_window(kind, window, causal, device):
    case = make_case(kind, device, window=window)
    options = causal_if_prefill(kind) if causal else {}
    case.expected(causal).check(*run(planned(kind, case, **options), case))


@paged_kinds
def test_a_window_given_to_run_serves_that_call_alone(kind, device):
    case = make_case(kind, device)
    wrapper, whole = planned(kind, case), case.expected()
    case.window = 7
    case.expected().check(*run(wrapper, case, window_left=7))
    whole.check(*run(wrapper, case))
    whole.check(*run(planned(kind, case), case, window_left=-1))


@each_kind
@pytest.mark.parametrize(
    "changes",
    [
        {"soft_cap": True},
        {"kv_dtype": E4M3},
        {"kv_dtype": E5M2},
        {"dtype": E4M3, "out_dtype": torch.bfloat16},
        {"out_dtype": torch.bfloat16},
        {"out_dtype": E4M3},
    ],
    ids=str,
)
def test_caps_and_dtypes(kind, changes):
    case = make_case(kind, CPU, changes=changes)
    out, lse = run(planned(kind, case), case, **SCALES)
    assert out.dtype == case.out_dtype
    case.expected(**SCALED).check(out, lse)


@paged_kinds
def test_sinks(kind):
    case = make_case(kind, CPU, changes={"sinks": True})
    case.expected(**SCALED).check(*run(planned(kind, case), case, **SCALES))


@each_kind
def test_options_together(kind, device):
    case = make_case(kind, device, changes=CAPPED_FP8 | {"sinks": kind != "ragged"}, window=33)
    wrapper = planned(kind, case, **causal_if_prefill(kind))
    case.expected(causal=True, **SCALED).check(*run(wrapper, case, **SCALES))


@each_kind
def test_dtypes_that_differ_from_the_plan_are_refused(kind):
    case = make_case(kind, CPU, changes={"kv_dtype": E4M3})
    with pytest.raises(ValueError, match=r"^k( \(from paged_kv_cache\))? has dtype torch.float8_e4m3fn"):
        run(planned(kind, case, kv_data_type=None), case)
    with pytest.raises(ValueError, match="^out has dtype torch.float16"):
        run(planned(kind, case, o_data_type="bfloat16"), case, out=torch.empty_like(case.q))
    with pytest.raises(ValueError, match="^q_data_type .* without an o_data_type"):
        planned(kind, case, q_data_type=E4M3)


@prefill_kinds
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("tables_on", "mask_on"), [("host", "host"), ("host", "device"), ("device", "device")])
def test_a_mask_replaces_the_causal_rule_but_not_the_window(kind, packed, tables_on, mask_on, device):
    case = make_case(kind, device, [3, 40, 0, 3, 9], [11, 70, 5, 0, 300], MASKED, window=50)
    places = {"host": CPU, "device": device}
    mask = flat_mask(case, packed).to(places[mask_on])
    masks = {"packed_custom_mask": mask, "custom_mask": ~flat_mask(case)} if packed else {"custom_mask": mask}
    wrapper = planned(kind, case, tables=tables_of(case, places[tables_on]), causal=True, **masks)
    if mask.is_cpu:
        mask.zero_()
    case.expected().check(*run(wrapper, case))


@prefill_kinds
def test_a_mask_may_be_too_long_and_the_next_plan_drops_it(kind):
    case, plain = make_case(kind, CPU, changes=MASKED), make_case(kind, CPU)
    wrapper = planned(kind, case, custom_mask=flat_mask(case).repeat(2))
    case.expected().check(*run(wrapper, case))
    plan(wrapper, plain)
    plain.expected().check(*run(wrapper, plain))


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_mask_too_short_for_device_tables_spoils_only_its_request(packed):
    case = make_case("paged", CUDA, changes=MASKED)
    mask = {"packed_custom_mask" if packed else "custom_mask": flat_mask(case, packed)[:-1].cuda()}
    out, _ = run(planned("paged", case, tables=tables_of(case, CUDA), **mask), case)
    with pytest.raises(ValueError, match="mask_indptr"):
        fi_core.check_errors(wait=True)
    assert out[case.rows_of(3)].isnan().all() and out[: case.rows_of(3).start].isfinite().all()


def mask_buffers(device, size=30_000, dtype=torch.int64):
    return {
        "custom_mask_buf": torch.zeros(size, dtype=torch.uint8, device=device),
        "mask_indptr_buf": torch.zeros(5, dtype=dtype, device=device),
    }


@prefill_kinds
@pytest.mark.parametrize("packed", [False, True])
def test_graph_mode_plans_a_mask_into_its_buffers_and_always_applies_it(kind, packed):
    buffers = mask_buffers(CPU, dtype=torch.int32)
    _, wrapper = graph_mode(kind, CPU, **buffers)
    case = roomy_case(kind, CPU, [3, 1, 0, 9], [7, 3, 70, 30], MASKED)
    plan(wrapper, case, **{"packed_custom_mask": flat_mask(case, packed=True)} if packed else {})
    assert buffers["mask_indptr_buf"].tolist() == [0, 3, 4, 4, 38]
    assert torch.equal(buffers["custom_mask_buf"][:38], flat_mask(case, packed=True))
    plan(wrapper, case, custom_mask=None, causal=True)
    case.expected().check(*run(wrapper, case))


@prefill_kinds
def test_graph_mode_refuses_a_mask_that_does_not_fit(kind):
    case = roomy_case(kind, CPU, [3, 1, 0, 9], [7, 3, 70, 30], MASKED)
    for buffers, message in ({}, "needs custom_mask_buf"), (mask_buffers(CPU, 37), "takes 38 bytes"):
        owner, wrapper = graph_mode(kind, CPU, **buffers)
        before = tables_of(owner)
        with pytest.raises(ValueError, match=f"^custom_mask .*{message}"):
            plan(wrapper, case)
        assert all(map(torch.equal, tables_of(owner), before))
    for name, good in mask_buffers(CPU).items():
        for bad in None, good.float(), good[None], good.to(META):
            with pytest.raises(ValueError, match=f"^{name}"):
                graph_mode(kind, CPU, **mask_buffers(CPU) | {name: bad})


@pytest.mark.gpu
@prefill_kinds
@pytest.mark.parametrize("place", [CPU, CUDA], ids=str)
def test_a_captured_run_serves_later_masks(kind, place):
    _, wrapper = graph_mode(kind, CUDA, **mask_buffers(CUDA))
    case = roomy_case(kind, CUDA, [150] * 4, [150] * 4, MASKED)
    plan(wrapper, case)
    run(wrapper, case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(wrapper, case)
    later = roomy_case(kind, CUDA, [30, 1, 0, 9], [3001, 3, 70, 0], MASKED)
    case.copy_data_from(later)
    plan(wrapper, later, tables_of(later, place), custom_mask=flat_mask(later).to(place))
    graph.replay()
    later.expected().check(*results)


@each_kind
@pytest.mark.parametrize("option", [{"fixed_split_size": 64}, {"disable_split_kv": True}, {"batch_invariant": True}])
def test_each_way_to_ask_for_batch_invariance(kind, option):
    case = make_case(kind, CPU, 2)
    wrapper = planned(kind, case, **option)
    arguments = operator_arguments(lambda: run(wrapper, case))
    assert arguments["batch_invariant"] and (arguments["q_indptr"] is None) == (kind == "decode")
    plan(wrapper, case)
    assert not operator_arguments(lambda: run(wrapper, case))["batch_invariant"]


def test_a_batch_invariant_request_keeps_its_bits_alone(device):
    case = make_case("decode", device, kv_lens=[9000, 5, 0, 300])
    wrapper = make_wrapper("decode", device, batch_invariant=True)
    plan(wrapper, case)
    together = run(wrapper, case)
    case.expected().check(*together)
    indptr, indices, last_page_len = tables_of(case, CPU)
    plan(wrapper, case, [indptr[:2], indices, last_page_len[:1]])
    alone = wrapper.run(case.q[:1], (case.k, case.v), return_lse=True)
    assert all(torch.equal(one, many[:1]) for one, many in zip(alone, together, strict=True))


@prefill_kinds
@pytest.mark.parametrize(
    ("q_lens", "padding", "is_equal"),
    [([4] * 4, 0, True), ([5] * 4, 0, False), ([2] * 4, 4, False), ([2, 1, 3, 2], 0, False)],
)
def test_short_equal_requests_take_the_form_of_decoding(kind, q_lens, padding, is_equal):
    case = make_case(kind, CPU, q_lens, padding=padding)
    wrapper = planned(kind, case, causal=True)
    assert (operator_arguments(lambda: run(wrapper, case))["q_indptr"] is None) == is_equal
    case.expected(causal=True).check(*run(wrapper, case))


def test_one_long_prompt_keeps_its_canonical_name():
    case = make_case("paged", CPU, [40], [70])
    definition = fi_trace.fi_trace(planned("paged", case, causal=True).run, q=case.q, paged_kv_cache=(case.k, case.v))
    assert definition["name"] == "gqa_paged_prefill_causal_h8_kv2_d128_ps16_fp16"


@prefill_kinds
def test_a_graph_keeps_its_query_table_though_its_first_requests_are_equal(kind):
    case, wrapper = graph_mode(kind, CPU)
    plan(wrapper, case)
    assert operator_arguments(lambda: run(wrapper, case))["q_indptr"] is case.batch.q_indptr


@each_kind
def test_forward_replaces_the_planned_settings_defaults_included(kind):
    case, wrapper = make_case(kind, CPU), make_wrapper(kind, CPU)
    assert type(wrapper).begin_forward is type(wrapper).plan
    plan(wrapper, case, window_left=2, logits_soft_cap=1.0, sm_scale=0.01, **causal_if_prefill(kind))
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale) == (2, 1.0, 0.01)
    case.expected().check(wrapper.forward(*inputs_of(case)))
    assert (wrapper._causal, wrapper._window_left, wrapper._logits_soft_cap) == (False, -1, 0.0)

    case.window, case.soft_cap = 9, 3.0
    late = {"window_left": 9, "logits_soft_cap": 3.0, "sm_scale": 0.2} | causal_if_prefill(kind)
    scales = {} if kind == "ragged" else {"k_scale": 0.5, "v_scale": 2.0}
    expected = case.expected(True, 0.2 * scales.get("k_scale", 1), scales.get("v_scale", 1))
    expected.check(*wrapper.forward_return_lse(*inputs_of(case), **late, **scales))
    wrapper.end_forward()
    wrapper.reset_workspace_buffer(torch.empty(0), torch.empty(0))
    expected.check(*wrapper.run_return_lse(*inputs_of(case), **scales))


def test_tracing_forward_leaves_the_plan_in_force():
    case = make_case("paged", CPU, window=5)
    wrapper = planned("paged", case, causal=True)
    definition = fi_trace.fi_trace(wrapper.forward_return_lse, q=case.q, paged_kv_cache=(case.k, case.v))
    assert definition["name"].startswith("gqa_paged_prefill_noncausal")
    case.expected(causal=True).check(*run(wrapper, case))


@pytest.mark.parametrize("place", [CPU, META], ids=["run", "traced"])
def test_a_refused_forward_leaves_the_plan_in_force(place):
    case = make_case("paged", CPU, window=5)
    wrapper = planned("paged", case, causal=True)
    with pytest.raises(ValueError, match="^q has 2 rows"):
        wrapper.forward(case.q[:2].to(place), (case.k, case.v), sm_scale=1.0)
    case.expected(causal=True).check(*run(wrapper, case))


def test_the_sink_wrapper_takes_sinks_and_a_scale_by_position():
    case = make_case("paged", CPU, changes={"sinks": True}, window=20)
    wrapper = fi_attention.BatchAttentionWithAttentionSinkWrapper(torch.empty(0), window_left=20)
    plan(wrapper, case, causal=True, sm_scale=0.01)
    results = wrapper.run(*inputs_of(case), case.sinks, 0.2, return_lse=True, **SCALES)
    case.expected(True, 0.15, 0.5).check(*results)
    case.expected(True, 0.01).check(wrapper.run(*inputs_of(case), case.sinks))
    case.expected(True, 0.01).check(*run(wrapper, case))
    with pytest.raises(TypeError, match="only sinks and sm_scale"):
        run(wrapper, case, case.sinks)
    with pytest.raises(ValueError, match="^window_left is -1, but the constructor was given 20"):
        plan(wrapper, case, window_left=-1)


def plan_fast(wrapper, case, tables, **options):
    wrapper.begin_forward = functools.partial(fast_decode_plan, wrapper)
    wrapper.begin_forward(*tables, case.heads, case.kv_heads, 128, 16, **options)


def test_fast_decode_plan_keeps_the_dtypes(device):
    first = make_case("decode", device, changes=CAPPED_FP8)
    wrapper = planned("decode", first)
    case = make_case("decode", device, kv_lens=[9, 400], changes=CAPPED_FP8 | {"sinks": True}, window=30)
    hint = {"global_override_indptr_cpu": case.batch.kv_indptr.cpu()}
    plan_fast(wrapper, case, tables_of(case), window_left=30, logits_soft_cap=3.0, sm_scale=0.1, data_type=E4M3, **hint)
    case.expected(scale=0.1).check(*run(wrapper, case))


@pytest.mark.parametrize(("option", "lasts"), [("batch_invariant", True), ("disable_split_kv", False)])
def test_fast_decode_plan_keeps_the_invariance_that_it_cannot_be_given(option, lasts):
    case = make_case("decode", CPU)
    wrapper = planned("decode", case, **{option: True})
    plan_fast(wrapper, case, tables_of(case))
    assert operator_arguments(lambda: run(wrapper, case))["batch_invariant"] == lasts


def test_fast_decode_plan_keeps_its_tables_by_reference(device):
    case, later = roomy_case("decode", device, 1, [150] * 4), next(later_cases("decode", device))
    wrapper = planned("decode", case)
    plan_fast(wrapper, case, case.batch[2:5])
    case.copy_tables_from(later)
    later.expected().check(*run(wrapper, later))


def test_fast_decode_plan_copies_nothing_in_graph_mode(device):
    case = roomy_case("decode", device, 1, [150] * 4)
    buffers = case.batch.kv_indptr, case.batch.page_ids, case.batch.last_page_len
    wrapper = fi_attention.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(torch.empty(0, device=device), *buffers)
    assert wrapper.is_cuda_graph_enabled
    plan(wrapper, case)
    later = next(later_cases("decode", device))
    plan_fast(wrapper, later, tables_of(later, CPU), sm_scale=0.05)
    case.expected(scale=0.05).check(*run(wrapper, case))
    case.copy_tables_from(later)
    later.expected(scale=0.05).check(*run(wrapper, later))


def test_fast_decode_plan_refuses_what_plan_would():
    case, wrapper = graph_mode("decode", CPU)
    with pytest.raises(RuntimeError, match="call plan first"):
        plan_fast(wrapper, case, tables_of(case))
    plan(wrapper, case)
    for message, tables, options in (
        ("indptr has 3 requests", tables_of(Case(DECODE, 1, [5] * 3, CPU)), {}),
        ("q_len_per_req is 2", tables_of(case), {"q_len_per_req": 2}),
        ("q_data_type is 'bfloat16'", tables_of(case), {"q_data_type": "bfloat16"}),
    ):
        with pytest.raises(ValueError, match=f"^{message}"):
            plan_fast(wrapper, case, tables, **options)
    with pytest.raises(NotImplementedError, match="^rope_theta"):
        plan_fast(wrapper, case, tables_of(case), rope_theta=1e4)
    with pytest.raises(TypeError, match="^self is a BatchPrefill"):
        plan_fast(make_wrapper("paged", CPU), case, tables_of(case))


@each_kind
def test_run_and_forward_compile_whole_with_every_option(kind):
    changes = CAPPED_FP8 | {"sinks": kind != "ragged", "mask": None if kind == "decode" else "packed"}
    case = make_case(kind, CPU, changes=changes, window=33)
    wrapper = planned(kind, case)

    def layers():
        late = {"window_left": 33, "logits_soft_cap": 3.0}
        return *run(wrapper, case, **SCALES), *wrapper.forward_return_lse(*inputs_of(case), **late)

    torch.compiler.reset()
    assert all(map(torch.equal, torch.compile(layers, fullgraph=True, backend="aot_eager")(), layers()))
