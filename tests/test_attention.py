"""`attention`, `Batch` and `Mask` on cases small enough for Triton's interpreter."""

import math

import pytest
import torch

import fi_core
from attention_cases import (
    DECODE,
    DECODE_CONFIGS,
    E4M3,
    E5M2,
    LAYOUTS,
    PREFILL,
    PREFILL_CONFIGS,
    RAGGED,
    SINGLE,
    SMALL_PAGES,
    TABLE_DECODE,
    TABLE_PREFILL,
    Case,
    on_any_device,
    on_kernels,
    planned,
    small_case,
)
from fi_attention import Batch, BatchDecodeWithPagedKVCacheWrapper, Mask, attention
from fi_core.testing import assert_matches

CONFIGS = DECODE_CONFIGS + PREFILL_CONFIGS
CPU = torch.device("cpu")


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_reference_matches_pytorch(config, causal):
    small_case(config, CPU, layout=LAYOUTS[(CONFIGS.index(config) + causal) % 3]).check(causal=causal)


@pytest.mark.parametrize("config", [DECODE, TABLE_PREFILL, RAGGED], ids=str)
def test_reference_takes_fp32(config):
    small_case(config._replace(dtype=torch.float32), CPU).check(causal=True)


@pytest.mark.parametrize(
    "config", [*CONFIGS, *(pytest.param(config, marks=pytest.mark.gpu) for config in planned(CONFIGS))], ids=str
)
def test_kernels_match_pytorch(config, kernel_device):
    turn = CONFIGS.index(config._replace(idle=0))
    config = config.for_kernels()
    kv_heads = 1 if config.group > 16 else 1 + turn % 2
    small_case(config, kernel_device, kv_heads=kv_heads, layout=LAYOUTS[turn % 3]).check(causal=turn % 4 != 3)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 200), (40, 40), (40, 9), (2, 0)])
