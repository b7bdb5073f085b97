"""What engines do behind the wrappers' public methods, judged by the attention that results."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from compat_support import (
    DTYPE,
    HEADS,
    KV_HEADS,
    SIZE,
    SIZES,
    SLOTS,
    assert_attends,
    causal,
    ints,
    normal,
    offsets,
    random_cache,
    random_slots,
    replayable,
)
from flashinfer.mla import MLAPlanMetadata

import flashinfer

LATENT, ROPE, MLA_HEADS = 512, 64, 16


def workspace(device):
    return torch.empty(8, dtype=torch.uint8, device=device)


def workspaces(wrapper):
    return wrapper._float_workspace_buffer, wrapper._int_workspace_buffer, wrapper._pin_memory_int_workspace_buffer


def buffers(device, *sizes):
    return [ints([1] * size, device) for size in sizes]


@pytest.mark.parametrize("masked", [False, True])
def test_prefill_follows_buffers_that_sglang_fills_in_place_of_a_plan(any_device, masked):
    device, first, later = any_device, ([3, 3], [3, 3]), ([2, 4], [41, 17])
    bits = torch.zeros(64, dtype=torch.uint8, device=device)
    mask_buffers = (bits, *buffers(device, 3)) if masked else ()
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace(device), "NHD", True, *buffers(device, 3, 3, SLOTS, 2), *mask_buffers, backend="fa2"
    )
    mask = torch.ones(18, dtype=torch.bool, device=device) if masked else None
    tables = *(offsets(x, device) for x in first), random_slots(first[1], device), ints([1, 1], device)
    wrapper.begin_forward(*tables, *SIZES, custom_mask=mask)
    q, cache = normal(6, HEADS, SIZE, device=device), random_cache(device)
    replay = replayable(lambda: wrapper.forward(q, cache, causal=True, sm_scale=0.2), device)

    assert wrapper._backend == "fa2" and wrapper.is_cuda_graph_enabled
    assert (wrapper._custom_mask_buf is not None) == masked
    slots, masks = random_slots(later[1], device), None
    wrapper._qo_indptr_buf.copy_(offsets(later[0]))
    wrapper._paged_kv_indptr_buf.copy_(offsets(later[1]))
    wrapper._paged_kv_last_page_len_buf.fill_(1)
    wrapper._paged_kv_indices_buf[: len(slots)].copy_(slots)
    if masked:
        masks = [torch.rand(shape) < 0.5 for shape in zip(*later, strict=True)]
        packed = [torch.from_numpy(np.packbits(mask.numpy(), bitorder="little")) for mask in masks]
        wrapper._mask_indptr_buf.copy_(offsets(map(len, packed)))
        wrapper._custom_mask_buf[: sum(map(len, packed))].copy_(torch.cat(packed))
    wrapper._cached_o_data_type, wrapper._window_left = None, -1
    host = offsets(later[0]), offsets(later[1]), ints(later[1])
    rest = wrapper._max_total_num_rows or 6, 2, HEADS, KV_HEADS, 1, True, SIZE, SIZE, False, -1, -1, False, 0, 0, False
    wrapper._plan_info = wrapper._cached_module.plan(*workspaces(wrapper), *host, *rest)
    assert_attends(replay(), q, cache, slots, *later, masks, scale=0.2)


def test_decode_follows_its_buffers_after_begin_forward_is_rebound(any_device):
    device, lengths = any_device, [33, 1, 20]
    indptr, indices, last = buffers(device, 4, SLOTS, 3)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device), "NHD", True, True, indptr, indices, last)
    indptr.copy_(offsets([1, 1, 1]))
    wrapper.begin_forward(indptr, wrapper._paged_kv_indices_buf, last, *SIZES, data_type=DTYPE, q_data_type=DTYPE)
    q, cache = normal(3, HEADS, SIZE, device=device), random_cache(device)
    replay = replayable(lambda: wrapper.forward(q, cache, sm_scale=0.2, logits_soft_cap=0.0), device)

    wrapper.begin_forward = partial(flashinfer.fast_decode_plan, wrapper)
    slots = random_slots(lengths, device)
    indptr.copy_(offsets(lengths))
    wrapper._paged_kv_indices_buf[: len(slots)] = slots
    wrapper.begin_forward(indptr, indices, last, *SIZES, data_type=DTYPE, global_override_indptr_cpu=offsets(lengths))
    assert_attends(replay(), q, cache, slots, [1] * 3, lengths, scale=0.2)


def test_a_buffer_that_is_assigned_takes_effect(device):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(device))
    wrapper.plan(offsets([9]), random_slots([9], device), ints([1]), *SIZES)
    wrapper._paged_kv_indices_buf = slots = random_slots([9], device)
    q, cache = normal(1, HEADS, SIZE, device=device), random_cache(device)
    assert_attends(wrapper.run(q, cache), q, cache, slots, [1], [9])


def test_a_layer_may_have_fewer_heads_than_were_planned_but_no_more(device):
    wrapper, slots = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(device)), random_slots([9], device)
    wrapper.plan(offsets([4]), offsets([9]), slots, ints([1]), 2 * HEADS, *SIZES[1:], causal=True)
    q, cache = normal(4, HEADS, SIZE, device=device), random_cache(device)
    out, lse = wrapper.run(q, cache, return_lse=True)
    assert_attends(out, q, cache, slots, [4], [9])
    assert lse.shape == (4, HEADS)
    for wrong in q.repeat(1, 3, 1), q[..., :32]:
        with pytest.raises(ValueError, match="q has shape"):
            wrapper.run(wrong, cache)


def test_vllm_reads_back_what_it_planned():
    wrapper = flashinfer.BatchAttentionWithAttentionSinkWrapper(workspace("cpu"), window_left=7)
    wrapper.plan(offsets([1]), offsets([1]), ints([0]), ints([1]), *SIZES, causal=True, sm_scale=0.3, window_left=7)
    assert isinstance(wrapper, flashinfer.BatchPrefillWithPagedKVCacheWrapper)
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale, wrapper._causal) == (7, 0.0, 0.3, True)


def mla_inputs(rows, device):
    return normal(rows, MLA_HEADS, LATENT + ROPE, device=device), normal(SLOTS, 1, LATENT + ROPE, device=device)


def split(x):
    return x[..., :LATENT], x[..., LATENT:]


def assert_latent(out, q, cache, *lengths):
    cache = cache[:, None]
    assert_attends(out, q, (cache, cache[..., :LATENT]), *lengths, scale=0.05)


@pytest.mark.parametrize("queries", [1, 3])
def test_mla_takes_its_lengths_from_the_host_when_sglang_skips_the_plan(device, queries):
    """SGLang's decode leaves the device's lengths stale: FlashInfer's kernels never read them."""
    q_lens, lengths, is_causal = [queries] * 2, [37, 12], queries > 1
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(device), True, *buffers(device, 3, 3, SLOTS, 2))
    tables = offsets(q_lens, device), offsets(q_lens, device), random_slots(q_lens, device), ints(q_lens, device)
    wrapper.plan(*tables, MLA_HEADS, LATENT, ROPE, 1, is_causal, 0.05, DTYPE, DTYPE)
    q, cache = mla_inputs(2 * queries, device)
    replay = replayable(lambda: wrapper.run(*split(q), *split(cache)), device)

    wrapper.plan = None  # SGLang replaces it
    wrapper._causal, wrapper._page_size, wrapper._sm_scale = is_causal, 1, 0.05
    wrapper._kv_indices_buf[: sum(lengths)] = slots = random_slots(lengths, device)
    host = offsets(q_lens), offsets(lengths), ints(lengths)
    wrapper._cached_module.plan(*workspaces(wrapper), *host, MLA_HEADS, LATENT, is_causal)
    assert_latent(replay(), q, cache, slots, q_lens, lengths)

    wrapper._kv_indptr_buf.copy_(offsets(lengths[::-1]))
    wrapper._kv_len_arr_buf.copy_(ints(lengths[::-1]))
    assert_latent(replay(), q, cache, slots, q_lens, lengths[::-1])


