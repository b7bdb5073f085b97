"""FlashInfer's attention functions that need no plan. Each `Entry` calls one with the tensors of a `Case`."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

import fi_attention
import fi_core
from attention_cases import E4M3, E5M2, RAGGED, SINGLE, Case, Config
from fi_core.observers import list_calls

NOTHING = torch.empty(0)  # a workspace that no call may need
SCALE = 0.07


def window_left(case):
    return -1 if case.window is None else case.window


def head_major(case):
    return case.k.transpose(-2, -3), case.v.transpose(-2, -3)


def draft_words(case):
    """The tree mask as XQA takes it: whole 32-bit words of 16-bit halves, with a leading axis for equal requests."""
    if case.mask is None:
        return None
    bits = case.mask.bits
    words = torch.nn.functional.pad(bits, (0, -bits.shape[1] % 4)).contiguous().view(torch.uint16)
    return words if case.config.q_indptr else words.view(len(case.kv_lens), case.q_lens[0], -1)


def queries_each(case):
    return max(case.q_lens, default=1)


def single_prefill(case, causal, scale, out_scale, **options):
    options = dict(custom_mask=case.allowed[0], window_left=window_left(case), logits_soft_cap=case.soft_cap) | options
    return fi_attention.single_prefill_with_kv_cache(
        case.q, case.k, case.v, o_dtype=case.config.out_dtype, causal=causal, sm_scale=4 * scale, k_scale=0.25,
        v_scale=out_scale, return_lse=case.config.lse, **options,
    )  # fmt: skip


def single_decode(case, causal, scale, out_scale, **options):
    out, lse = fi_attention.single_decode_with_kv_cache(
        case.q[0], *head_major(case), "HND", q_scale=0.5, k_scale=0.25, v_scale=out_scale, sm_scale=8 * scale,
        window_left=window_left(case), logits_soft_cap=case.soft_cap, return_lse=True, **options,
    )  # fmt: skip
    return out[None], lse[None]


def trtllm_decode(case, causal, scale, out_scale, **options):
    batch = case.batch
    options = dict(q_len_per_req=None if case.config.q_indptr else queries_each(case)) | options
    return fi_attention.trtllm_batch_decode_with_kv_cache(
        case.q, head_major(case), NOTHING, batch.page_ids, batch.kv_lens, 2**20, scale, out_scale, window_left(case),
        out_dtype=case.config.out_dtype, sinks=case.sinks, mask=draft_words(case), max_q_len=queries_each(case),
        cum_seq_lens_q=batch.q_indptr, return_lse=case.config.lse, **options,
    )  # fmt: skip


def xqa_decode(case, causal, scale, out_scale, **options):
    batch = case.batch
    if case.config.out_dtype:
        options["out"] = torch.empty_like(case.q, dtype=case.out_dtype)
    return fi_attention.xqa_batch_decode_with_kv_cache(
        case.q, (case.k, case.v), NOTHING, batch.page_ids, batch.kv_lens, 2**20, scale, out_scale, window_left(case),
        sinks=case.sinks, q_len_per_req=queries_each(case), o_scale=4.0, mask=draft_words(case),
        q_cu_seq_lens=batch.q_indptr, **options,
    )  # fmt: skip


def xqa(case, causal, scale, out_scale, **options):
    """Scales that must not count get a value that would show."""
    batch, n = case.batch, queries_each(case)
    q = case.q if case.config.q_indptr else case.q.unflatten(0, (batch.requests, 1, *[n] * (n > 1)))
    output = options.pop("output", None)
    output = q.new_empty(*q.shape[:-1], case.v_size, dtype=case.out_dtype) if output is None else output
    kv_scale = (out_scale if case.out_dtype is not E4M3 else 0.5) if case.config.kv_dtype else 1.0
    lengths = batch.kv_lens.view(torch.uint32) if batch.kv_lens.itemsize == 4 else batch.kv_lens
    result = fi_attention.xqa(
        q, case.k, case.v, batch.page_ids, lengths[:, None], output, NOTHING, NOTHING, case.kv_heads,
        case.config.page_size, None if case.sinks is None else case.sinks.view(case.kv_heads, -1),
        scale * case.config.size**0.5 / kv_scale, kv_scale if case.config.kv_dtype else 7.0, window_left(case) + 1,
        rcp_out_scale=float(out_scale / kv_scale) if case.out_dtype is E4M3 else 7.0, q_seq_len=n,
        mask=draft_words(case), q_cu_seq_lens=batch.q_indptr, **options,
    )  # fmt: skip
    assert result is None
    return output.flatten(0, -3)


def cudnn_decode(case, causal, scale, out_scale, **options):
    return fi_attention.cudnn_batch_decode_with_kv_cache(
        case.q, *head_major(case), scale, NOTHING, max_sequence_kv=2**20, block_tables=case.batch.page_ids,
        actual_seq_lens_kv=case.batch.kv_lens[:, None, None, None], return_lse=case.config.lse,
        q_len_per_req=queries_each(case), window_left=window_left(case), sinks=case.sinks, **options,
    )  # fmt: skip


def context(case, causal, scale, out_scale, **options):
    batch = case.batch
    return fi_attention.trtllm_batch_context_with_kv_cache(
        case.q, head_major(case), NOTHING, batch.page_ids, batch.kv_lens, 2**20, 2**20, scale, out_scale,
        batch.requests, batch.q_indptr, torch.zeros_like(batch.q_indptr), window_left(case), sinks=case.sinks,
        out_dtype=case.config.out_dtype, causal=causal, return_lse=case.config.lse, **options,
    )  # fmt: skip


def fmha_v2(case, causal, scale, out_scale, cache=None, input_layout="Q_PAGED_KV_NHD", **options):
    batch = case.batch
    mode = "padding" if not causal else "causal" if case.window is None else "sliding_window"
    options = dict(block_tables=batch.page_ids, mask_mode=mode, window_left=case.window or 0) | options
    return fi_attention.trtllm_fmha_v2_prefill(
        (case.q, cache or (case.k, case.v)), input_layout, NOTHING, batch.kv_lens, 2**20, 2**20, scale, out_scale,
        batch.requests, batch.q_indptr, batch.q_indptr, out_dtype=case.config.out_dtype, sinks=case.sinks,
        logits_soft_cap_scale=case.soft_cap, **options,
    )  # fmt: skip


def ragged_deepseek(case, causal, scale, out_scale, **options):
    batch = case.batch
    return fi_attention.trtllm_ragged_attention_deepseek(
        case.q, case.k, case.v, NOTHING, NOTHING, 2**20, 2**20, scale, out_scale, -1.0, batch.requests,
        window_left(case), batch.q_indptr, batch.kv_indptr, None, causal, case.config.lse, case.sinks, **options,
    )  # fmt: skip


def cudnn_prefill(case, causal, scale, out_scale, **options):
    """Paged, from lengths; or ragged, from offsets in tokens."""
    batch = case.batch
    if case.config.form == "table":
        lengths = dict(actual_seq_lens_q=batch.q_indptr.diff(), actual_seq_lens_kv=batch.kv_lens)
        cache, tables = head_major(case), {name: x[:, None, None, None] for name, x in lengths.items()}
    else:
        offsets = dict(batch_offsets_q=batch.q_indptr, batch_offsets_k=batch.kv_indptr)
        cache, tables = (case.k, case.v), offsets | dict(batch_offsets_units="tokens")
    return fi_attention.cudnn_batch_prefill_with_kv_cache(
        case.q, *cache, 8 * scale, NOTHING, max_token_per_sequence=queries_each(case), max_sequence_kv=2**20,
        block_tables=batch.page_ids, causal=causal, return_lse=case.config.lse, q_scale=0.5, k_scale=0.25,
        v_scale=out_scale, o_data_type=case.config.out_dtype, window_left=case.window, sinks=case.sinks,
        **tables | options,
    )  # fmt: skip


class Entry(NamedTuple):
    call: Callable
    config: Config
    takes: str  # the options that it has, besides a window and a scale

    def case(self, device, q_lens, kv_lens, config=None, **options):
        """Functions for one request get the last, and those for equal requests their own number of queries."""
        config = config or self.config
        if config.form == "single":
            return Case(config, q_lens[-1] if self.call is single_prefill else 1, kv_lens[-1:], device, **options)
        return Case.fitted(config, q_lens, kv_lens, device, **options)

    def run(self, case, causal=True, scale=SCALE, out_scale=1.0, **options):
        if case.config.device_scales:
            scale, out_scale = (torch.tensor([x], device=case.device) for x in (scale, out_scale))
        result = self.call(case, causal, scale, out_scale, **options)
        return result if isinstance(result, tuple) else (result, None)

    def check(self, case, causal=True, scale=SCALE, out_scale=1.0, **options):
        out, lse = self.run(case, causal, scale, out_scale, **options)
        assert out.dtype is case.out_dtype and (lse is not None) == case.config.lse
        case.expected(causal and case.mask is None, scale, out_scale).check(out, lse)
        return out, lse


DECODE = Config("table", 4, 16, 128, q_indptr=False, lse=False)
PREFILL = DECODE._replace(q_indptr=True)
ENTRIES = {
    "single prefill": Entry(single_prefill, SINGLE, "noncausal out_scale soft_cap out_dtype"),
    "single decode": Entry(single_decode, SINGLE, "out_scale soft_cap"),
    "trtllm decode": Entry(trtllm_decode, DECODE, "out_scale sinks out_dtype out lse tree"),
    "xqa decode": Entry(xqa_decode, DECODE, "out_scale sinks out_dtype out tree"),
    "xqa": Entry(xqa, DECODE, "sinks out_dtype tree"),
    "cudnn decode": Entry(cudnn_decode, DECODE, "sinks out lse"),
    "context": Entry(context, PREFILL, "noncausal out_scale sinks out_dtype out lse"),
    "fmha v2": Entry(fmha_v2, PREFILL, "noncausal out_scale sinks soft_cap out_dtype out"),
    "cudnn paged": Entry(cudnn_prefill, PREFILL, "noncausal out_scale sinks out_dtype out lse"),
    "cudnn ragged": Entry(cudnn_prefill, RAGGED, "noncausal out_scale sinks out_dtype out lse"),
    "ragged deepseek": Entry(ragged_deepseek, RAGGED, "noncausal out_scale sinks out lse"),
}
CPU = torch.device("cpu")
# Among them more queries than keys, no keys, no queries, and a last page that is partly filled.
LENGTHS = [8, 1, 0, 21], [3, 0, 7, 150]


def each_entry(option="", where=lambda entry: True):
    chosen = {name: x for name, x in ENTRIES.items() if where(x) and (not option or option in x.takes.split())}
    return pytest.mark.parametrize("entry", chosen.values(), ids=list(chosen))


def is_batched(entry):
    return entry.config.form != "single"


@each_entry()
@pytest.mark.parametrize(("layout", "window"), [("gaps", None), ("head_major", 37)])
def test_views_among_nans(entry, layout, window, any_device):
    entry.check(entry.case(any_device, *LENGTHS, layout=layout, window=window))


@each_entry()
@pytest.mark.parametrize("lengths", [([8], [3]), ([1, 1], [0, 0]), ([0], [5])], ids=["few keys", "no keys", "no rows"])
def test_nothing_to_compute(entry, lengths, device):
    entry.check(entry.case(device, *lengths))


@each_entry(where=is_batched)
def test_no_requests(entry, device):
    entry.check(entry.case(device, [], []))


@each_entry(where=lambda entry: entry.config.form == "table")
def test_a_table_with_no_columns(entry, device):
    case = entry.case(device, [1] * 16, [0] * 16)
    case.batch = case.batch._replace(page_ids=case.batch.page_ids[:, :0])
    entry.check(case)


@each_entry("noncausal")
def test_a_window_with_no_causal_rule_over_split_keys(entry, device):
    q_len, kv_len, window = (300, 4096, 333) if device.type == "cuda" else (30, 100, 33)  # the reference never splits
    window = None if entry.call is fmha_v2 else window  # its only window is causal
    entry.check(entry.case(device, [q_len], [kv_len], window=window), causal=False)


@each_entry()
def test_very_negative_scores(entry, device):
    case = entry.case(device, [1], [1])
    case.q.fill_(64)
    case.store(torch.full_like(case.keys, -64), torch.ones_like(case.values))
    out, _ = entry.check(case)
    assert (out == 1).all()


@each_entry()
@pytest.mark.parametrize(("group", "size", "page_size"), [(5, 72, 1), (7, 96, 48), (16, 192, 128)])
def test_odd_shapes_and_wide_indices(entry, group, size, page_size):
    config = entry.config._replace(group=group, size=size, page_size=entry.config.page_size and page_size)
    config = config._replace(dtype=torch.bfloat16, index=torch.int64, v_size=128 if size == 192 else None)
    entry.check(entry.case(CPU, *LENGTHS, config))


@pytest.mark.gpu
def test_a_page_past_two_to_the_32_elements():
    cache = torch.empty(2**20 + 3, 16, 2, 128, dtype=torch.float16, device="cuda")
    for entry in ENTRIES.values():
        if entry.config.form == "table":
            case = entry.case(cache.device, [3], [13])
            near = case.batch.page_ids[0, 0]
            cache[-2], cache[-1] = case.k[near], case.v[near]
            case.k, case.v, case.batch.page_ids[0, 0] = cache[:-1], cache[1:], len(cache) - 2
            entry.check(case)


@each_entry()
@pytest.mark.parametrize("kv_dtype", [None, E4M3, E5M2], ids=str)
@pytest.mark.parametrize("device_scales", [False, True], ids=["floats", "tensors"])
def test_every_option_at_once(entry, kv_dtype, device_scales):
    options = {name: name in entry.takes.split() for name in ("sinks", "soft_cap")}
    config = entry.config._replace(kv_dtype=kv_dtype, device_scales=device_scales, queries=3, **options)
    has_out_scale = "out_scale" in entry.takes or (entry.call is xqa and kv_dtype)
    entry.check(entry.case(CPU, *LENGTHS, config, window=20), out_scale=0.5 if has_out_scale else 1.0)


@each_entry("out_dtype")
@pytest.mark.parametrize(("dtype", "out_dtype"), [(torch.float16, E4M3), (E4M3, torch.bfloat16)], ids=str)
def test_fp8_queries_and_outputs(entry, dtype, out_dtype):
    config = entry.config._replace(dtype=dtype, kv_dtype=E4M3, out_dtype=out_dtype)
    entry.check(entry.case(CPU, *LENGTHS, config), out_scale=300.0)


def test_ragged_deepseek_gives_bf16_for_fp8_queries():
    entry = ENTRIES["ragged deepseek"]
    entry.check(entry.case(CPU, *LENGTHS, RAGGED._replace(dtype=E4M3, out_dtype=torch.bfloat16)))


@each_entry("out")
def test_given_outputs_are_filled_and_returned(entry):
    case = entry.case(CPU, *LENGTHS, entry.config._replace(lse="lse" in entry.takes.split()))
    wide = torch.full((*case.q.shape[:2], 256), 7.0, dtype=case.q.dtype)
    given = dict(out=wide[..., :128], **dict(lse=torch.empty(case.q.shape[:2])) if case.config.lse else {})
    out, lse = entry.check(case, **given)
    assert out is given["out"] and lse is given.get("lse") and (wide[..., 128:] == 7).all()


DRAFTS = DECODE._replace(queries=4, mask="tree", kv_dtype=E4M3, sinks=True, device_scales=True)


@each_entry("tree")
def test_tree_masks_over_an_fp8_cache(entry, any_device):
    entry.check(entry.case(any_device, *LENGTHS, DRAFTS, window=37), out_scale=0.5)


@each_entry("tree")
@pytest.mark.parametrize("mask", [None, "tree"])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_drafts_of_several_words(entry, mask, is_ragged):
    config = DECODE._replace(queries=35, mask=mask, q_indptr=is_ragged)
    entry.check(entry.case(CPU, [35, 0, 17], [90, 5, 35], config))


@each_entry(where=lambda entry: entry.config is DECODE)
@pytest.mark.parametrize("queries", [1, 4])
def test_equal_decoding_passes_only_views_and_no_q_indptr(entry, queries):
    case = entry.case(CPU, *LENGTHS, DECODE._replace(queries=queries, sinks=True))
    with list_calls() as calls:
        entry.run(case)
    [(_, arguments)] = calls
    assert arguments["q_indptr"] is None
    given = dict(q=case.q, k=case.k, v=case.v, page_ids=case.batch.page_ids, kv_lens=case.batch.kv_lens)
    assert all(arguments[name].data_ptr() == x.data_ptr() for name, x in (given | dict(sinks=case.sinks)).items())


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("parts", [1, 2])
def test_one_tensor_for_the_cache(kv_layout, parts):
    case = Case(DECODE, 1, LENGTHS[1], CPU)
    if parts == 1:
        case.store(case.keys, case.keys)
    cache = torch.stack((case.k, case.v) if kv_layout == "NHD" else head_major(case), 1)[:, :parts]
    tables = case.batch.page_ids, case.batch.kv_lens
    out = fi_attention.trtllm_batch_decode_with_kv_cache(case.q, cache, NOTHING, *tables, 150, kv_layout=kv_layout)
    case.expected(scale=1.0).check(out)


def test_xqa_fills_an_output_with_gaps_between_requests():
    case = Case(DECODE, 3, LENGTHS[1], CPU)
    whole = torch.full((4, 1, 5, 8, 128), 7.0, dtype=case.q.dtype)
    ENTRIES["xqa"].check(case, output=whole[:, :, :3])
    assert (whole[:, :, 3:] == 7).all()


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_custom_mask_replaces_causal_but_not_the_window(is_packed, any_device):
    case = Case(SINGLE._replace(mask="packed", soft_cap=True), 21, [150], any_device, window=100)
    options = {}
    if is_packed:
        packed = np.packbits(case.allowed[0].cpu().numpy(), bitorder="little")
        options = dict(packed_custom_mask=torch.from_numpy(packed).to(any_device), custom_mask=~case.allowed[0])
    ENTRIES["single prefill"].check(case, **options)


def test_single_requests_default_to_the_usual_scale():
    case = Case(SINGLE, 1, [50], CPU)
    case.expected().check(fi_attention.single_prefill_with_kv_cache(case.q, *head_major(case), kv_layout="HND"))
    case.expected().check(fi_attention.single_decode_with_kv_cache(case.q[0], case.k, case.v)[None])


@each_entry(where=lambda entry: entry.config.form == "table")
def test_a_bad_page_spoils_only_its_request(entry, kernel_device):
    case = entry.case(kernel_device, [2, 3], [40, 20])
    case.batch.page_ids[0, 2] = len(case.k)
    assert_first_request_fails(entry, case)


def assert_first_request_fails(entry, case, **options):
    expected = case.expected(True, SCALE)
    expected.out[case.rows_of(0)] = math.nan
    out, _ = entry.run(case, **options)
    with pytest.raises(ValueError, match="attention: page_ids"):
        fi_core.check_errors(wait=True)
    expected.check(out)


def page_pairs(case, v_first=False):
    """K and V in one pool, a page apart, and tables that count both from K's address."""
    pool = torch.cat([case.v, case.k[:1], case.k] if v_first else [case.k, case.k[:1], case.v])
    first, second, ids = pool[: len(case.k)], pool[-len(case.k) :], case.batch.page_ids
    distance = (len(case.k) + 1) * (-1 if v_first else 1)
    tables = torch.stack([ids, (ids + distance).where((ids >= 0) & (ids < len(case.k)), 0)], 1)
    return dict(cache=(second, first) if v_first else (first, second), block_tables=tables)


