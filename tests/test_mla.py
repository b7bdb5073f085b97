"""`latent_attention` on the CPU and in kernels, its routes on an H100, and its definitions."""

import itertools
import math

import pytest
import torch
from torch import bfloat16, float16, float32
from torch.nn.functional import scaled_dot_product_attention

import attention_cases as gqa
import fi_core
import fi_trace
from attention_cases import E4M3, LAYOUTS, on_any_device
from fi_attention import Batch, attention, latent_attention
from fi_attention.mla.schedule import schedule
from fi_core.jit import builder
from fi_core.testing import assert_matches
from mla_cases import (
    CONFIGS,
    DECODE,
    ONE_HEAD,
    PARTS,
    PREFILL,
    SMALL_DECODE,
    SMALL_PAGES,
    SMALL_SPARSE,
    SPARSE,
    WIDE_DECODE,
    LatentCase,
    latent_config,
    small_case,
    with_spare_pages,
)

CPU = torch.device("cpu")


def case_of(config, *lengths, **options):
    """In the dtypes that the kernels here can take."""
    return LatentCase(config.for_kernels(), *lengths, **options)


@on_any_device(CONFIGS, interpret_every=2)
def test_matches_pytorch(config, any_device):
    turn = config.group + config.page_size
    case = small_case(config, any_device, parts=PARTS[turn % 3], layout=LAYOUTS[turn % 2 * 2])
    case.check(causal=True, out_scale=1.5)


@pytest.mark.parametrize("parts", PARTS)
@pytest.mark.parametrize("causal", [False, True])
def test_one_tensor_or_its_parts(parts, causal, any_device):
    LatentCase(PREFILL, [3], [20], any_device, parts=parts).check(causal=causal)


@pytest.mark.parametrize(("latent", "rope"), [(512, 64), (256, 64), (512, 0)])
def test_the_plain_formula(latent, rope):
    q, cache = torch.randn(5, 3, latent + rope), torch.randn(2, 4, latent + rope)
    batch = Batch.from_table(torch.tensor([[1, 0]]), torch.tensor([7]))
    out = latent_attention(q, (cache[..., :latent], cache[..., latent:]), batch, scale=0.07)
    keys = cache.flip(0).flatten(0, 1)[:7].double()
    exact = scaled_dot_product_attention(q.double().flatten(0, 1), keys, keys[:, :latent], scale=0.07)
    assert_matches(out, exact.view(5, 3, latent))


def test_every_head_count_on_the_cpu():
    case = LatentCase(WIDE_DECODE, 1, [9, 3], CPU)
    expected = case.expected()
    for heads in range(1, 129):
        out = latent_attention(case.q[:, :heads], case.cache, case.batch, scale=576**-0.5)
        assert_matches(out, expected.out[:, :heads], expected.usual_out[:, :heads])


@pytest.mark.parametrize(("config", "q_lens"), [(DECODE, [1]), (PREFILL, [1, 2]), (SMALL_SPARSE, [1])], ids=str)
def test_a_long_request_is_split_and_merged(config, q_lens, any_device):
    case_of(config, q_lens, [700, 5][: len(q_lens)], any_device).check(causal=True)


def test_misaligned_views(any_device):
    LatentCase(PREFILL, [2], [40], any_device, layout="misaligned").check()


def test_rows_before_the_first_key_see_nothing(any_device):
    case = LatentCase(PREFILL, [8], [3], any_device)
    out, lse = case.run(causal=True)
    case.expected(causal=True).check(out, lse)
    assert not out[:5].any() and (lse[:5] == -math.inf).all() and lse[5:].isfinite().all()


def test_requests_with_no_cache(any_device):
    case = case_of(SMALL_DECODE, 1, [0] * 16, any_device)
    case.batch = Batch.from_table(case.batch.page_ids[:, :0], case.batch.kv_lens)
    case.check()
    case = case_of(SMALL_DECODE, 1, [0, 70, 0], any_device)
    out, lse = case.run()
    case.expected().check(out, lse)
    assert not out[::2].any() and (lse[::2] == -math.inf).all()


