"""What holds for every wrapper: hard inputs, tracing, compiling, graph capture and the refusal of what is missing."""

import functools
import inspect
import itertools
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fi_attention
import fi_trace
from attention_cases import DECODE, E4M3, POISON, PREFILL, RAGGED, SINGLE, Case, offsets
from fi_core.testing import assert_matches
from wrapper_cases import CPU, CUDA, ints, tables_of

NAMES = {
    "decode": "BatchDecodeWithPagedKVCacheWrapper",
    "paged": "BatchPrefillWithPagedKVCacheWrapper",
    "ragged": "BatchPrefillWithRaggedKVCacheWrapper",
    "sinks": "BatchAttentionWithAttentionSinkWrapper",
    "cute_dsl": "BatchPrefillCuteDSLWrapper",
    "mixed": "BatchAttention",
    "pod": "PODWithPagedKVCacheWrapper",
    "cascade": "MultiLevelCascadeAttentionWrapper",
    "sparse": "BlockSparseAttentionWrapper",
}
each_wrapper = pytest.mark.parametrize("kind", NAMES)


def accepting(method, option):
    return [kind for kind in NAMES if option in inspect.signature(getattr(class_of(kind), method)).parameters]


def class_of(kind):
    return getattr(fi_attention, NAMES[kind])


def case_for(kind, device, q_len, kv_lens, changes=None, **options):
    """The nearest case that the wrapper can express. The last request has a query less, as a sparse matrix's may."""
    config = DECODE if kind in ("decode", "pod") else RAGGED if kind in ("ragged", "cute_dsl") else PREFILL
    q_lens = [q_len] * (len(kv_lens) - 1) + [q_len - 1] if kv_lens and config.q_indptr else 1
    if kind == "sparse":
        kv_lens, options = [-(-length // 16) * 16 for length in kv_lens], options | {"layout": "dense"}
    return Case(config._replace(**changes or {}), q_lens, kv_lens, device, **options)


def in_two_levels(case, q_indptr, indptr, indices, last_page_len):
    """The first level takes the whole pages that all of a request's queries see."""
    counts = [max(keys - queries, 0) // 16 for queries, keys in zip(case.q_lens, case.kv_lens, strict=True)]
    pages = [indices[start:end] for start, end in itertools.pairwise(indptr)]
    levels = [x[:n] for x, n in zip(pages, counts, strict=True)], [x[n:] for x, n in zip(pages, counts, strict=True)]
    return (
        [q_indptr] * 2,
        [ints(*offsets(map(len, level))) for level in levels],
        [torch.cat([ints(), *level]) for level in levels],
        [torch.full_like(last_page_len, 16), last_page_len],
    )


def bind(kind, case, causal=False, *, to_init=None, **to_plan):
    """Plan the case. Returns `run` with its inputs given by keyword."""
    workspace, tables, size = torch.empty(0, device=case.device), tables_of(case, CPU), case.config.size
    leading = {"mixed": ("NHD", case.device), "cascade": (2, workspace)}.get(kind, (workspace,))
    wrapper, heads = class_of(kind)(*leading, **to_init or {}), (case.heads, case.kv_heads, size)
    inputs = {"q": case.q, "paged_kv_cache": (case.k, case.v)}
    arguments = *tables, *heads, 16
    if kind in ("ragged", "cute_dsl"):
        arguments, inputs = arguments[:-1], {"q": case.q, "k": case.k, "v": case.v}
    elif kind == "mixed":
        arguments = *tables[:3], ints(*case.kv_lens), *heads, size, 16
        inputs = {"q": case.q, "kv_cache": (case.k, case.v)}
    elif kind == "cascade":
        arguments = *in_two_levels(case, *tables), *heads, 16
    elif kind == "sparse":
        arguments = *tables[1:3], len(case.q), 16 * len(case.k), max(case.q_lens, default=1), 16, *heads
        inputs = {"q": case.q, "k": case.k.flatten(0, 1), "v": case.v.flatten(0, 1)}
    elif kind == "pod":
        prefill = Case(SINGLE, [40], [70], case.device)
        inputs = {"q_p": prefill.q, "k_p": prefill.k, "v_p": prefill.v, "return_lse_p": True}
        inputs |= {"q_d": case.q, "paged_kv_cache_d": (case.k, case.v), "return_lse_d": True}
    if kind in accepting("plan", "causal"):
        to_plan["causal"] = causal
    if kind in accepting("run", "return_lse"):
        inputs["return_lse"] = True
    if case.window is not None:
        to_plan["window_left"] = case.window
    wrapper.plan(*arguments, q_data_type=case.config.dtype, kv_data_type=case.kv_dtype, **to_plan)
    return functools.partial(wrapper.run, **inputs)


def outputs(kind, result):
    return result[1] if kind == "pod" else (result,) if kind == "cascade" else result


def check(kind, case, causal=False):
    case.expected(causal).check(*outputs(kind, bind(kind, case, causal)()))


@each_wrapper
def test_rows_that_see_no_key_and_nan_past_the_last(kind, device):
    check(kind, case_for(kind, device, 20, [3, 0, 70, 13]), causal=True)


@each_wrapper
@pytest.mark.parametrize("kv_lens", [[], [0] * 16], ids=["no requests", "no keys"])
def test_nothing_to_compute(kind, kv_lens, device):
    check(kind, case_for(kind, device, 2, kv_lens))


@each_wrapper
@pytest.mark.parametrize(("kv_heads", "group", "size"), [(8, 5, 72), (4, 6, 80), (4, 7, 96), (4, 16, 112)])
def test_odd_groups_and_head_sizes(kind, kv_heads, group, size):
    check(kind, case_for(kind, CPU, 9, [40, 9], {"group": group, "size": size}, kv_heads=kv_heads), causal=True)


@pytest.mark.parametrize("kind", accepting("run", "out"))
def test_an_output_cut_from_a_wider_tensor(kind, device):
    case = case_for(kind, device, 9, [40, 70])
    wide = torch.full((len(case.q), 8, 256), POISON, dtype=case.q.dtype, device=device)
    _, lse = bind(kind, case)(out=wide[..., :128])
    case.expected().check(wide[..., :128], lse)
    assert (wide[..., 128:] == POISON).all()


@pytest.mark.parametrize("kind", [kind for kind in accepting("plan", "window_left") if kind != "cascade"])
@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 4096), (400, 400)])
def test_a_window_without_a_causal_mask(kind, q_len, kv_len, device):
    check(kind, case_for(kind, device, q_len, [kv_len, 5], window=333))