@pytest.mark.parametrize("v_first", [False, True])
def test_fmha_v2_takes_ids_for_k_and_v(v_first, any_device):
    case = Case(PREFILL, *LENGTHS, any_device)
    ENTRIES["fmha v2"].check(case, **page_pairs(case, v_first))


def test_fmha_v2_refuses_a_v_id_of_another_page(kernel_device):
    case = Case(PREFILL, [2, 3], [40, 20], kernel_device)
    options = page_pairs(case)
    options["block_tables"][0, 1, 2] = options["block_tables"][0, 1, 0]
    assert_first_request_fails(ENTRIES["fmha v2"], case, **options)


def test_compiled_fmha_v2_reads_addresses_at_each_call():
    case, compiled = Case(PREFILL, *LENGTHS, CPU), torch.compile(fmha_v2, backend="aot_eager", fullgraph=True)
    for v_first in False, True:
        case.expected(True, SCALE).check(compiled(case, True, SCALE, 1.0, **page_pairs(case, v_first)))


@pytest.mark.parametrize("call", [trtllm_decode, xqa])
def test_unsigned_masks_and_lengths_compile(call):
    case = Case(DECODE._replace(mask="tree"), 4, LENGTHS[1], CPU, layout="dense")
    case.expected(False, SCALE).check(torch.compile(call, fullgraph=True)(case, True, SCALE, 1.0))