@pytest.mark.parametrize("form", ["csr", "dense"])
def test_mla_takes_the_argument_forms_of_0_7(device, form):
    q_lens, lengths, rows = [2, 1], [20, 7], random_slots([40], device).view(2, 20)
    slots = torch.cat([rows[0], rows[1, :7]])
    tables = (offsets(lengths), slots) if form == "csr" else (rows,)
    metadata = getattr(MLAPlanMetadata, form)(offsets(q_lens), *tables, ints(lengths))
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(device))
    layer = dict(num_heads=MLA_HEADS, head_dim_ckv=LATENT, head_dim_kpe=ROPE, page_size=1, causal=True, sm_scale=0.05)
    wrapper.plan(metadata=metadata, **layer, q_data_type=DTYPE, kv_data_type=DTYPE, query_layout="packed")
    q, cache = mla_inputs(3, device)
    assert_latent(wrapper.run(query=q, kv_cache=split(cache)), q, cache, slots, q_lens, lengths)
    with pytest.raises(TypeError, match="q_nope"):
        wrapper.run(*split(q), query=q, kv_cache=cache)
    with pytest.raises(NotImplementedError, match="skip_softmax"):
        wrapper.plan(metadata=metadata, **layer, q_data_type=DTYPE, kv_data_type=DTYPE, skip_softmax=True)