@pytest.mark.parametrize("config", [PREFILL, SMALL_SPARSE], ids=str)
def test_a_cache_with_no_pages_and_a_call_with_no_rows(config, any_device):
    case = LatentCase(config, 1, [0, 0], any_device)
    case.cache = case.cache[:0]
    case.check()
    out, _ = LatentCase(config, 1, [], any_device).run()
    assert out.shape == (0, config.group, config.v_size)


def test_the_tail_of_the_last_page_is_not_read(any_device):
    case = case_of(SMALL_PAGES, [1], [13], any_device)
    with_nan, _ = case.run()
    case.cache.nan_to_num_(0)
    with_zeros, _ = case.run()
    assert with_nan.isfinite().all() and torch.equal(with_nan, with_zeros)


def test_very_negative_scores(any_device):
    case = LatentCase(PREFILL, [1], [1], any_device)
    case.q.fill_(64)
    case.store(torch.full_like(case.keys, -64))
    out, lse = case.run(scale=1.0)
    assert (out == -64).all()
    assert_matches(lse, torch.full_like(lse, -576 * 64 * 64 / math.log(2)))


@pytest.mark.parametrize("width", [0, 70])
def test_rows_of_padding_alone(width, any_device):
    LatentCase(SMALL_SPARSE, 1, [0, width, 0], any_device, width=width).check()


def test_a_slot_counts_each_time_that_it_is_listed(any_device):
    case = LatentCase(SMALL_SPARSE, 1, [3, 3], any_device, width=3)
    case.store(case.keys[:1].repeat(6, 1, 1))
    case.slots[:] = case.slots[0, 0].item()
    case.check()


# The requests have 20, 100 and 5 keys. Each fault: the tensor, the entry, its value, the requests hit.
FAULTS = [
    (DECODE, "page_ids", 2, -1, [1]),
    (DECODE, "page_ids", 1, 7, [0]),
    (DECODE, "kv_indptr", 0, -1, [0]),
    (DECODE, "last_page_len", 1, 65, [1]),
    (SMALL_DECODE, "page_ids", (1, 6), 2**32 + 1, [1]),
    (SMALL_DECODE, "kv_lens", 2, 8 * 16 + 1, [2]),
    (PREFILL, "kv_lens", 0, 33, [0]),
    (PREFILL, "kv_lens", 1, -1, [1]),
    (PREFILL, "kv_indptr", 3, 2**31 - 1, [2]),
    (PREFILL, "q_indptr", 1, 25, [0, 1, 2]),
    (SMALL_SPARSE, "slots", (1, 104), -2, [1]),
    (SMALL_SPARSE, "slots", (2, 0), 128, [2]),
    (SMALL_SPARSE, "slots", (0, 3), 2**32 + 1, [0]),
]
GPU_FAULTS = [
    pytest.param(*fault, marks=pytest.mark.gpu)
    for fault in [
        (SPARSE, "slots", (1, 70), 7 * 64, [1]),
        (SPARSE, "slots", (0, 0), -(2**31), [0]),
        *((config.planned(), *fault) for config, *fault in FAULTS if config is PREFILL and fault[0] != "kv_indptr"),
    ]
]


def faulty_case(config, name, entry, value, device):
    case = case_of(config, 2 if config.q_indptr else 1, [20, 100, 5], device)
    (case.slots if name == "slots" else getattr(case.batch, name))[entry] = value
    return case


@pytest.mark.parametrize(("config", "name", "entry", "value", "requests"), FAULTS + GPU_FAULTS, ids=str)
def test_kernels_answer_a_bad_index_with_nan_and_a_later_error(config, name, entry, value, requests, kernel_device):
    faulty_case(config, name, entry, value, kernel_device).check_fault(name, requests)


@pytest.mark.parametrize(("config", "name", "entry", "value", "requests"), FAULTS, ids=str)
def test_reference_refuses_a_bad_index_at_once(config, name, entry, value, requests):
    with pytest.raises(ValueError, match=f"^{name}"):
        faulty_case(config, name, entry, value, CPU).run()


