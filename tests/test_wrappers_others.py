"""The cascade, block-sparse, mixed and POD wrappers, each in what sets it apart."""

import itertools

import pytest
import torch

import fi_core
from attention_cases import E4M3, PREFILL, RAGGED, SINGLE, Case, offsets
from fi_attention import (
    BatchAttention,
    BatchPrefillCuteDSLWrapper,
    BlockSparseAttentionWrapper,
    MultiLevelCascadeAttentionWrapper,
    PODWithPagedKVCacheWrapper,
)
from wrapper_cases import (
    CPU,
    CUDA,
    flat_mask,
    inputs_of,
    ints,
    later_cases,
    make_case,
    make_wrapper,
    plan,
    roomy_case,
    run,
    tables_of,
)


def shared_prefixes(device, q_lens=(1, 3, 2, 1), own=(5, 40, 2, 17), **changes):
    """Four requests that all share 4 pages, and in pairs 2 more; and their four lists of tables, on three levels."""
    case = Case(PREFILL._replace(**changes), q_lens, [96 + length for length in own], device)
    starts = offsets(case.kv_lens)
    for tensor, (request, start) in itertools.product((case.keys, case.values), enumerate(starts[:-1])):
        tensor[start : start + 64] = tensor[:64].clone()
        tensor[start + 64 : start + 96] = tensor[starts[request & 2] :][64:96].clone()
    case.store(case.keys, case.values)
    q_indptr, indptr, indices, last_page_len = tables_of(case, CPU)
    pages = [indices[start:end] for start, end in itertools.pairwise(indptr)]
    levels = (
        (q_indptr[::4], ints(0, 4), pages[0][:4], ints(16)),
        (q_indptr[::2], ints(0, 2, 4), torch.cat([pages[0][4:6], pages[2][4:6]]), ints(16, 16)),
        (q_indptr, ints(*offsets(len(x) - 6 for x in pages)), torch.cat([x[6:] for x in pages]), last_page_len),
    )
    return case, [[table.to(device) for table in tables] for tables in zip(*levels, strict=True)]


@pytest.mark.parametrize("causal", [False, True])
def test_cascade(causal, device):
    case, lists = shared_prefixes(device)
    wrapper = MultiLevelCascadeAttentionWrapper(3, torch.empty(0, device=device))
    plan(wrapper, case, lists, causal=causal, sm_scale=0.05)
    case.expected(causal, 0.05).check(wrapper.run(*inputs_of(case)))


def test_cascade_with_a_cap_and_an_fp8_cache_in_hnd():
    case, lists = shared_prefixes(CPU, soft_cap=True, kv_dtype=E4M3)
    wrapper = MultiLevelCascadeAttentionWrapper(3, torch.empty(0), "HND")
    plan(wrapper, case, lists)
    case.expected().check(wrapper.forward(case.q, (case.k.transpose(1, 2), case.v.transpose(1, 2))))


def test_cascade_reads_each_level_once_and_decodes_the_last():
    case, lists = shared_prefixes(CPU, q_lens=1)
    wrapper = MultiLevelCascadeAttentionWrapper(3, torch.empty(0))
    plan(wrapper, case, lists)
    with fi_core.observers.list_calls() as calls:
        wrapper.run(*inputs_of(case))
    levels = [call.arguments for call in calls if call.operator.name == "attention"]
    assert [len(level["page_ids"]) for level in levels] == [4, 4, 7] and levels[-1]["q_indptr"] is None


def test_cascade_in_graph_mode_serves_later_plans(device):
    case, lists = shared_prefixes(device)
    buffers = [[table.clone() for table in tables] for tables in lists]
    wrapper = MultiLevelCascadeAttentionWrapper(3, torch.empty(0, device=device), "NHD", True, *buffers)
    plan(wrapper, case, lists, causal=True)
    out = wrapper.run(*inputs_of(case))
    later, lists = shared_prefixes(device, (2, 2, 0, 3), (33, 16, 30, 9))
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = wrapper.run(*inputs_of(case))
    case.copy_data_from(later)
    plan(wrapper, later, lists, causal=True)
    if device.type == "cuda":
        graph.replay()
    else:
        out = wrapper.run(*inputs_of(case))
    assert all(map(torch.equal, buffers[2], lists[2]))
    later.expected(causal=True).check(out)