def test_vllm_finds_no_sign_that_it_may_edit_the_schedule_of_mla():
    assert "ckv_scale_arr" not in inspect.signature(flashinfer.BatchMLAPagedAttentionWrapper.run).parameters


@pytest.mark.parametrize(("window", "range_window"), [(-1, -1), (2, 0), (0, 3)])
def test_queries_see_their_ranges_in_both_directions(any_device, window, range_window):
    device, q_lens, kv_lens = any_device, [9, 0, 5], [9, 3, 30]
    ranges = [(-1, -1), *[(1, 7)] * 7, (-1, -1), *[(20, 27)] * 3, (-1, -1), (-1, -1)]
    masks, rows = list(map(causal, q_lens, kv_lens)), iter(ranges)
    for mask in masks:
        for position, row in enumerate(mask, mask.shape[1] - len(mask)):
            first, last = next(rows)
            for key in range(len(row)):
                behind = position - key
                in_range = first <= key <= last and (range_window <= 0 or behind < range_window)
                row[key] = in_range or (behind >= 0 and (window < 0 or behind <= window))
    wrapper = flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper(
        workspace(device), "NHD", q_data_type=DTYPE, kv_data_type=DTYPE
    )
    slots, q, cache = random_slots(kv_lens, device), normal(14, HEADS, SIZE, device=device), random_cache(device)
    tables = offsets(q_lens), offsets(kv_lens), slots, ints([1] * 3)
    wrapper.plan(*tables, *SIZES, causal=False, window_left=-1, fixed_split_size=-1)
    out = wrapper.run(q, cache, ints(ranges, device), causal_window_left=window, range_window_left=range_window)
    assert_attends(out, q, cache, slots, q_lens, kv_lens, masks)
    with pytest.raises(ValueError, match="bidirectional_ranges"):
        wrapper.run(q, cache, ints(ranges[1:], device))
    with pytest.raises(ValueError, match="causal"):
        wrapper.plan(*tables, *SIZES, causal=True)


def test_the_inner_delta_rule_updates_its_pool_by_default(device):
    from flashinfer.gdn_kernels.gdn_decode_bf16_state import gated_delta_rule_mtp

    q, k, v = torch.randn(3, 2, 3, 2, 128, device=device).bfloat16()
    a, b = torch.randn(2, 2, 3, 2, device=device).bfloat16()
    pool, gates = torch.randn(4, 2, 128, 128, device=device).bfloat16(), torch.rand(2, 2, device=device)
    shared = dict(q=q, k=k, v=v, a=a, b=b, A_log=gates[0], dt_bias=gates[1], initial_state_indices=ints([3, 1], device))
    expected = flashinfer.gated_delta_rule_mtp(**shared, initial_state=pool.clone(), disable_state_update=False)
    out = gated_delta_rule_mtp(**shared, initial_state_source=pool, softplus_beta=1.0, softplus_threshold=20.0)
    torch.testing.assert_close((out, pool), expected, rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="softplus"):
        gated_delta_rule_mtp(**shared, initial_state_source=pool, softplus_beta=2.0)
