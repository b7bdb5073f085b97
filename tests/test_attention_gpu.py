"""`attention` at serving sizes, in CUDA graphs and on streams."""

import math
import random

import pytest
import torch

import fi_core
from attention_cases import (
    DECODE,
    DECODE_CONFIGS,
    DECODE_VARIANTS,
    EDGES,
    HOPPER_CONFIGS,
    HOPPER_VARIANTS,
    LAYOUTS,
    PREFILL,
    PREFILL_CONFIGS,
    RAGGED,
    SMALL_PAGES,
    TABLE_DECODE,
    TABLE_PREFILL,
    VARIANTS,
    Case,
    one_wave_case,
    planned,
    random_lengths,
    same_bits,
    skewed_case,
    variants,
)
from fi_attention import Mask, attention

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
SOFT_CAPS, BLOCKS = (3.0, 50.0, 0.5), (4, 32, 3, 256, 1000)


def prefill_patterns(seed):
    """`(q_lens, kv_lens)` for each kind of batch."""
    draw = random.Random(seed)
    yield EDGES, EDGES
    yield EDGES, EDGES[::-1]
    yield [1500], [1500]
    yield [70], [30_000]
    yield [1, 1, 300, 0, 1, 40], [9000, 5, 300, 700, 0, 12_000]
    for count in 2, 5, 17:
        yield [*random_lengths(draw, count, 600), 40 * count], random_lengths(draw, count + 1, 5000)


def decode_patterns(seed):
    draw = random.Random(seed)
    yield EDGES
    yield [1]
    yield [40_000]
    yield [0] * 16
    yield [1024] * 32
    yield [7] * 20 + [30_000] + [130] * 20
    for count in 2, 9, 150:
        yield random_lengths(draw, count, 4000)


@pytest.mark.parametrize("config", DECODE_CONFIGS, ids=str)
def test_decode(config):
    for turn, kv_lens in enumerate(decode_patterns(str(config)), DECODE_CONFIGS.index(config)):
        case = Case(config, 1, kv_lens, CUDA, kv_heads=(1, 2, 3, 8)[turn % 4], layout=LAYOUTS[turn % 3])
        case.check(causal=turn % 2 == 0)


@pytest.mark.parametrize("config", PREFILL_CONFIGS, ids=str)
def test_prefill(config):
    for turn, lengths in enumerate(prefill_patterns(str(config)), PREFILL_CONFIGS.index(config)):
        options = {"kv_heads": (1, 2, 3, 4)[turn % 4], "padding": (0, 3, 0, 200, 0)[turn % 5]}
        case = Case(config, *lengths, CUDA, layout=LAYOUTS[turn % 3], **options)
        case.check(causal=True)
        case.check(causal=False, scale=0.05, out_scale=1.5)


@pytest.mark.parametrize("config", [*VARIANTS, DECODE, TABLE_DECODE, PREFILL, RAGGED, SMALL_PAGES], ids=str)
def test_options(config):
    seed = str(config)
    draw = random.Random(seed)
    for lengths in prefill_patterns(seed) if config.q_indptr else ((None, x) for x in decode_patterns(seed)):
        # Without a window, the configs that have no option are tested above.
        window = draw.choice([0, 15, 128, 333, 4095, *[None] * (5 * (config in VARIANTS))])
        options = {"window": window, "block": draw.choice(BLOCKS), "soft_cap": draw.choice(SOFT_CAPS)}
        options |= {"kv_heads": draw.randint(1, 4), "padding": draw.choice([0, 3, 200]), "layout": draw.choice(LAYOUTS)}
        Case.fitted(config, *lengths, CUDA, **options).check(causal=draw.random() < 0.5, out_scale=1.5)


@pytest.mark.parametrize("q_len", [2, 4, 16, 17, 300])
def test_several_queries_for_each_request(q_len):
    case = Case(DECODE, q_len, [20_000, 3, 0, 517, q_len], CUDA)
    case.check(causal=True)
    case.check(causal=False)


@pytest.mark.parametrize("config", [PREFILL, TABLE_PREFILL, RAGGED], ids=str)
def test_decoding_through_q_indptr(config):
    for kv_lens in decode_patterns(str(config)):
        Case(config, [(1, 2, 0)[request % 3] for request in range(len(kv_lens))], kv_lens, CUDA).check(causal=True)