@pytest.mark.parametrize("config", [gqa.TABLE_DECODE, gqa.TABLE_PREFILL], ids=str)
def test_attention_takes_kv_lens_with_kv_indptr(config, any_device):
    case = gqa.Case(config, 3 if config.q_indptr else 1, [50, 96, 0], any_device, kv_heads=1)
    case.batch = with_spare_pages(case)
    case.check(causal=True)
    case.batch.kv_lens[2] = 1
    with pytest.raises(ValueError, match="kv_lens"):
        case.run()
        fi_core.check_errors(wait=True)


def test_a_paged_batch_needs_one_form_of_lengths():
    indptr, lengths = torch.tensor([0, 1]), torch.tensor([1])
    with pytest.raises(ValueError, match="last_page_len and kv_lens are both given"):
        Batch.paged(indptr, lengths, lengths, kv_lens=lengths)
    with pytest.raises(TypeError, match="last_page_len is a NoneType"):
        Batch.paged(indptr, lengths)
    with pytest.raises(ValueError, match=r"kv_lens has shape \(2,\), but needs \(1,\)"):
        Batch.paged(indptr, lengths, kv_lens=indptr)


def zeros(*shape, dtype=float16):
    return torch.zeros(shape, dtype=dtype)


SUPPORTED = r"576 = 512 \+ 64, 320 = 256 \+ 64, 512 = 512 \+ 0"
SLOTS = zeros(2, 5, dtype=torch.int32)
REFUSALS = {
    f"need a supported size.*{SUPPORTED}": dict(q=zeros(2, 4, 384), cache=zeros(3, 8, 384)),
    rf"\(3, 8, 448\) and shape \(3, 8, 128\).*{SUPPORTED}": dict(cache=(zeros(3, 8, 448), zeros(3, 8, 128))),
    r"\(2, 4, 576\) and cache has shape \(3, 8, 320\), but they need the same": dict(cache=zeros(3, 8, 320)),
    r"\(2, 8, 64\), but they must agree": dict(cache=(zeros(3, 8, 512), zeros(2, 8, 64))),
    "q's rope part has dtype": dict(q=(zeros(2, 4, 512), zeros(2, 4, 64, dtype=bfloat16))),
    "q has 1 parts": dict(q=(zeros(2, 4, 576),)),
    "cache has dtype torch.bfloat16": dict(cache=zeros(3, 8, 576, dtype=bfloat16)),
    "cache has dtype torch.float16": dict(q=zeros(2, 4, 576, dtype=E4M3)),
    "cache has shape .* needs 3 dimensions": dict(cache=zeros(3, 8, 1, 576)),
    "needs a page size of 1 or more": dict(cache=zeros(3, 0, 576)),
    "rope_scale is 2.0, but must be 1": dict(rope_scale=2.0),
    "batch is a NoneType": dict(batch=None),
    "batch has no pages": dict(batch=Batch()),
    "batch and slots are both given": dict(slots=SLOTS),
    "slots has shape .* each of the 2 queries": dict(batch=None, slots=SLOTS[:1]),
    "slots has dtype": dict(batch=None, slots=SLOTS.float()),
    "causal is set": dict(batch=None, slots=SLOTS, causal=True),
    "q has 3 rows": dict(q=zeros(3, 4, 576)),
    "sinks has shape": dict(sinks=zeros(3, dtype=float32)),
    "scale is a NoneType": dict(scale=None),
    "out has shape": dict(out=zeros(2, 4, 576)),
    "lse has dtype": dict(lse=zeros(2, 4)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_refused_before_any_write(message):
    batch, out = Batch.from_table(SLOTS, SLOTS[:, 0]), zeros(2, 4, 512) + 7
    arguments = dict(q=zeros(2, 4, 576), cache=zeros(3, 8, 576), batch=batch, scale=0.1, out=out)
    with pytest.raises(TypeError if "NoneType" in message else ValueError, match=message):
        latent_attention(**arguments | REFUSALS[message])
    assert (out == 7).all()


def test_kernels_refuse_fp32_and_a_scale_that_is_no_number(kernel_device):
    with pytest.raises(ValueError, match=r"q has dtype torch\.float32"):
        LatentCase(PREFILL._replace(dtype=float32), [1], [1], kernel_device).run()
    with pytest.raises(TypeError, match="scale is a NoneType"):
        LatentCase(PREFILL, [1], [1], kernel_device).call(scale=None)


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def meta_call(form, requests, queries, keys, heads, size=576, page_size=64):
    """The arguments of a call whose requests are equally long. With `queries` of None, each has one and no q_indptr."""
    pages, q_indptr = -(-keys // page_size), queries and meta(requests + 1)
    q, cache = (meta(*rows, size, dtype=bfloat16) for rows in [(requests * (queries or 1), heads), (999, page_size)])
    csr, lengths = (meta(requests + 1), meta(requests * pages)), meta(requests)
    tables = {
        "csr": {"batch": Batch.paged(*csr, lengths, q_indptr)},
        "lens": {"batch": Batch.paged(*csr, q_indptr=q_indptr, kv_lens=lengths)},
        "table": {"batch": Batch.from_table(meta(requests, pages), lengths, q_indptr)},
        "slots": {"slots": meta(len(q), keys)},
    }
    return {"q": q, "cache": cache, "scale": 0.1, **tables[form]}


@pytest.fixture
def ways(monkeypatch):
    """Gives a call's schedule on an H100, and the kernels that it launches."""
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")
    chosen = []
    monkeypatch.setattr("fi_attention.mla.launch.schedule", lambda *x: chosen.append(schedule(*x)) or chosen[-1])

    def run(arguments):
        with fi_core.dry_run("h100") as specs:
            latent_attention(**arguments)
        return *chosen[-1], [spec.name for spec in specs]

    return run


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(("requests", "keys"), [(1, 8192), (16, 1024), (31, 4096), (1, 256)])
def test_small_batches_spread_over_the_card_with_no_planner(requests, keys, heads, ways):
    for form, queries in ("csr", None), ("lens", 1), ("table", None), ("slots", None):
        hopper, _, kernels = ways(meta_call(form, requests, queries, keys, heads))
        assert kernels == ["LatentAttention", "MergeLatent"]
        assert hopper.grid[0] == math.prod(hopper.partials_shape[:2]) == 132


@pytest.mark.parametrize(
    ("form", "requests", "heads", "is_split"),
    [
        ("table", 64, 128, True),
        ("slots", 64, 128, False),
        ("slots", 64, 16, True),
        ("slots", 70, 128, True),
        ("slots", 4096, 128, False),
    ],
)
def test_slots_are_not_split_when_they_fill_their_waves(form, requests, heads, is_split, ways):
    kernels = ways(meta_call(form, requests, None, 2048, heads))[2]
    assert kernels[kernels.index("LatentAttention") + 1 :] == ["MergeLatent"] * is_split


@pytest.mark.parametrize(
    ("requests", "heads", "is_planned"),
    [(32, 16, False), (66, 16, False), (67, 16, True), (33, 128, False), (34, 128, True)],
)
def test_long_requests_need_no_planner_while_each_can_be_halved(requests, heads, is_planned, ways):
    for form, queries in ("table", None), ("lens", 1):
        assert ("plan_pieces" in ways(meta_call(form, requests, queries, 4096, heads))[2]) == is_planned


@pytest.mark.parametrize("keys", [100, 8192])
def test_a_bundle_of_a_dry_run_serves_that_call(keys, monkeypatch):
    arguments = meta_call("table", 2, None, keys, 16)
    monkeypatch.setattr(builder, "import_failure", lambda module: None)
    with fi_core.dry_run("h100") as listed:
        latent_attention(**arguments)
    monkeypatch.setattr(builder, "import_failure", lambda module: "no compiler")
    monkeypatch.setattr(builder, "find", listed.__contains__)
    with fi_core.dry_run("h100") as launched:
        latent_attention(**arguments)
    assert launched == listed and listed[0].name == "LatentAttention"


def test_scratch_stays_under_128_mb(ways):
    for heads, size in itertools.product([1, 3, 16, 33, 64, 127, 128], [576, 320]):
        for batch in ("table", 1, 100_000), ("csr", 100_000, None), ("slots", 100_000, None), ("lens", 64, 1):
            for way in ways(meta_call(*batch, 200_000 if batch[1] < 100 else 2048, heads, size))[:2]:
                assert 4 * (math.prod(way.plan_shape) + math.prod(way.partials_shape)) < 128e6


def test_a_negative_scale_takes_the_general_kernel(ways):
    kernels = ways(meta_call("csr", 1, None, 64, 16) | {"scale": -0.1})[2]
    assert kernels == ["plan_pieces", "attend"]


PARTS_INPUTS = "q_nope q_pe ckv_cache kpe_cache"
DEFINITIONS = {
    "mla_paged_decode_h16_ckv512_kpe64_ps1": (
        meta_call("csr", 3, None, 9, 16, page_size=1),
        f"{PARTS_INPUTS} kv_indptr kv_indices",
    ),
    "mla_paged_decode_h32_ckv256_kpe64_ps64": (
        meta_call("csr", 3, None, 9, 32, 320) | {"causal": True},
        f"{PARTS_INPUTS} kv_indptr kv_indices kv_last_page_len",
    ),
    "mla_paged_prefill_causal_h16_ckv512_kpe64_ps1": (
        meta_call("csr", 3, 4, 9, 16, page_size=1) | {"causal": True},
        f"{PARTS_INPUTS} qo_indptr kv_indptr kv_indices",
    ),
    "mla_paged_prefill_noncausal_h16_ckv512_kpe64_ps64_lens": (
        meta_call("lens", 3, 4, 9, 16),
        f"{PARTS_INPUTS} qo_indptr kv_indptr kv_indices seq_lens",
    ),
    "mla_paged_decode_h16_ckv512_ps64_table": (
        meta_call("table", 3, None, 9, 16, 512),
        "q_nope ckv_cache block_table seq_lens",
    ),
    "dsa_sparse_attention_h16_ckv512_kpe64_topk2048_ps64": (
        meta_call("slots", 3, None, 2048, 16),
        f"{PARTS_INPUTS} sparse_indices",
    ),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_definitions_have_the_canonical_names_and_inputs(name):
    arguments, inputs = DEFINITIONS[name]
    definition = latent_attention.fi_trace(**arguments)
    assert (definition["name"], definition["op_type"]) == (name, f"{name[:3]}_paged")
    assert [*definition["inputs"], *definition["outputs"]] == [*inputs.split(), "sm_scale", "output", "lse"]


def test_the_definition_of_attention_keeps_kv_indices_with_kv_lens():
    batch, cache = meta_call("lens", 3, None, 9, 4)["batch"], meta(9, 64, 2, 64, dtype=bfloat16)
    definition = attention.fi_trace(q=meta(3, 4, 64, dtype=bfloat16), k=cache, v=cache, batch=batch)
    assert definition["name"] == "gqa_paged_decode_h4_kv2_d64_ps64_lens"
    assert list(definition["inputs"])[3:] == ["kv_indptr", "kv_indices", "seq_lens", "sm_scale"]


@pytest.mark.parametrize("config", [ONE_HEAD, PREFILL, latent_config("slots", 2, 4, 512, kv_dtype=E4M3)], ids=str)
def test_a_definitions_run_matches_pytorch(config):
    case = small_case(config, CPU)
    options = case.options(causal=True, out_scale=2.0)
    definition = fi_trace.fi_trace(latent_attention, q=case.q, cache=case.cache, batch=case.batch, **options)
    parts = (*case.q.tensor_split([512], -1), *case.cache.tensor_split([512], -1))
    inputs = dict(zip(PARTS_INPUTS.split(), parts, strict=True))
    inputs |= zip(["qo_indptr", "kv_indptr", "kv_indices", "", "seq_lens"], (case.batch or Batch())[1:], strict=True)
    inputs |= {"sparse_indices": case.slots, "sinks": case.sinks, "sm_scale": options["scale"]}
    namespace = {}
    exec(definition["reference"], namespace)
    case.expected(causal=True, out_scale=2.0).check(*namespace["run"](*map(inputs.get, definition["inputs"])))
