import math

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import fi_core
from fi_core.ops import top_k_top_p_sampling_from_logits as sample
from fi_core.ops.sampling.reference import kept_tokens, philox
from views import sixteen_bit, view_in_nans

# The interpreter's NumPy warns of the infinities and NaN that the kernels select away.
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")

ORDERS = ["top_k_first", "joint"]
SMALL, LARGE = 64, 12_000  # a flat row of LARGE tokens overflows the kernel's shortlist
INF, NAN = math.inf, math.nan


def sorted_filter(row, k, p, order="top_k_first"):
    """The probability of each token after both filters, by the definition and a stable sort."""
    values, tokens = row.double().cpu().nan_to_num(-INF, INF, -INF).sort(descending=True, stable=True)
    k = k if k > 0 else len(row)
    probs = values.softmax(0)[:k] if order == "joint" else values[:k].softmax(0)
    first_of_ties = torch.searchsorted(-values[:k], -values[:k])
    likelier = (probs.cumsum(0) - probs)[first_of_ties]
    probs = probs * ((likelier < p) | (first_of_ties == 0) | (p >= 1))
    return torch.zeros_like(values).index_put_((tokens[:k],), probs / probs.sum())


def padded(values, device, width=SMALL):
    return torch.tensor([[*row, *[-INF] * (width - len(row))] for row in values], device=device)


def draw_many(row, count, k, p, order="top_k_first", **options):
    """How often each token comes from `count` draws."""
    indices = torch.zeros(count, dtype=torch.int32, device=row.device)
    return sample(row[None], k, p, indices, order, **options).cpu().bincount(minlength=len(row))


def fits(counts, probs):
    """Pearson's chi-squared test at a level of 1 in 1000."""
    expected = counts.sum() * probs[probs > 0]
    statistic = ((counts[probs > 0] - expected).square() / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2)
    return not counts[probs == 0].any() and p_value > 1e-3


def on_cpu_backend(*arguments, **options):
    def move(value):
        return value.cpu() if isinstance(value, torch.Tensor) else value

    with fi_core.gpu.redirect(lambda _: None):
        return sample(*map(move, arguments), **{name: move(value) for name, value in options.items()})


def assert_backends_agree(logits, k, p, order="top_k_first"):
    """Draws from each row, with its own `k` and `p`, more often where it is cheap to."""
    device, repeats = logits.device, 8 if logits.is_cuda else 1
    rows = torch.arange(len(logits), device=device).repeat(repeats)
    ks, ps = torch.tensor(k, device=device), torch.tensor(p, device=device)
    arguments = logits, ks, ps, rows, order
    tokens = sample(*arguments, seed=2**63 + 5, offset=2**40).tolist()
    assert tokens == on_cpu_backend(*arguments, seed=2**63 + 5, offset=2**40).tolist()
    for row, values in enumerate(logits):
        assert sorted_filter(values, k[row], p[row], order)[tokens[row :: len(logits)]].gt(0).all()


def test_philox_gives_the_published_answer():
    """The last Philox 4x32-10 vector that Random123 ships, whose input is the digits of pi."""
    counter = torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344])
    words = philox(torch.tensor(0x299F31D0_A4093822), counter.unbind())
    assert words.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize(("k", "p"), [(1, 1.0), (50, 0.9), (50, 1.0), (700, 0.3), (1000, 0.95), (50, 0.0)])
def test_filters_keep_what_transformers_keeps(k, p):
    logits = 3 * torch.randn(8, 1000, dtype=torch.float64)
    top_k, top_p = TopKLogitsWarper(k), TopPLogitsWarper(p)
    columns = torch.full((8, 1), k), torch.full((8, 1), p)
    assert torch.equal(kept_tokens(logits, *columns, joint=False), top_p(None, top_k(None, logits)) > -INF)
    assert torch.equal(kept_tokens(logits, *columns, joint=True), top_k(None, top_p(None, logits)) > -INF)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("k", "p"), [(SMALL, 1.0), (20, 0.8), (0, 0.5)])
def test_frequencies(k, p, order, device):
    row = (torch.randn(SMALL) * 2).round().to(device) / 2  # many ties
    probs = sorted_filter(row, k, p, order)
    assert fits(draw_many(row, 20_000, k, p, order, seed=1), probs)
    row[row.argmax()] += 0.25
    assert not fits(draw_many(row, 20_000, k, p, order, seed=1), probs)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1000, 0])
def test_frequencies_over_long_lists(k):
    row = torch.randn(LARGE).cuda() / 2
    probs = sorted_filter(row, k, 0.7)
    assert fits(draw_many(row, 200_000, k, 0.7, seed=1), probs)


def test_a_tie_at_the_cut_goes_to_the_lower_index(device):
    (row,) = padded([[math.log(x) for x in (0.4, 0.3, 0.3)]], device)
    expected = torch.zeros(SMALL).index_put_((torch.arange(2),), torch.tensor([4 / 7, 3 / 7]))
    assert fits(draw_many(row, 5000, 2, 1.0, seed=0), expected)