@pytest.mark.parametrize(
    ("config", "most_queries"),
    [(DECODE, 1), (TABLE_DECODE, 1), (PREFILL, 2), (PREFILL, 50), (RAGGED, 50), (SMALL_PAGES, 50)],
    ids=str,
)
def test_over_a_thousand_requests(config, most_queries):
    draw = random.Random(0)
    kv_lens = random_lengths(draw, 1100, 300)
    kv_lens[1050] = 40_000
    q_lens = [draw.randint(0, most_queries) for _ in kv_lens] if config.q_indptr else 1
    Case(config, q_lens, kv_lens, CUDA).check(causal=True)


@pytest.mark.parametrize(
    ("config", "q_len", "kv_heads"), [(DECODE, 1, 500), (PREFILL, 40, 150), (RAGGED, 40, 11)], ids=str
)
def test_many_kv_heads(config, q_len, kv_heads):
    Case(config, q_len, [700, 33], CUDA, kv_heads=kv_heads).check(causal=True)


@pytest.mark.parametrize("q_len", [1, 300])
@pytest.mark.parametrize("axis", [0, 1])
def test_expanded_inputs(q_len, axis):
    def expanded(*shape):
        return torch.randn(shape, dtype=torch.float16, device=CUDA).narrow(axis, 0, 1).expand(shape)

    q, k, v = expanded(q_len, 8, 128), expanded(700, 2, 128), expanded(700, 2, 128)
    packed = attention(q.contiguous(), k.contiguous(), v.contiguous(), causal=True, return_lse=True)
    assert all(map(torch.equal, attention(q, k, v, causal=True, return_lse=True), packed))


@pytest.mark.parametrize("requests", [30, 31, 32])
def test_the_most_requests_that_need_no_planner(requests):
    one_wave_case(PREFILL, CUDA, requests).check(causal=True)


@pytest.mark.parametrize("config", [*HOPPER_VARIANTS, *planned(HOPPER_VARIANTS)], ids=str)
def test_options_over_split_keys_and_padding(config):
    one_wave_case(config, CUDA, window=9000).check(causal=True)


@pytest.mark.parametrize("config", [DECODE, PREFILL, RAGGED, SMALL_PAGES], ids=str)
def test_same_bits_on_every_call(config):
    case = skewed_case(config, CUDA, kv_heads=4)
    first, *others = [attention(case.q, case.k, case.v, case.batch, causal=True, return_lse=True) for _ in range(30)]
    case.expected(causal=True).check(*first)
    assert all(torch.equal(out, first[0]) and torch.equal(lse, first[1]) for out, lse in others)


@pytest.mark.parametrize("config", VARIANTS, ids=str)
def test_options_give_the_same_bits_on_every_call(config):
    case = skewed_case(config, CUDA, window=9000)
    first, *others = [case.run(causal=True) for _ in range(8)]
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("config", [DECODE, PREFILL, SMALL_PAGES, *planned([PREFILL, SMALL_PAGES])], ids=str)
@pytest.mark.parametrize("make_case", [skewed_case, one_wave_case])
def test_a_bad_page_in_one_split_spoils_only_its_request(config, make_case):
    case = make_case(config, CUDA)
    case.batch.page_ids[15_000 // config.page_size] = len(case.k)
    case.check_fault("page_ids", [0])


def attention_kernel_of(case, **options):
    """A Hopper kernel that refuses a view is listed too, before the kernel that takes its place."""
    with fi_core.record_specs() as specs:
        case.check(**options)
    return [spec.name for spec in specs if spec.name in ("DecodeAttention", "PrefillAttention", "attend")][-1]


@pytest.fixture
def hopper():
    if fi_core.card_of(CUDA).arch != 90:
        pytest.skip("needs a Hopper GPU")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("config", PREFILL_CONFIGS, ids=str)
def test_the_hopper_kernel_serves_its_shapes(config):
    for layout in LAYOUTS:
        case = Case(config, [200, 90], [200, 400], CUDA, layout=layout)
        assert attention_kernel_of(case, causal=True) == ("PrefillAttention" if config in HOPPER_CONFIGS else "attend")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("config", DECODE_VARIANTS + HOPPER_VARIANTS, ids=str)
def test_no_option_leaves_the_hopper_kernels(config):
    case = Case.fitted(config, [200, 90], [200, 400], CUDA, window=100)
    assert attention_kernel_of(case) == ("DecodeAttention" if config in DECODE_VARIANTS else "PrefillAttention")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("config", "q_len", "layout", "scale", "kernel"),
    [
        (DECODE, 1, "gaps", None, "DecodeAttention"),
        (DECODE, 4, "gaps", -0.1, "DecodeAttention"),
        (DECODE, 5, "gaps", None, "PrefillAttention"),
        (DECODE, 1, "misaligned", None, "attend"),
        (PREFILL, 1, "gaps", None, "PrefillAttention"),
        (PREFILL, 99, "misaligned", None, "attend"),
        (PREFILL, 99, "gaps", -0.1, "attend"),
        (PREFILL, 99, "gaps", 0.0, "attend"),
    ],
    ids=str,
)
def test_each_call_gets_the_kernel_that_can_serve_it(config, q_len, layout, scale, kernel):
    case = Case(config, q_len, [200, 4000], CUDA, layout=layout)
    assert attention_kernel_of(case, scale=scale) == kernel


