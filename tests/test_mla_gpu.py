"""`latent_attention` at serving sizes and in CUDA graphs."""

import random

import pytest
import torch

import fi_core
from attention_cases import EDGES, LAYOUTS, random_lengths, same_bits
from mla_cases import (
    CONFIGS,
    DECODE,
    FP8_DRAFTS,
    ONE_HEAD,
    PARTS,
    PREFILL,
    SMALL_DECODE,
    SMALL_PAGES,
    SMALL_SPARSE,
    SPARSE,
    WIDE_DECODE,
    LatentCase,
    small_case,
)

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
GENERAL_SCALE = -0.04  # which Hopper's kernel leaves to the general one


def patterns(config):
    """`(q_lens, kv_lens)` for each kind of batch: with and without the planner, whole and split."""
    draw, most_queries = random.Random(str(config)), max(2000 // config.group, 20)
    yield [min(length, most_queries) for length in EDGES[::-1]], EDGES
    yield [most_queries], [most_queries]
    yield [1], [8192]
    yield [1] * 16, [1024] * 16
    yield [1, 1, 9, 0, 1, 4], [3000, 5, 300, 700, 0, 4001]
    yield [1, 2] * 20, [7] * 20 + [5000] + [130] * 19
    yield random_lengths(draw, 5, most_queries), random_lengths(draw, 5, 2000)


def check_patterns(config, **options):
    for turn, (q_lens, kv_lens) in enumerate(patterns(config), CONFIGS.index(config)):
        views = {"parts": PARTS[turn % 3], "layout": LAYOUTS[turn % 2 * 2], "padding": (0, 3, 0, 70, 0)[turn % 5]}
        LatentCase.fitted(config, q_lens, kv_lens, CUDA, **views).check(causal=turn % 4 > 0, **options)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_values(config):
    check_patterns(config)


@pytest.mark.parametrize("config", CONFIGS[::2], ids=str)
def test_values_of_the_general_kernel(config):
    check_patterns(config, scale=GENERAL_SCALE, out_scale=1.5)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_the_hopper_kernel_serves_every_form(config):
    if fi_core.card_of(CUDA).arch != 90:
        pytest.skip("needs a Hopper GPU")
    with fi_core.record_specs() as specs:
        for parts in PARTS:
            small_case(config, CUDA, parts=parts).run()
    assert {spec.name for spec in specs} & {"LatentAttention", "attend"} == {"LatentAttention"}


@pytest.mark.parametrize(("config", "heads"), [(ONE_HEAD, 67), (ONE_HEAD, 127), (WIDE_DECODE, 64)], ids=str)
def test_head_counts_that_share_a_kernel(config, heads):
    LatentCase.fitted(config._replace(group=heads), [70, 1, 2], [70, 3000, 1], CUDA).check(causal=True)


@pytest.mark.parametrize("config", [DECODE, WIDE_DECODE, FP8_DRAFTS], ids=str)
@pytest.mark.parametrize("queries", [2, 4, 5])
def test_several_queries_for_each_request(config, queries):
    LatentCase(config, queries, [4000, 3, 0, 517, queries], CUDA).check(causal=True)


@pytest.mark.parametrize("requests", [31, 32, 33, 65, 66, 67])
def test_the_most_requests_that_need_no_planner(requests):
    LatentCase(PREFILL, 1, [9000, *range(requests - 1)], CUDA, padding=3).check(causal=True)


@pytest.mark.parametrize("requests", [47, 94, 95, 96])
def test_lanes_that_describe_several_requests(requests):
    """Some have no queries, and some two tiles of them."""
    q_lens, kv_lens = ([0, 5, 1, 0, 0, 1, 2] * 14)[:requests], random_lengths(random.Random(requests), requests, 900)
    LatentCase(PREFILL, q_lens, kv_lens, CUDA, padding=1).check(causal=True)
    LatentCase(SMALL_DECODE, 1, [length % 900 for length in kv_lens], CUDA).check()


@pytest.mark.parametrize("requests", [1, 2, 3, 5, 9, 17])
@pytest.mark.parametrize("config", [DECODE, WIDE_DECODE, SMALL_DECODE], ids=str)
def test_every_way_in_which_the_merge_shares_out_parts(config, requests):
    LatentCase(config, 1, [9000 // requests + 7 * turn for turn in range(requests)], CUDA).check()


@pytest.mark.parametrize("config", [DECODE, FP8_DRAFTS], ids=str)
def test_maxima_that_keep_moving(config):
    """Tiles are taken last to first, and each one's scores top those before by more than the softmax lets pass."""
    case = LatentCase(config, config.queries, [700] * 140, CUDA)
    case.q.abs_()
    ramp = torch.linspace(8, 0, 700, device=CUDA).repeat(140)[:, None, None]
    case.store(case.keys.float() + ramp)
    case.check()


@pytest.mark.parametrize("config", [DECODE, SMALL_DECODE, FP8_DRAFTS, SMALL_PAGES, SPARSE], ids=str)
def test_many_pieces_for_each_block(config):
    kv_lens = random_lengths(random.Random(0), 420, 400)
    kv_lens[400] = 600 if config is SPARSE else 20_000
    LatentCase.fitted(config, [1, 0, 10] * 140, kv_lens, CUDA).check(causal=True)


@pytest.mark.parametrize("config", [PREFILL, WIDE_DECODE], ids=str)
def test_a_long_prompt(config):
    LatentCase(config, 48_000 // config.group, [3000], CUDA).check(causal=True)


@pytest.mark.parametrize("queries", [1, 40, 64])
def test_the_top_2048(queries):
    LatentCase(SPARSE, 1, ([2048, 2000, 70] * 22)[:queries], CUDA, width=2048).check()


@pytest.mark.parametrize("config", [WIDE_DECODE, PREFILL, PREFILL.planned(), FP8_DRAFTS, SMALL_SPARSE], ids=str)
def test_same_bits_on_every_call(config):
    case = LatentCase.fitted(config, [6, 20, 1], [9000, 200, 900], CUDA)
    first, *others = [case.run(causal=True) for _ in range(10)]
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("config", [DECODE, PREFILL.planned()], ids=str)
def test_a_bad_page_in_one_split_spoils_only_its_request(config):
    case = LatentCase(config, 1, [9000, 200, 900], CUDA)
    case.batch.page_ids[100] = len(case.cache)
    case.check_fault("page_ids", [0])


@pytest.mark.parametrize("config", [DECODE, WIDE_DECODE, PREFILL, PREFILL.planned(), SPARSE], ids=str)
def test_one_graph_serves_any_lengths(config):
    def case_of(q_lens, kv_lens):
        sizes = {"room": 10_000 // config.page_size, "width": 8000, "padding": 100 - sum(q_lens)}
        return LatentCase.fitted(config, q_lens, kv_lens, CUDA, **sizes)

    case = case_of([5, 5, 5, 5], [5, 5, 5, 5])
    case.check(causal=True)
    graph, options = torch.cuda.CUDAGraph(), case.options(causal=True)
    with torch.cuda.graph(graph):
        results = case.call(return_lse=True, **options)
    for lengths in ([40, 1, 0, 9], [8000, 3, 70, 0]), ([0] * 4, [0] * 4), ([1, 1, 97, 1], [2000] * 4):
        later = case_of(*lengths)
        case.copy_data_from(later)
        case.copy_tables_from(later)
        graph.replay()
        later.expected(causal=True).check(*results)


@pytest.mark.parametrize(
    ("config", "scale"), [(DECODE, None), (PREFILL, GENERAL_SCALE), (ONE_HEAD, None), (SPARSE, None)], ids=str
)
def test_a_far_page(config, scale):
    if torch.cuda.get_device_properties(CUDA).total_memory < 40 << 30:
        pytest.skip("needs a GPU with 40 GiB of memory")
    case = LatentCase(config, 1, [100], CUDA)
    near, shift = case.run(scale=scale), 270_000 * 32 // config.page_size  # past 2^32 elements
    far = case.cache.new_empty(shift + len(case.cache), *case.cache.shape[1:])
    far[shift:], case.cache = case.cache, far
    if case.batch:
        case.batch.page_ids.add_(shift)
    else:
        case.slots.add_((case.slots >= 0) * shift * config.page_size)
    far = case.run(scale=scale)
    assert same_bits(near, far)


def test_a_hundred_thousand_queries_need_under_128_mb():
    case = LatentCase(SMALL_SPARSE, 1, [200, 0, 7, 130], CUDA)
    expected, repeats = case.expected(), 25_000
    case.q, case.slots = case.q.repeat(repeats, 1, 1), case.slots.repeat(repeats, 1)
    out, lse = case.q.new_empty(len(case.q), case.heads, case.v_size), case.q[..., 0].float()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case.call(out=out, lse=lse, **case.options())
    assert torch.cuda.max_memory_allocated() - before < 128e6
    expected.check(out[-4:], lse[-4:])
    assert (out.unflatten(0, (repeats, 4)) == out[-4:]).all()