@pytest.mark.parametrize(
    ("probs", "k", "p", "order", "support"),
    [
        ((0.2, 0.4, 0.2, 0.2), 3, 1.0, "top_k_first", [0, 1, 2]),
        ((0.4, 0.25, 0.25, 0.1), 4, 0.5, "top_k_first", [0, 1, 2]),
        ((0.4, 0.35, 0.25), 2, 0.45, "top_k_first", [0]),
        ((0.4, 0.35, 0.25), 2, 0.45, "joint", [0, 1]),
        ((0.1, 0.45, 0.45), 2**40, 0.0, "joint", [1, 2]),
    ],
)
def test_support(probs, k, p, order, support, any_device):
    (row,) = padded([list(map(math.log, probs))], any_device)
    assert draw_many(row, 12, k, p, order, seed=1).nonzero().flatten().tolist() == support


@pytest.mark.parametrize("order", ORDERS)
def test_kernel_and_reference_agree_on_every_kind_of_row(order, kernel_device):
    noise = torch.randn(LARGE)
    ramp = torch.linspace(-4, 4, LARGE)
    masked = torch.where(torch.rand(LARGE) < 0.001, noise, -INF)
    cases = [
        (3 * noise, 50, 0.9),
        (3 * noise, 1, 1.0),
        (3 * noise, 50, 0.0),
        (noise / 100, 1400, 0.6),
        (noise, 1500, 0.9),  # as many as there are groups
        (noise, 5000, 0.8),
        (noise, 0, 0.3),
        (noise, LARGE + 1, 1.0),
        (noise - 1e4, 40, 0.9),
        (noise * 1e-40, 3, 1.0),
        (noise * 1e37, 9, 0.9),
        (noise.round(), 300, 0.9),
        (noise.round(), 7000, 0.9),
        (noise.sign() * 0, 3, 0.5),  # zeros of both signs tie
        (noise.sign() * 0, 2048, 1.0),
        (ramp, 1200, 0.99),
        (-ramp, 64, 0.5),
        (masked, 50, 1.0),
        (masked, 0, 0.9),
        (masked.nan_to_num(neginf=NAN), 3, 0.9),
    ]
    rows, k, p = zip(*cases, strict=True)
    assert_backends_agree(view_in_nans(torch.stack(rows).to(kernel_device)), k, p, order)


@pytest.mark.parametrize(("vocabulary", "order"), [(1, "top_k_first"), (49_155, "joint"), (262_144, "top_k_first")])
def test_vocabularies_in_16_bits(vocabulary, order, kernel_device):
    logits = 3 * torch.randn(3, vocabulary, dtype=sixteen_bit(kernel_device), device=kernel_device)
    logits[0, -1] = 60_000
    assert_backends_agree(logits, [50, 50, 1000], [0.9, 0.9, 0.95], order)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "p"), [(50, 0.9), (1000, 0.95), (20_000, 0.9), (0, 0.9)])