@pytest.mark.parametrize("blocks", [1, 2, 16, 17, 18, 34, 35, 132])
def test_a_request_spread_over_any_number_of_blocks(blocks):
    """Decoding gives a block 128 keys or more, and merges blocks in teams of 17."""
    Case(DECODE, 1, [128 * blocks], CUDA, kv_heads=1).check()
    Case(DECODE, 1, [700, 128 * blocks, 700], CUDA, kv_heads=1).check()


@pytest.mark.parametrize("config", [DECODE, PREFILL], ids=str)
def test_calls_on_several_streams_overlap_safely(config):
    """Their blocks compete for the SMs, so some blocks of a call start long after others."""
    cases = [skewed_case(config, CUDA, kv_heads=kv_heads) for kv_heads in (1, 2, 8)]
    alone = [attention(case.q, case.k, case.v, case.batch, return_lse=True) for case in cases]
    streams, results = [torch.cuda.Stream() for _ in cases], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # lets the host queue everything first
    for _ in range(40):
        for case, stream, (expected, _) in zip(cases, streams, alone, strict=True):
            with torch.cuda.stream(stream):
                results.append((attention(case.q, case.k, case.v, case.batch, return_lse=True)[0], expected))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in results)


@pytest.mark.parametrize(
    "config", [DECODE, TABLE_DECODE, PREFILL, TABLE_PREFILL, RAGGED, SMALL_PAGES, *variants(lambda c: c.lse)], ids=str
)
def test_one_graph_serves_any_lengths_masks_sinks_and_device_scales(config):
    def case_of(q_lens, kv_lens):
        options = {"room": 30_000 // (config.page_size or 1), "window": 1500 if config.sinks else None}
        return Case.fitted(config, q_lens, kv_lens, CUDA, padding=600 - sum(q_lens), **options)

    case = case_of([5, 5, 5, 5], [5, 5, 5, 5])
    case.check(causal=True)
    graph, options = torch.cuda.CUDAGraph(), case.options(causal=True)
    with torch.cuda.graph(graph):
        results = attention(case.q, case.k, case.v, case.batch, return_lse=True, **options)
    for *lengths, scale in [
        ([40, 1, 0, 9], [25_000, 3, 70, 0], 0.05),
        ([150, 150, 150, 150], [150, 2000, 151, 7], -0.1),
        ([0, 0, 0, 0], [0, 0, 0, 0], 1.0),
        ([1, 1, 597, 1], [6000, 6000, 6000, 6000], 0.125),
    ]:
        later, scales = case_of(*lengths), {}
        case.copy_data_from(later)
        case.copy_tables_from(later)
        if config.device_scales:
            scales = {"scale": scale, "out_scale": 1 + scale}
            case.scales.copy_(torch.tensor([*scales.values()]))
        graph.replay()
        later.expected(causal=True, **scales).check(*results)


@pytest.mark.parametrize("config", [DECODE, PREFILL, *VARIANTS[::4], *variants(lambda c: c.v_size)], ids=str)
def test_a_large_batch_needs_under_64_mb(config):
    """A gathered or widened copy of the cache would take more, as would a mask with a byte for each bit."""
    lengths = ([2100] * 16, [2100] * 15 + [40_000]) if config.q_indptr else (None, [30] * 2000 + [40_000])
    case = Case.fitted(config, *lengths, CUDA, kv_heads=max(8 * 128 // max(config.size, config.group * 32), 1))
    out = case.q.new_empty((*case.q.shape[:2], case.v_size), dtype=case.out_dtype)
    lse = case.q.new_empty(case.q.shape[:2], dtype=torch.float32) if config.lse else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(case.q, case.k, case.v, case.batch, out=out, lse=lse, **case.options())
    assert torch.cuda.max_memory_allocated() - before < 64e6


@pytest.mark.parametrize("config", variants(lambda c: c.mask == "packed"), ids=str)
def test_masks_that_start_past_32_bits(config):
    case, start = skewed_case(config, CUDA), (2**31 if config.index is torch.int64 else 2**29) + 1
    bits = case.mask.bits.new_empty(start + len(case.mask.bits))
    bits[start:] = case.mask.bits
    case.mask = Mask.packed(bits, case.mask.indptr + start)
    case.check()


@pytest.mark.parametrize("config", variants(lambda c: c.mask == "packed" and c.q_indptr), ids=str)
def test_one_requests_mask_longer_than_31_bits(config):
    """Only the last rows are checked. With no causal rule, the rows before them change nothing."""
    earlier, kv_len = 16_400, 131_101
    case = Case(config, [40], [kv_len], CUDA, kv_heads=1)
    expected, (start, end) = case.expected(), case.mask.indptr.tolist()
    case.q = torch.cat([case.q.new_zeros(earlier, *case.q.shape[1:]), case.q])
    case.batch.q_indptr[1] += earlier
    bits = torch.cat([case.mask.bits.new_zeros(earlier * kv_len // 8), case.mask.bits[start:end]])
    case.mask = Mask.packed(bits, case.mask.indptr.new_tensor([0, len(bits)]))
    expected.check(*(result[earlier:] for result in case.run()))


def spread(tensor):
    """A copy whose first axis is so widely spaced that its last entries lie past 2^32 elements."""
    if torch.cuda.get_device_properties(tensor.device).total_memory < 40 << 30:
        pytest.skip("needs a GPU with 40 GiB of memory")
    dense = tensor.contiguous()
    stride = int(2**32 * 1.05) // len(dense) // 1024 * 1024
    return torch.empty_strided(dense.shape, (stride, *dense.stride()[1:]), dtype=dense.dtype, device=CUDA).copy_(dense)


@pytest.mark.parametrize("config", [DECODE, PREFILL, RAGGED, SMALL_PAGES], ids=str)
@pytest.mark.parametrize("far", ["k and v", "q and out"])
def test_offsets_past_32_bits(config, far):
    case = Case(config, 30 if config.q_indptr else 1, [100] * 39 + [5000], CUDA)
    q, k, v, out = case.q, case.k, case.v, torch.full_like(case.q, math.nan)
    if far == "k and v":
        k, v = spread(torch.stack([k, v], 1)).unbind(1)
    else:
        q, out = spread(torch.stack([q, out], 1)).unbind(1)
    case.expected(causal=True).check(*attention(q, k, v, case.batch, causal=True, out=out, return_lse=True))


def test_calls_on_two_streams_share_no_scratch():
    cases = [skewed_case(config, CUDA) for config in (DECODE, PREFILL, DECODE, PREFILL)]
    streams, results = [torch.cuda.Stream() for _ in cases], []
    torch.cuda.synchronize()
    for _ in range(5):
        for case, stream in zip(cases, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(attention(case.q, case.k, case.v, case.batch, return_lse=True))
    torch.cuda.synchronize()
    for case, result in zip(cases, results[-len(cases) :], strict=True):
        case.expected().check(*result)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("config", [DECODE, PREFILL], ids=str)
def test_not_the_current_device(config):
    Case(config, 50 if config.q_indptr else 1, [3000, 9], torch.device("cuda", 1)).check()
    assert torch.cuda.current_device() == 0