def test_a_bad_level_leaves_every_level_as_it_was():
    (case, lists), (_, bad) = shared_prefixes(CPU), shared_prefixes(CPU)
    wrapper = MultiLevelCascadeAttentionWrapper(3, torch.empty(0))
    plan(wrapper, case, lists)
    bad[3][2][0] = 17
    with pytest.raises(ValueError, match=r"^paged_kv_last_page_len\[2\]\[0\] is 17"):
        plan(wrapper, case, bad)
    with pytest.raises(ValueError, match="^qo_indptr_arr has 2 entries"):
        plan(wrapper, case, [tables[:2] for tables in lists])
    with pytest.raises(NotImplementedError, match="^window_left is 4"):
        plan(wrapper, case, lists, window_left=4)
    with pytest.raises(TypeError, match="^qo_indptr_buf_arr is a NoneType"):
        MultiLevelCascadeAttentionWrapper(3, torch.empty(0), use_cuda_graph=True)
    case.expected().check(wrapper.run(*inputs_of(case)))


def sparse_case(device, last_rows=3, **changes):
    return Case(PREFILL._replace(**changes), [5, 5, 5, last_rows], [48, 0, 160, 32], device, layout="dense")


def plan_sparse(case, tables_on=CPU, **changes):
    _, indptr, indices, _ = tables_of(case, tables_on)
    sizes = {"M": len(case.q), "N": 16 * len(case.k), "R": 5, "C": 16, "num_qo_heads": 8, "num_kv_heads": 2}
    wrapper = BlockSparseAttentionWrapper(torch.empty(0, device=case.device))
    wrapper.plan(**{"indptr": indptr, "indices": indices, "head_dim": 128} | sizes | changes)
    return wrapper, (case.q, case.k.flatten(0, 1), case.v.flatten(0, 1))


@pytest.mark.parametrize("causal", [False, True])
def test_block_sparse(causal, device):
    case = sparse_case(device)
    wrapper, inputs = plan_sparse(case, causal=causal, sm_scale=0.05)
    case.expected(causal, 0.05).check(*wrapper.run(*inputs, return_lse=True))


def test_block_sparse_with_whole_rows_a_late_cap_and_other_dtypes():
    case = sparse_case(CPU, 5, soft_cap=True, dtype=torch.bfloat16, kv_dtype=E4M3, out_dtype=torch.float16)
    wrapper, inputs = plan_sparse(case, q_data_type="bfloat16", kv_data_type=E4M3)
    case.expected().check(*wrapper.forward_return_lse(*inputs, logits_soft_cap=3.0))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("on_host", [False, True])