def test_a_serving_batch(k, p):
    logits = (3 * torch.randn(32, 151_936, device="cuda")).bfloat16().float()
    tokens = sample(logits, k, p, seed=1)
    assert torch.equal(tokens.cpu(), on_cpu_backend(logits, k, p, seed=1))
    assert all(torch.equal(sample(logits, k, p, seed=1), tokens) for _ in range(20))


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits():
    logits = torch.zeros(2**31 // 151_936 + 4, 151_936, device="cuda")
    expected = torch.randint(151_936, (len(logits),), device="cuda")
    logits.scatter_(1, expected[:, None], 50.0)
    assert torch.equal(sample(logits, 1, 1.0, seed=1).long(), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("k", [2, 0])
def test_rows_with_nan_or_infinities(k, order, any_device):
    logits = padded([[NAN] * SMALL, [-INF], [NAN, -INF, -3e38], [1e38, NAN, INF, INF], [0, 99]], any_device)
    rows = torch.tensor([0, 1, 2, 4, *[3] * 8], dtype=torch.int32, device=any_device)
    tokens = sample(logits, k, 0.9, rows, order, seed=1).tolist()
    assert (tokens[:4], set(tokens[4:])) == ([0, 0, 2, 1], {2, 3})
    with pytest.raises(ValueError, match="logits has NaN in row 0"):
        sample(logits, k, 0.9, rows, order, check_nan=True)
    assert sample(logits[4:], k, 0.9, rows[:1], order, check_nan=True, seed=1).tolist() == [1]


def test_gaps_between_rows_and_between_columns(any_device):
    wide = torch.randn(2, 2 * SMALL + 1, device=any_device)
    rows = torch.tensor([0, 1], dtype=torch.int32, device=any_device)
    for logits, k in ((wide[:, :SMALL], 2), (wide[:, 1::2], 500)):
        assert torch.equal(sample(logits, k, 1.0, rows, seed=3), sample(logits.contiguous(), k, 1.0, rows, seed=3))


def test_settings_follow_the_draw_if_their_length_fits_and_else_the_row(any_device):
    logits = padded([[0, 0.1, 0], [0, 0, 0.1]], any_device)
    rows = torch.tensor([1, 0] * 5, device=any_device)
    p = torch.tensor(1.0, device=any_device)

    def tokens(k):
        drawn = sample(logits, torch.tensor(k, device=any_device), p, rows, seed=1)
        assert drawn.dtype == torch.int64
        return drawn.tolist()

    greedy, free = tokens([1]), tokens([3])
    assert greedy == [2, 1] * 5 and greedy[::2] != free[::2] and greedy[1::2] != free[1::2]
    assert tokens([1, 3]) == [(free if i % 2 == 0 else greedy)[i] for i in range(10)]
    assert tokens([1] * 5 + [3] * 5) == greedy[:5] + free[5:]


def test_a_row_follows_its_own_seed_and_offset(any_device):
    logits = torch.zeros(4, 2000, device=any_device)

    def tokens(seeds, offsets):
        seed, offset = (torch.tensor(x, device=any_device) for x in (seeds, offsets))
        return sample(logits, 0, 1.0, seed=seed, offset=offset).tolist()

    first = tokens([1, 2, 3, 3], [0, 0, 0, 2**32])
    assert len(set(first)) == 4
    assert tokens([3, 3, 2, 1], [2**32, 0, 0, 0]) == first[::-1]
    assert [a == b for a, b in zip(tokens([1, 5, 6, 7], [0] * 4), first, strict=True)] == [True, False, False, False]
    assert tokens([3], [0, 2**32, 2**32, 0]) == [first[2], first[3], first[3], first[2]]
    shared = tokens([-1], [7])
    assert len(set(shared)) == 4
    assert on_cpu_backend(logits, 0, 1.0, seed=2**64 - 1, offset=7).tolist() == shared


def test_generators_advance_and_repeat(device):
    logits = torch.zeros(32, SMALL, device=device)
    generator = torch.Generator(device)
    for options, reseed in ((dict(generator=generator), generator.manual_seed), ({}, torch.manual_seed)):
        reseed(5)
        first, second = sample(logits, 0, 1.0, **options), sample(logits, 0, 1.0, **options)
        reseed(5)
        assert torch.equal(sample(logits, 0, 1.0, **options), first)
        assert first.dtype == torch.int32 and len(first.unique()) > 1 and not torch.equal(first, second)


def test_a_compiled_call_draws_afresh(device):
    compiled = torch.compile(lambda x: sample(x, 0, 1.0, check_nan=True), fullgraph=True, backend="aot_eager")
    logits = torch.zeros(32, SMALL, device=device)
    assert not torch.equal(compiled(logits), compiled(logits))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    logits = torch.zeros(32, SMALL, device="cuda")
    sample(logits, 0, 1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sample(logits, 0, 1.0)
    graph.replay()
    first = tokens.clone()
    graph.replay()
    assert not torch.equal(tokens, first)


def test_nothing_to_draw(any_device):
    logits = torch.zeros(2, SMALL, device=any_device)
    assert sample(logits[:0], 5, 0.9).shape == (0,)
    assert sample(logits, 5, 0.9, torch.zeros(0, dtype=torch.int32, device=any_device)).shape == (0,)


@pytest.mark.parametrize("row", [-1, 2])
def test_kernel_gives_token_0_for_a_bad_index(row, kernel_device):
    rows = torch.tensor([1, row, 0], dtype=torch.int32, device=kernel_device)
    assert sample(padded([[0, 99], [0, 0, 99]], kernel_device), 5, 0.9, rows, seed=0).tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="sample: indices"):
        fi_core.check_errors(wait=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(logits=torch.zeros(8)), ValueError, r"logits has shape \(8,\)"),
        (dict(logits=torch.zeros(2, 0)), ValueError, "at least one column"),
        (dict(top_k=2.5), TypeError, "top_k is a float, but must be an int or a tensor"),
        (dict(top_k=torch.ones(2)), ValueError, "top_k has dtype torch.float32"),
        (dict(top_p=torch.ones(3)), ValueError, "top_p has 3 values, but needs 2 or 1"),
        (dict(top_p=1.5), ValueError, "top_p is 1.5"),
        (dict(top_p=NAN), ValueError, "top_p is nan"),
        (dict(top_p=None), TypeError, "top_p is a NoneType"),
        (dict(generator=3), TypeError, "generator is a int, but must be a torch.Generator"),
        (dict(indices=torch.tensor([0, 2])), ValueError, "indices holds 2"),
        (dict(indices=torch.tensor([0, 1, 0]), seed=torch.arange(2)), ValueError, "seed has 2 values"),
        (dict(filter_apply_order="top_p_first"), ValueError, "filter_apply_order is 'top_p_first'"),
        (dict(offset=2**64), ValueError, "offset is 18446744073709551616"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sample(**dict(logits=torch.zeros(2, 8), top_k=2, top_p=0.9) | change)