def test_no_batch_is_one_request(q_len, kv_len, any_device):
    Case(SINGLE, q_len, [kv_len], any_device, kv_heads=1).check(causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("q_len", [3, 16, 17])
def test_requests_share_the_rows_without_q_indptr(q_len, causal, any_device):
    Case(DECODE, q_len, [2, 66], any_device, kv_heads=1).check(causal=causal)


@pytest.mark.parametrize("config", [DECODE, PREFILL], ids=str)
@pytest.mark.parametrize("scale", [0.3, 0.0, -0.1])
def test_scales(config, scale, any_device):
    small_case(config, any_device, kv_heads=1).check(causal=True, scale=scale, out_scale=-0.75)


@pytest.mark.parametrize(("config", "q_lens"), [(DECODE, 2), (PREFILL, [1, 2, 1]), (RAGGED, [0, 25, 1])], ids=str)
def test_a_long_request_among_short_ones(config, q_lens, any_device):
    Case(config, q_lens, [3, 1100, 20], any_device, kv_heads=1).check(causal=True)


def test_more_requests_than_a_kernel_reads_at_once(any_device):
    kv_lens = [0] * 130
    kv_lens[5], kv_lens[127], kv_lens[128], kv_lens[129] = 3, 70, 1, 20
    Case(PREFILL, [2 * bool(length) for length in kv_lens], kv_lens, any_device, kv_heads=1).check(causal=True)


def test_rows_before_the_first_key_see_nothing(any_device):
    case = Case(PREFILL, [8], [3], any_device)
    out, lse = case.run(causal=True)
    assert (out[:5] == 0).all()
    assert (lse[:5] == -math.inf).all()
    case.expected(causal=True).check(out, lse)


@pytest.mark.parametrize("config", [DECODE, TABLE_DECODE, PREFILL, RAGGED], ids=str)
def test_requests_with_no_keys(config, any_device):
    Case(config, 1, [0, 70, 0], any_device, kv_heads=1).check()


@pytest.mark.parametrize(("config", "q_len"), [(TABLE_DECODE, 1), (TABLE_PREFILL, 7)], ids=str)
def test_a_page_table_with_no_columns_and_a_cache_with_no_pages(config, q_len, any_device):
    case = Case(config, q_len, [0] * 3, any_device, kv_heads=1)
    case.batch = case.batch._replace(page_ids=case.batch.page_ids[:, :0])
    case.k, case.v = case.k[:0], case.v[:0]
    case.check()


@pytest.mark.parametrize("config", [DECODE, TABLE_DECODE, PREFILL, RAGGED], ids=str)
@pytest.mark.parametrize("kv_lens", [[], [5, 0]], ids=["no requests", "no queries"])
def test_no_rows(config, kv_lens, any_device):
    case = Case(config, 0, kv_lens, any_device)
    out, lse = attention(case.q, case.k, case.v, case.batch, return_lse=True)
    assert (out.shape, lse.shape) == ((0, case.heads, config.size), (0, case.heads))


@on_any_device([PREFILL, RAGGED], interpret_every=1)
@pytest.mark.parametrize("kv_lens", [[], [5, 0]], ids=["no requests", "no queries"])
def test_only_padding_rows(config, kv_lens, any_device):
    Case(config, 0, kv_lens, any_device, kv_heads=1, padding=20).check()


@pytest.mark.parametrize("config", [DECODE, PREFILL], ids=str)
def test_misaligned_views(config, any_device):
    small_case(config, any_device, kv_heads=1, layout="misaligned").check(causal=True)


@pytest.mark.parametrize("size", [72, 80, 96, 112])
def test_odd_head_sizes(size, any_device):
    Case(SINGLE._replace(group=1, size=size), 128, [128], any_device, kv_heads=1).check(causal=True)


@pytest.mark.parametrize("q_len", [1, 40])
def test_very_negative_scores(q_len, any_device):
    q, k, v = (
        torch.full(shape, value, dtype=torch.float16, device=any_device)
        for shape, value in [((q_len, 4, 128), 64), ((1, 1, 128), -64), ((1, 1, 128), 1)]
    )
    out, lse = attention(q, k, v, return_lse=True)
    assert (out == 1).all()
    assert_matches(lse, torch.full((q_len, 4), -64 * 64 * math.sqrt(128) / math.log(2), dtype=torch.float64))


def test_outputs_are_made_when_not_given(any_device):
    case = small_case(DECODE, any_device, kv_heads=1)
    out, lse = attention(case.q, case.k, case.v, case.batch, return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    case.expected().check(out, lse)
    assert torch.equal(attention(case.q, case.k, case.v, case.batch), out)


def test_a_batch_reads_its_tensors_at_each_call(any_device):
    case = Case(DECODE, 1, [40, 0], any_device, kv_heads=1, room=8)
    case.check()
    later = Case(DECODE, 1, [3, 70], any_device, kv_heads=1, room=8)
    case.copy_data_from(later)
    case.copy_tables_from(later)
    later.expected().check(*case.run())


ALL = (0, 1, 2)
# The batch has three requests, of 20, 100 and 5 keys. Each fault: the tensor, the entry, its value, the requests hit.
FAULTS = [
    (DECODE, "page_ids", 9, -1, [1]),
    (DECODE, "page_ids", 1, 13, [0]),
    (DECODE, "kv_indptr", 0, -1, [0]),
    (DECODE, "kv_indptr", 3, 15, [2]),
    (DECODE, "kv_indptr", 1, 2**31 - 1, [0, 1]),
    (DECODE, "last_page_len", 1, 17, [1]),
    (TABLE_DECODE, "page_ids", (1, 3), 2**32 + 1, [1]),
    (TABLE_DECODE, "kv_lens", 0, -1, [0]),
    (TABLE_DECODE, "kv_lens", 1, 2**32 + 5, [1]),
    (PREFILL, "page_ids", 9, 13, [1]),
    (PREFILL, "page_ids", 1, -(2**31), [0]),
    (PREFILL, "kv_indptr", 3, 2, [2]),
    (PREFILL, "last_page_len", 2, -1, [2]),
    (PREFILL, "q_indptr", 0, 1, ALL),
    (PREFILL, "q_indptr", 1, 25, ALL),
    (PREFILL, "q_indptr", 3, 31, ALL),
    (TABLE_PREFILL, "page_ids", (1, 2), 2**32 + 1, [1]),
    (TABLE_PREFILL, "kv_lens", 2, 4 * 48 + 1, [2]),
    (TABLE_PREFILL, "q_indptr", 3, 2**32 + 30, ALL),
    (SMALL_PAGES, "page_ids", 30, -1, [1]),
    (RAGGED, "kv_indptr", 3, 134, [2]),
]
PLANNED_FAULTS = [
    pytest.param(twin, *fault, marks=pytest.mark.gpu) for config, *fault in FAULTS for twin in planned([config])
]


def each_of(faults):
    return pytest.mark.parametrize(("config", "name", "entry", "value", "requests"), faults, ids=str)


def faulty_case(config, name, entry, value, device):
    case = Case(config, 10 if config.q_indptr else 1, [20, 100, 5], device, kv_heads=1)
    getattr(case.batch, name)[entry] = value
    return case


@each_of(FAULTS + PLANNED_FAULTS)
def test_kernels_answer_a_bad_index_with_nan_and_a_later_error(config, name, entry, value, requests, kernel_device):
    faulty_case(config, name, entry, value, kernel_device).check_fault(name, requests)


@on_kernels([PREFILL], interpret_every=1)
def test_a_bad_q_indptr_spoils_the_padding_too(config, kernel_device):
    case = Case(config, 3, [20, 5], kernel_device, kv_heads=1, padding=40)
    case.batch.q_indptr[1] = -1
    out, lse = case.run()
    with pytest.raises(ValueError, match="attention: q_indptr"):
        fi_core.check_errors(wait=True)
    assert out.isnan().all() and lse.isnan().all()


@each_of(FAULTS)
def test_reference_refuses_a_bad_index_at_once(config, name, entry, value, requests):
    case = faulty_case(config, name, entry, value, CPU)
    with pytest.raises(ValueError, match=f"^{name}"):
        case.run()


def test_the_next_plan_reports_a_bad_index_once(kernel_device):
    case = faulty_case(DECODE, "page_ids", 1, -1, kernel_device)
    assert case.run()[0][0].isnan().all().item()  # reading the result waits for the kernel
    wrapper = BatchDecodeWithPagedKVCacheWrapper(torch.empty(0, device=kernel_device))
    arguments = (*Case(DECODE, 1, [5], kernel_device).batch[2:5], 8, 2, 128, 16)
    with pytest.raises(ValueError, match="attention: page_ids"):
        wrapper.plan(*arguments)
    wrapper.plan(*arguments)


def test_last_page_len_is_ignored_without_pages(any_device):
    case = Case(DECODE, 1, [0, 20, 0], any_device, kv_heads=1)
    case.batch.last_page_len[0], case.batch.last_page_len[2] = -5, 99
    case.check()


def bits(case, *shape):
    return case.q.new_zeros(shape, dtype=torch.uint8)


BAD_ARGUMENTS = {
    "q is a list": (TypeError, lambda c: {"q": []}),
    "q has shape": (ValueError, lambda c: {"q": c.q[0]}),
    "q has dtype": (ValueError, lambda c: {"q": c.q.double()}),
    "q has 3 rows": (ValueError, lambda c: {"q": c.q[:3]}),
    "k has dtype": (ValueError, lambda c: {"k": c.k.bfloat16()}),
    "q has dtype torch.float8_e5m2": (ValueError, lambda c: {name: getattr(c, name).to(E5M2) for name in "qkv"}),
    "k has dtype torch.float16": (ValueError, lambda c: {"q": c.q.to(E4M3)}),
    "v has dtype torch.float8_e5m2": (ValueError, lambda c: {"k": c.k.to(E4M3), "v": c.v.to(E5M2)}),
    "k has shape .* 4 dimensions": (ValueError, lambda c: {"k": c.k[0]}),
    "k has shape .* head size 64": (ValueError, lambda c: {"q": c.q[..., :64]}),
    "k has shape .* divides 7": (ValueError, lambda c: {"q": c.q[:, :7]}),
    "k has shape .* no empty pages": (ValueError, lambda c: {"k": c.k[:, :0], "v": c.v[:, :0]}),
    "v has shape": (ValueError, lambda c: {"v": c.v[1:]}),
    "head sizes 128 and 640": (ValueError, lambda c: {"v": c.v.repeat(1, 1, 1, 5)}),
    "batch is a tuple": (TypeError, lambda c: {"batch": tuple(c.batch)}),
    "out has shape": (ValueError, lambda c: {"out": c.q.new_empty(4, 8, 64)}),
    "out has dtype torch.float8_e5m2": (ValueError, lambda c: {"out": c.q.to(E5M2)}),
    "out has dtype torch.float16": (ValueError, lambda c: {"out_dtype": torch.bfloat16}),
    "lse has shape": (ValueError, lambda c: {"lse": c.q.new_empty((8, 4), dtype=torch.float32)}),
    "lse has dtype": (ValueError, lambda c: {"lse": c.q.new_empty(4, 8)}),
    "window is -1": (ValueError, lambda c: {"window": -1}),
    "window is a float": (TypeError, lambda c: {"window": 4.0}),
    "soft_cap is 0": (ValueError, lambda c: {"soft_cap": 0.0}),
    "soft_cap is inf": (ValueError, lambda c: {"soft_cap": math.inf}),
    "soft_cap is nan": (ValueError, lambda c: {"soft_cap": math.nan}),
    "soft_cap is a str": (TypeError, lambda c: {"soft_cap": "30"}),
    "sinks is a list": (TypeError, lambda c: {"sinks": [0.0] * 8}),
    "sinks has shape": (ValueError, lambda c: {"sinks": c.q.new_zeros(2).float()}),
    "sinks has dtype": (ValueError, lambda c: {"sinks": c.q.new_zeros(8)}),
    "^scale has shape": (ValueError, lambda c: {"scale": c.q.new_ones(8).float()}),
    "out_scale has dtype": (ValueError, lambda c: {"out_scale": c.q.new_ones(1)}),
    "mask is a Tensor": (TypeError, lambda c: {"mask": c.q > 0}),
    "causal is set": (ValueError, lambda c: {"mask": Mask.blocks(4), "causal": True}),
    "q_offsets has shape": (ValueError, lambda c: {"mask": Mask.blocks(4, c.batch.kv_indptr)}),
    "kv_offsets .from mask. has dtype": (ValueError, lambda c: {"mask": Mask.blocks(4, None, c.q.new_zeros(4))}),
    "mask has no indptr": (ValueError, lambda c: {"mask": Mask.packed(bits(c, 99))}),
    "indptr has shape": (ValueError, lambda c: {"mask": Mask.packed(bits(c, 99), c.batch.last_page_len)}),
    "bits have strides": (ValueError, lambda c: {"mask": Mask.packed(bits(c, 99)[::2], c.batch.kv_indptr)}),
    "bits have 5 rows": (ValueError, lambda c: {"mask": Mask.tree(bits(c, 5, 1))}),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_refused_before_any_write(message, device):
    case = small_case(DECODE, device)
    error, change = BAD_ARGUMENTS[message]
    out = torch.zeros_like(case.q)
    with pytest.raises(error, match=message):
        attention(**{"q": case.q, "k": case.k, "v": case.v, "batch": case.batch, "out": out} | change(case))
    assert (out == 0).all()


def test_tensors_on_two_devices_are_refused(device):
    case = small_case(DECODE, device)
    elsewhere = case.batch.page_ids.to("cpu" if device.type == "cuda" else "meta")
    with pytest.raises(ValueError, match=r"page_ids \(from batch\) is on"):
        attention(case.q, case.k, case.v, case.batch._replace(page_ids=elsewhere))


@pytest.mark.parametrize(("name", "value"), [("scale", "1"), ("out_scale", None)])
def test_scales_must_be_numbers(name, value, device):
    case = Case(SINGLE, 40, [40], device)
    with pytest.raises(TypeError, match=f"attention: {name} is a {type(value).__name__}, but must be a float"):
        attention(case.q, case.k, case.v, return_lse=True, **{name: value})


@pytest.mark.parametrize(("name", "field"), [("q", "dtype"), ("out", "out_dtype")])
def test_kernels_refuse_fp32(name, field, kernel_device):
    with pytest.raises(ValueError, match=f"{name} has dtype torch.float32"):
        small_case(DECODE._replace(**{field: torch.float32}), kernel_device).run()


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (Batch.ragged, ([0, 1],), TypeError, "kv_indptr is a list"),
        (Batch.ragged, (indices(0),), ValueError, "kv_indptr is empty"),
        (Batch.ragged, (indices(3).float(),), ValueError, "kv_indptr has dtype"),
        (Batch.ragged, (indices(3), indices(2)), ValueError, "q_indptr has shape"),
        (Batch.paged, (indices(3), indices(2, 2), indices(2)), ValueError, "page_ids has shape"),
        (Batch.paged, (indices(3), indices(4), indices(3)), ValueError, "last_page_len has shape"),
        (Batch.from_table, (indices(2), indices(2)), ValueError, "page_table has shape"),
        (Batch.from_table, (indices(2, 4), indices(3)), ValueError, "kv_lens has shape"),
        (Mask.packed, (indices(2).bool(),), ValueError, "bits has dtype"),
        (Mask.packed, (indices(2, 2).byte(),), ValueError, "bits has shape"),
        (Mask.tree, (indices(2).byte(),), ValueError, "bits has shape"),
        (Mask.blocks, (0,), ValueError, "size is 0"),
        (Mask.blocks, (2**29 + 1,), ValueError, "size is 536870913"),
        (Mask.blocks, (4.0,), TypeError, "size is a float"),
    ],
)
def test_batches_and_masks_refuse_bad_tables(make, arguments, error, message):
    with pytest.raises(error, match=message):
        make(*arguments)