def test_cudnn_prefill_sums_ragged_lengths_and_pads_a_natural_lse(device):
    case = Case(RAGGED, *LENGTHS, device)
    q_lens, kv_lens = (torch.tensor(x, dtype=torch.int32, device=device).view(-1, 1, 1, 1) for x in LENGTHS)
    padded = torch.zeros(4, 21, 8, device=device)
    out, lse = fi_attention.cudnn_batch_prefill_with_kv_cache(
        case.q, case.k[3:], case.v[3:], SCALE, NOTHING, max_token_per_sequence=21, max_sequence_kv=150,
        actual_seq_lens_q=q_lens, actual_seq_lens_kv=kv_lens, causal=True, return_lse=True, lse=padded, lse_base="ln",
        batch_offsets_q=case.batch.q_indptr * case.q.stride(0),
    )  # fmt: skip
    is_query = torch.arange(21, device=device) < q_lens.view(-1, 1)
    assert lse is padded and (lse[~is_query] == -math.inf).all()
    case.expected(True, SCALE).check(out, lse[is_query] / math.log(2))


@pytest.mark.parametrize("name", ["cudnn decode", "cudnn paged"])
@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cudnn_takes_lengths_on_the_host(name, place):
    entry = ENTRIES[name]
    case = entry.case(CPU if place == "meta" else torch.device(place), *LENGTHS)
    case.q, case.k, case.v, table = (x.to(place) for x in (case.q, case.k, case.v, case.batch.page_ids))
    q_indptr = case.batch.q_indptr.cpu() if case.config.q_indptr else None
    case.batch = fi_attention.Batch.from_table(table, case.batch.kv_lens.cpu(), q_indptr)
    if place == "meta":
        assert entry.run(case)[0].is_meta  # tensors on two devices would be refused
    else:
        entry.check(case)