@pytest.mark.parametrize("kind", accepting("run", "k_scale"))
def test_the_scales_of_an_fp8_cache(kind):
    case = case_for(kind, CPU, 9, [40, 70], {"kv_dtype": E4M3})
    results = bind(kind, case)(k_scale=0.25, v_scale=0.5)
    case.expected(scale=128**-0.5 / 4, out_scale=0.5).check(*outputs(kind, results))


@each_wrapper
def test_very_negative_scores(kind, device):
    case = case_for(kind, device, 2, [1, 1])
    case.q.fill_(64)
    case.store(torch.full_like(case.keys, -64), torch.ones_like(case.values))
    out, *lses = outputs(kind, bind(kind, case)())
    assert (out == 1).all()
    for lse in lses:
        exact = -64 * 64 * 128**0.5 / math.log(2) + math.log2(case.kv_lens[0])
        assert_matches(lse, torch.full(lse.shape, exact, dtype=torch.float64))


@pytest.mark.gpu
def test_keys_past_two_to_the_31_elements():
    memory = torch.empty(3 * 2**30, dtype=torch.float16, device=CUDA)  # 6 GB, so the wrappers take turns
    for kind in NAMES:
        case = case_for(kind, CUDA, 9, [40, 70], layout="dense")
        call = bind(kind, case)
        name = next(name for name in call.keywords if "cache" in name or name == "k")
        k = case.k if "cache" in name else call.keywords["k"]
        far = memory.as_strided(k.shape, (len(memory) // len(k) // 8 * 8, *k.stride()[1:])).copy_(k)
        case.expected().check(*outputs(kind, call(**{name: (far, case.v) if "cache" in name else far})))


@each_wrapper
def test_tensors_on_two_devices_are_refused(kind, device):
    call = bind(kind, case := case_for(kind, device, 9, [40, 70]))
    elsewhere = case.q.to("cpu" if device.type == "cuda" else "meta")
    with pytest.raises(ValueError, match="but must be on"):
        call(**{"q_d" if kind == "pod" else "q": elsewhere})


@each_wrapper
def test_run_has_a_definition(kind):
    call = bind(kind, case_for(kind, CPU, 9, [40, 70]), causal=True)
    definition = fi_trace.fi_trace(call.func, **call.keywords)
    assert definition["op_type"] == ("gqa_ragged" if kind in ("ragged", "cute_dsl") else "gqa_paged")


@each_wrapper
def test_run_compiles_whole(kind, device):
    call = bind(kind, case_for(kind, device, 9, [40, 70]), causal=True)
    torch.compiler.reset()
    compiled = torch.compile(call.func, fullgraph=True, backend="aot_eager")(**call.keywords)
    assert all(map(torch.equal, tree_leaves(compiled), tree_leaves(call())))


@pytest.mark.gpu
@each_wrapper
def test_run_can_be_captured(kind):
    case = case_for(kind, CUDA, 9, [40, 70])
    call, graph = bind(kind, case, causal=True), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        results = call()
    graph.replay()
    case.expected(causal=True).check(*outputs(kind, results))


TENSOR = torch.ones(8)
UNIMPLEMENTED = {
    **dict.fromkeys(["window_right", "token_pos_in_items_len"], 4),
    **dict.fromkeys(["rope_scale", "rope_theta", "o_scale", "skip_softmax_threshold_scale_factor"], 30.0),
    **dict.fromkeys(["rope_scale_p", "rope_theta_p", "rope_scale_d", "rope_theta_d"], 30.0),
    **dict.fromkeys(["pos_encoding_mode", "pos_encoding_mode_p", "pos_encoding_mode_d"], "ALIBI"),
    **dict.fromkeys(["use_fp16_softmax", "uses_spcompress", "use_profiler"], True),
    **dict.fromkeys(["prefix_len_ptr", "token_pos_in_items_ptr", "max_item_len_ptr", "v_indptr", "o_indptr"], TENSOR),
    **dict.fromkeys(["block_mask", "scale_q", "scale_k", "scale_v", "profiler_buffer"], TENSOR),
    "kv_cache_sf": (TENSOR, TENSOR),
    "jit_args": ["variant"],
    "jit_kwargs": {"variant": 1},
}


@pytest.mark.parametrize(
    ("kind", "method", "name"),
    [
        (kind, method, name)
        for kind, method in itertools.product(NAMES, ("__init__", "plan", "run", "forward"))
        if hasattr(class_of(kind), method)
        for name in inspect.signature(getattr(class_of(kind), method)).parameters
        if name in UNIMPLEMENTED
    ],
)
def test_an_unimplemented_option_is_refused(kind, method, name):
    case, option = case_for(kind, CPU, 2, [5, 5]), {name: UNIMPLEMENTED[name]}
    with pytest.raises(NotImplementedError, match=f"^{name} is"):
        call = bind(kind, case, **{"__init__": {"to_init": option}, "plan": option}.get(method, {}))
        getattr(call.func.__self__, method)(**call.keywords, **option)