def test_block_sparse_masks(packed, on_host, device):
    case, place = sparse_case(device, mask="packed"), CPU if on_host else device
    mask = torch.rand(len(case.batch.page_ids), 5, 16) < 0.5
    for first, allowed in zip(case.batch.kv_indptr.tolist(), case.allowed, strict=False):
        for block in range(allowed.shape[1] // 16):
            mask[first + block, : len(allowed)] = allowed[:, 16 * block : 16 * block + 16]
    option = {"packed_mask": flat_mask(case, packed).to(place)} if packed else {"mask": mask.to(place)}
    wrapper, inputs = plan_sparse(case, place, causal=True, **option)
    case.expected().check(*wrapper.run(*inputs, return_lse=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"N": 100}, "N is 100"),
        ({"N": 32}, "indices holds"),
        ({"M": 21}, "indptr has shape"),
        ({"M": -1}, "M is -1"),
        ({"R": 0}, "R is 0"),
        ({"indptr": ints(1, 4, 3, 5, 6)}, "indptr falls"),
        ({"mask": torch.ones(19, 16, 5, dtype=torch.bool)}, "mask has shape"),
        ({"packed_mask": torch.ones(141, dtype=torch.uint8)}, "packed_mask has 141 elements"),
    ],
)
def test_block_sparse_refuses_a_bad_plan(changes, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        plan_sparse(sparse_case(CPU), **changes)


def test_block_sparse_refuses_other_sizes_than_it_planned():
    wrapper, (q, k, v) = plan_sparse(sparse_case(CPU))
    with pytest.raises(ValueError, match="^q has shape .* M rows"):
        wrapper.run(q.repeat(2, 1, 1), k, v)
    with pytest.raises(ValueError, match="^k and v have .* need N"):
        wrapper.run(q, k[16:], v[16:])


def plan_by_lengths(case, tables, lengths, **options):
    wrapper = BatchAttention(device=case.device.type)
    lengths = ints(*lengths).to(tables[0].device)
    wrapper.plan(*tables[:3], lengths, 8, 2, 128, 128, 16, q_data_type="float16", kv_data_type="float16", **options)
    return wrapper


@pytest.mark.parametrize("on_host", [False, True])
def test_batch_attention_leaves_spare_pages_alone(on_host, device):
    case = make_case("paged", device, kv_lens=[70, 5, 0, 288])
    q_indptr, indptr, indices, _ = tables_of(case, CPU)
    owned = [torch.cat([indices[start:end], ints(0, 0)]) for start, end in itertools.pairwise(indptr)]
    tables = [x.to(CPU if on_host else device) for x in (q_indptr, ints(*offsets(map(len, owned))), torch.cat(owned))]
    wrapper = plan_by_lengths(case, tables, case.kv_lens, causal=True)
    case.expected(True, 128**-0.5 / 4, 0.5).check(*wrapper.run(*inputs_of(case), k_scale=0.25, v_scale=0.5))


def test_batch_attention_takes_its_cap_from_run_or_else_the_plan():
    case = make_case("paged", CPU, changes={"soft_cap": True})
    for planned_cap, late_cap in (3.0, 0.0), (None, 3.0), (1.0, 3.0):
        wrapper = plan_by_lengths(case, tables_of(case), case.kv_lens, logits_soft_cap=planned_cap)
        case.expected().check(*wrapper.run(*inputs_of(case), logits_soft_cap=late_cap))


@pytest.mark.parametrize("lengths", [(81, 5, 0, 300), (70, 5, 1, 300), (70, 5, -1, 300), (-3, 5, 0, 300)])
def test_batch_attention_refuses_a_length_that_its_pages_cannot_hold(lengths, device):
    case = make_case("paged", device)
    with pytest.raises(ValueError, match=r"^kv_len_arr\[[02]\]"):
        plan_by_lengths(case, tables_of(case, CPU), lengths)
    if device.type == "cuda":
        out, _ = plan_by_lengths(case, tables_of(case, CUDA), lengths).run(*inputs_of(case))
        with pytest.raises(ValueError, match="page_ids|last_page_len"):
            fi_core.check_errors(wait=True)
        assert out[case.rows_of(2 if lengths[0] == 70 else 0)].isnan().all() and out[case.rows_of(3)].isfinite().all()


def test_pod(device):
    prefill = Case(SINGLE, [40], [70], device, layout="head_major", window=20)
    decode = make_case("decode", device, window=9)
    wrapper = PODWithPagedKVCacheWrapper(torch.empty(0, device=device))
    plan(wrapper, decode, sm_scale=0.05)
    inputs = prefill.q, prefill.k.transpose(0, 1), prefill.v.transpose(0, 1), *inputs_of(decode)
    options = {"causal_p": True, "kv_layout_p": "HND", "sm_scale_p": 0.1, "window_left_p": 20}
    scales = {"q_scale": 3, "k_scale": 0.25, "v_scale": 0.5}
    first, second = wrapper.run(*inputs, return_lse_p=True, return_lse_d=True, **options, **scales)
    prefill.expected(True, 0.1).check(*first)
    decode.expected(scale=0.05 * 0.75, out_scale=0.5).check(*second)


@pytest.mark.parametrize("packed", [False, True])
def test_pod_applies_masks_and_the_decodes_late_options(packed):
    prefill = Case(SINGLE._replace(mask="packed"), [13], [21], CPU)
    decode = make_case("decode", CPU, changes={"mask": "packed"}, window=60)
    wrapper = PODWithPagedKVCacheWrapper(torch.empty(0))
    wrapper.plan(*tables_of(decode), 8, 2, 128, 16, window_left=70)
    name = "packed_custom_mask" if packed else "custom_mask"
    options = {f"{name}_p": flat_mask(prefill, packed), f"{name}_d": flat_mask(decode, packed)}
    options |= {"causal_p": True, "sm_scale_d": 0.05, "window_left_d": 60, "kv_layout_d": "HND"}
    inputs = *inputs_of(prefill), decode.q, (decode.k.transpose(1, 2), decode.v.transpose(1, 2))
    torch.compiler.reset()
    for call in wrapper.run, torch.compile(wrapper.run, fullgraph=True, backend="aot_eager"):
        first, second = call(*inputs, **options)
        prefill.expected().check(first)
        decode.expected(scale=0.05).check(second)


def test_the_cute_dsl_wrapper_is_causal_and_owns_its_graph_buffers(device):
    case = roomy_case("ragged", device, [150] * 4, [150] * 4)
    wrapper = BatchPrefillCuteDSLWrapper(torch.empty(0, device=device), use_cuda_graph=True)
    tables = []
    for each in case, *later_cases("ragged", device):
        plan(wrapper, each)
        each.expected(causal=True).check(*run(wrapper, each))
        with fi_core.observers.list_calls() as calls:
            run(wrapper, each)
        tables.append((calls[0].arguments["q_indptr"].data_ptr(), calls[0].arguments["kv_indptr"].data_ptr()))
    assert len(set(tables)) == 1
    with pytest.raises(ValueError, match="^kv_indptr has 2 requests"):
        plan(wrapper, make_case("ragged", device, [1, 1], [1, 1]))


def test_the_cute_dsl_wrapper_gives_fp16_for_fp8_queries():
    case = Case(RAGGED._replace(dtype=E4M3, out_dtype=torch.float16), [9, 2], [20, 7], CPU)
    wrapper = BatchPrefillCuteDSLWrapper(torch.empty(0))
    wrapper.plan(*tables_of(case), 8, 2, 128, q_data_type="float8_e4m3fn")
    case.expected(causal=True).check(*run(wrapper, case))


@pytest.mark.gpu
def test_plans_that_compute_with_device_tables_never_wait():
    case, sparse = make_case("paged", CUDA, changes={"mask": "packed"}), sparse_case(CUDA)
    tables, lengths = tables_of(case), ints(*case.kv_lens).cuda()
    flags, packed = flat_mask(case).cuda(), flat_mask(case, packed=True).cuda()
    by_block = torch.ones(len(sparse.batch.page_ids), 5, 16, dtype=torch.bool, device=CUDA)
    wrappers = make_wrapper("paged", CUDA), make_wrapper("paged", CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        wrappers[0].plan(*tables, 8, 2, 128, 16, custom_mask=flags)
        wrappers[1].plan(*tables, 8, 2, 128, 16, packed_custom_mask=packed)
        BatchAttention().plan(*tables[:3], lengths, 8, 2, 128, 128, 16)
        plan_sparse(sparse, CUDA, mask=by_block)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for wrapper in wrappers:
        case.expected().check(*run(wrapper, case))