@pytest.mark.parametrize(
    ("name", "hints"),
    [
        ("context", {"use_fp16_softmax": False}),
        ("ragged deepseek", dict(q_seq_lens_cpu=NOTHING, kv_seq_lens_cpu=NOTHING)),
    ],
)
def test_hints_change_nothing(name, hints):
    entry = ENTRIES[name]
    entry.check(entry.case(CPU, *LENGTHS), backend="cute-dsl", skip_softmax_threshold_scale_factor=0.0, **hints)


def check_fmha_v2_deepseek(config, requests, length, device, spare_rows=0):
    case = Case(config, length, [length] * requests, device)
    q, k, v = (x.unflatten(0, (requests, length)) for x in (case.q, case.keys, case.values))
    given = q.new_empty(requests, length + spare_rows, case.heads, case.v_size, dtype=case.out_dtype)[:, :length]
    is_fp8 = config.dtype is E4M3
    out, statistics = fi_attention.fmha_v2_prefill_deepseek(
        q, k, v, given, case.heads, config.size, length, float(is_fp8), SCALE, 0.5, return_lse=True
    )
    shift, total = statistics.flatten(0, 1).unbind(-1)
    assert out is given
    lse = (shift + (total / (256 if is_fp8 else 1)).log()) / math.log(2)
    case.expected(True, SCALE, 0.5).check(out.flatten(0, 1), lse)


@pytest.mark.parametrize(("requests", "length", "spare_rows"), [(2, 21, 0), (2, 21, 3), (0, 21, 0), (2, 0, 0)])
def test_fmha_v2_deepseek(requests, length, spare_rows, any_device):
    check_fmha_v2_deepseek(RAGGED._replace(q_indptr=False), requests, length, any_device, spare_rows)


def test_fmha_v2_deepseek_in_fp8():
    check_fmha_v2_deepseek(Config("ragged", 1, None, 192, E4M3, v_size=128, out_dtype=torch.bfloat16), 2, 9, CPU)


@pytest.mark.gpu
@each_entry(where=is_batched)
def test_a_graph_serves_other_lengths(entry):
    case, other = (entry.case(torch.device("cuda"), *x, room=400) for x in (LENGTHS, ([1, 9, 20, 0], [70, 9, 200, 1])))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = entry.run(case)
    case.copy_data_from(other)
    case.copy_tables_from(other)
    graph.replay()
    other.expected(True, SCALE).check(*results)


ROPE = dict(pos_encoding_mode="ROPE_LLAMA", rope_scale=2.0, rope_theta=1e6)
NVFP4 = dict(o_sf_scale=1.0, o_sf_vec_size=16, kv_cache_sf=NOTHING)
TRTLLM = dict(NVFP4, uses_shared_paged_kv_idx=False, skip_softmax_threshold_scale_factor=0.1)
UNIMPLEMENTED = {
    "single prefill": dict(ROPE, scale_q=NOTHING, scale_k=NOTHING, scale_v=NOTHING, kv_cache_sf=NOTHING),
    "single decode": ROPE,
    "trtllm decode": dict(
        TRTLLM, bmm1_scale_log2=NOTHING, enable_block_sparse_attention=True, bf16q_fp8kv_transform_mode="k_only"
    ),
    "xqa decode": dict(kv_cache_sf=NOTHING),
    "xqa": dict(k_sf_cache=NOTHING, v_sf_cache=NOTHING),
    "cudnn decode": {f"batch_offsets_{name}": NOTHING for name in "qokv"},
    "context": dict(TRTLLM, use_fp16_softmax=True, uses_spcompress=True),
    "fmha v2": dict(
        input_layout="PACKED_QKV", pos_encoding_mode="alibi", mask_mode="chunked", chunked_attention_size=8,
        save_softmax_stats=True, skip_softmax_threshold_scale_factor=0.1,
    ),
    "ragged deepseek": dict(skip_softmax_threshold_scale_factor=0.1),
}  # fmt: skip


@pytest.mark.parametrize("name", UNIMPLEMENTED)
def test_unimplemented_options_are_refused(name):
    entry = ENTRIES[name]
    case = entry.case(CPU, *LENGTHS)
    for option, value in UNIMPLEMENTED[name].items():
        with pytest.raises(NotImplementedError, match=option):
            entry.run(case, **{option: value})


def test_bad_arguments_are_named():
    decode, prefill = Case(DECODE, 1, LENGTHS[1], CPU), Case(PREFILL, *LENGTHS, CPU, layout="dense")
    q, cache, table, lengths = decode.q, (decode.k, decode.v), decode.batch.page_ids, decode.batch.kv_lens
    batch_decode = partial(fi_attention.trtllm_batch_decode_with_kv_cache, q, cache, NOTHING, kv_layout="NHD")
    single = partial(fi_attention.single_prefill_with_kv_cache, k=decode.keys, v=decode.values)
    fmha, pairs = partial(fmha_v2, prefill, True, SCALE, 1.0), page_pairs(prefill)["block_tables"]
    pool = torch.zeros(2 * prefill.k.numel() + 8, dtype=q.dtype)
    part_of_a_page_apart = [x.view_as(prefill.k) for x in (pool[: prefill.k.numel()], pool[-prefill.k.numel() :])]
    dense = [q[None]] * 4
    for call, error, message in [
        (partial(batch_decode, table, lengths[:3], 150), ValueError, "seq_lens has shape"),
        (partial(batch_decode, table.float(), lengths, 150), ValueError, "block_tables has dtype"),
        (partial(batch_decode, table, lengths, 150, q_len_per_req=2), ValueError, "query has 4 rows"),
        (partial(batch_decode, table, lengths, 150, q_len_per_req=None), TypeError, "q_len_per_req"),
        (partial(batch_decode, table, lengths, 150, mask=table), ValueError, "mask has dtype"),
        (partial(batch_decode, table, lengths, 150, kv_layout="DHN"), ValueError, "kv_layout"),
        (partial(batch_decode, table, lengths, 150, out_dtype="nvfp4"), NotImplementedError, "out_dtype"),
        (partial(xqa, decode, True, SCALE, 1.0, kv_layout="HND"), ValueError, "page_size is 16"),
        (partial(xqa, decode, True, SCALE, 1.0, output=q), ValueError, "output has shape"),
        (partial(single, q, custom_mask=table > 0), ValueError, "custom_mask has"),
        (partial(single, q, packed_custom_mask=lengths.byte()), ValueError, "packed_custom_mask has"),
        (partial(single, q, k_scale=torch.ones(2)), ValueError, "k_scale has shape"),
        (partial(single, q.to(E4M3)), ValueError, "o_dtype is None"),
        (partial(fmha, mask_mode="none"), ValueError, "mask_mode"),
        (partial(fmha, block_tables=None), TypeError, "block_tables"),
        (partial(fmha, block_tables=pairs, cache=part_of_a_page_apart), ValueError, "V starts"),
        (partial(fmha, block_tables=pairs, cache=head_major(prefill)), ValueError, "contiguous"),
        (partial(fi_attention.fmha_v2_prefill_deepseek, *dense, 8, 128, 5, 0.0), ValueError, "seq_len"),
        (partial(fi_attention.fmha_v2_prefill_deepseek, *dense, 8, 128, 4, 0.1), NotImplementedError, "scale_softmax"),
    ]:
        with pytest.raises(error, match=message):
            call()
