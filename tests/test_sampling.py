"""Which tokens the samplers draw, and how often."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fi_core import ops
from fi_core.testing import assert_matches
from sampling_cases import (
    INF,
    MEDIUM,
    NAN,
    SERVING,
    SMALL,
    awkward_rows,
    each_layout,
    each_width,
    fits,
    ignore_numpy_warnings,
    on_cpu_backend,
    packed,
    padded,
    sorted_filter,
    with_column_gaps,
)
from views import sixteen_bit

pytestmark = ignore_numpy_warnings

SEEDS = dict(seed=2**63 + 5, offset=2**40)
FROM_PROBS = [
    (ops.sampling_from_probs, {}),
    (ops.top_k_sampling_from_probs, dict(top_k=9)),
    (ops.top_p_sampling_from_probs, dict(top_p=0.6)),
    (ops.min_p_sampling_from_probs, dict(min_p=0.3)),
    (ops.top_k_top_p_sampling_from_probs, dict(top_k=9, top_p=0.6)),
]
FROM_LOGITS = [(ops.sampling_from_logits, {}), (ops.top_k_top_p_sampling_from_logits, dict(top_k=9, top_p=0.6))]


def draw_many(row, count, **options):
    return ops.sample(row.expand(count, -1), seed=1, **options)


def support(tokens):
    return tokens.unique().tolist()


def assert_backends_agree(logits, joint=False, allowed=None, **settings):
    """Each setting has a value for each row. The kernels must give the reference's tokens, which the oracle allows."""
    off = dict(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
    settings = {name: settings.get(name, [value] * len(logits)) for name, value in off.items()}
    options = {name: torch.tensor(values, device=logits.device) for name, values in settings.items()}
    options |= dict(joint=joint, mask=None if allowed is None else packed(allowed), return_logprobs=True, **SEEDS)
    tokens, logprobs = ops.sample(logits, **options)
    assert tokens.tolist() == on_cpu_backend(ops.sample, logits, **options)[0].tolist()

    logits = (logits if allowed is None else logits.where(allowed, -INF)).cpu().double().nan_to_num(-INF, INF, -INF)
    expected = []
    for row, token in enumerate(tokens.tolist()):
        own = {name: values[row] for name, values in settings.items()}
        assert sorted_filter(logits[row], joint=joint, **own)[token] > 0
        expected.append((logits[row] / (own["temperature"] if own["temperature"] > 0 else 1)).log_softmax(0)[token])
    assert_matches(logprobs, torch.stack(expected))


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(
    ("t", "k", "p", "min_p"),
    [(1.0, 1, 1.0, 0.0), (0.7, 20, 0.6, 0.0), (2.0, 30, 1.0, 0.5), (1.5, SMALL, 0.7, 0.1), (1.0, 9, 0.0, 0.0)],
)
def test_the_support_is_that_of_transformers_and_of_a_sort(t, k, p, min_p, joint, device):
    row = torch.randn(SMALL)
    filters = [TopKLogitsWarper(k), TopPLogitsWarper(p)]
    warped = row[None].double()
    for warper in TemperatureLogitsWarper(t), *filters[:: -1 if joint else 1], MinPLogitsWarper(min_p):
        warped = warper(None, warped)
    options = dict(temperature=t, top_k=k, top_p=p, min_p=min_p, joint=joint)
    drawn = support(draw_many(row.to(device), 1000, **options))
    assert drawn == support(warped[0].isfinite().nonzero()) == support(sorted_filter(row, **options).nonzero())


@pytest.mark.parametrize(
    "options",
    [{}, dict(top_k=20, top_p=0.8), dict(top_k=20, top_p=0.5, joint=True), dict(temperature=1.5, min_p=0.2)],
    ids=str,
)
def test_frequencies(options, device):
    row = (torch.randn(SMALL) * 2).round().to(device) / 2  # many ties
    probs = sorted_filter(row, **options)
    assert fits(draw_many(row, 8000, **options), probs)
    row[row.argmax()] += 0.4
    assert not fits(draw_many(row, 8000, **options), probs)


@pytest.mark.parametrize("options", [{}, dict(top_p=0.3), dict(top_k=40, top_p=0.7)], ids=str)
def test_frequencies_across_groups(options, device):
    """Groups of unequal weight, among which a small `top_p` rejects most first winners."""
    row = torch.full((768,), -INF, device=device)
    live = torch.cat([torch.arange(5), torch.arange(250, 300), torch.arange(740, 768)])
    row[live] = torch.randn(len(live)).to(device) / 2
    probs = sorted_filter(row, **options)
    assert fits(draw_many(row, 6000, **options), probs)
    biased = probs * torch.where(torch.arange(768) < 512, 1, 1.4)
    assert not fits(draw_many(row, 6000, **options), biased / biased.sum())


@pytest.mark.gpu
@each_layout
@pytest.mark.parametrize("k", [1000, 0])
def test_frequencies_over_long_lists(k, lay_out):
    (row,) = lay_out(torch.randn(1, MEDIUM).cuda() / 2)
    assert fits(draw_many(row, 200_000, top_k=k, top_p=0.4), sorted_filter(row, k, 0.4))


@pytest.mark.parametrize(("sampler", "settings"), FROM_PROBS)
def test_frequencies_from_probabilities_that_do_not_sum_to_1(sampler, settings, device):
    row = torch.randn(SMALL) / 2
    tokens = sampler((1e30 * row.exp()).to(device).expand(4000, -1), **settings, seed=1)
    assert tokens.dtype == torch.int32 and fits(tokens, sorted_filter(row, **settings))


def test_frequencies_from_logits_alone(device):
    row = torch.randn(SMALL) / 2
    assert fits(ops.sampling_from_logits(row.to(device).expand(4000, -1), seed=1), row.double().softmax(0))


def test_a_tie_at_the_cut_goes_to_the_lower_index(device):
    probs = padded([[0.4, 0.3, 0.3], [4 / 7, 3 / 7]], device, 0)
    assert fits(ops.top_k_sampling_from_probs(probs[0].expand(5000, -1), 2, seed=0), probs[1].cpu())


@pytest.mark.parametrize(
    ("probs", "k", "p", "order", "expected"),
    [
        ((0.2, 0.4, 0.2, 0.2), 3, 1.0, "top_k_first", [0, 1, 2]),
        ((0.4, 0.25, 0.25, 0.1), 4, 0.5, "top_k_first", [0, 1, 2]),
        ((0.4, 0.35, 0.25), 2, 0.45, "top_k_first", [0]),
        ((0.4, 0.35, 0.25), 2, 0.45, "joint", [0, 1]),
        ((0.1, 0.45, 0.45), 2**70, 0.0, "joint", [1, 2]),
        ((0.375, 0.25, 0.375), -(2**70), 0.75, "joint", [0, 2]),  # reaching p exactly ends the nucleus
    ],
)
def test_support(probs, k, p, order, expected, any_device):
    rows = padded([probs] * 12, any_device, 0)
    assert support(ops.top_k_top_p_sampling_from_probs(rows, k, p, None, order, seed=1)) == expected


def test_min_p_keeps_a_tie_with_its_bound(any_device):
    rows = padded([[0.1875, 0.375, 0.187, 0.1875]] * 12, any_device, 0)
    assert support(ops.min_p_sampling_from_probs(rows, 0.5, seed=1)) == [0, 1, 3]


@each_layout
@each_width
@pytest.mark.parametrize("joint", [False, True])
def test_kernel_and_reference_agree_on_every_kind_of_row(joint, width, lay_out, kernel_device):
    rows, k, p = zip(*awkward_rows(width), strict=True)
    assert_backends_agree(lay_out(torch.stack(rows).to(kernel_device)), joint, top_k=k, top_p=p)


@each_layout
@each_width
def test_kernel_and_reference_agree_on_probabilities(width, lay_out, kernel_device):
    rows, k, p = zip(*awkward_rows(width), strict=True)
    probs = torch.stack(rows).nan_to_num(-INF, INF, -INF).softmax(1)
    probs[::3] *= 1e-34
    probs[1::3] *= 1e38
    probs[:, 5::7] *= -1
    arguments = lay_out(probs.to(kernel_device)), *(torch.tensor(x, device=kernel_device) for x in (k, p))
    tokens = ops.top_k_top_p_sampling_from_probs(*arguments, **SEEDS).cpu()
    assert torch.equal(tokens, on_cpu_backend(ops.top_k_top_p_sampling_from_probs, *arguments, **SEEDS))
    assert (probs.gather(1, tokens.long()[:, None]) > 0).all()


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 2e-12, 1e12, 1e30])
def test_the_scale_of_probabilities_does_not_change_a_nucleus(scale, kernel_device):
    probs = padded([[0.3, 0.25, 0.2, 0.15, 0.1]] * 24, kernel_device, 0)
    expected = ops.top_p_sampling_from_probs(probs, 0.7, seed=1)
    assert torch.equal(ops.top_p_sampling_from_probs(probs * scale, 0.7, seed=1), expected)
    assert support(expected) == [0, 1, 2]


@each_layout
@each_width
def test_each_row_has_its_own_settings_and_mask(width, lay_out, kernel_device):
    cases = [  # temperature, top_k, top_p, min_p, and the share of tokens that the mask allows
        (0.0, 50, 0.9, 0.1, 0.5),
        (-1.0, 0, 1.0, 0.0, 1.0),
        (NAN, 0, 0.5, 0.0, 0.1),
        (1e-30, 0, 1.0, 0.0, 0.5),
        (0.7, 8, 0.9, 0.0, 0.5),
        (0.7, 500, 0.8, 0.05, 10 / width),
        (1.0, 0, 1.0, 0.3, 0.9),
        (2.0, 0, 0.2, 0.01, 0.5),
        (2.0, 100, 2.0, 7.0, 1.0),
        (1e4, 0, -1.0, -1.0, 0.5),
        (1e4, 2000, 1.0, 0.0, 0.9),
    ]
    t, k, p, min_p, shares = zip(*cases, strict=True)
    logits = (4 * torch.randn(len(cases), width)).round().div(2).to(kernel_device, sixteen_bit(kernel_device))
    allowed = (torch.rand(logits.shape) < torch.tensor(shares)[:, None]).to(kernel_device)
    assert_backends_agree(lay_out(logits), False, allowed, temperature=t, top_k=k, top_p=p, min_p=min_p)


@pytest.mark.parametrize("vocabulary", [1, 49_155, 262_144])
def test_vocabularies_in_16_bits(vocabulary, kernel_device):
    logits = 3 * torch.randn(3, vocabulary, dtype=sixteen_bit(kernel_device), device=kernel_device)
    logits[0, -1] = 60_000
    rows = 3 if logits.is_cuda else 1  # the interpreter is slow
    assert_backends_agree(logits[:rows], top_k=[5, 20, 100][:rows], top_p=[0.9, 0.9, 0.95][:rows])


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "p"), [(50, 0.9), (1000, 0.95), (20_000, 0.9), (0, 0.9)])
def test_a_serving_batch(k, p):
    logits = (3 * torch.randn(32, SERVING, device="cuda")).bfloat16().float()
    options = dict(top_k=k, top_p=p, seed=1)
    tokens = ops.sample(logits, **options)
    assert torch.equal(tokens.cpu(), on_cpu_backend(ops.sample, logits, **options))
    for rows in logits, with_column_gaps(logits):
        assert all(torch.equal(ops.sample(rows, **options), tokens) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2])
def test_more_than_2_to_the_31_logits(step):
    logits = torch.zeros(2**31 // (step * SERVING) + 4, step * SERVING, device="cuda")[:, ::step]
    expected = torch.randint(SERVING, (len(logits),), device="cuda")
    logits.scatter_(1, expected[:, None], 50.0)
    assert torch.equal(ops.sample(logits, top_k=1, seed=1).long(), expected)


@pytest.mark.parametrize("options", [dict(top_k=2, top_p=0.9), dict(top_p=0.9, min_p=0.5, joint=True)], ids=str)
def test_logits_with_nan_or_infinities(options, any_device):
    rows = [[NAN] * SMALL, [-INF], [NAN, -INF, -3e38], [-3e38, 3e38], *[[1e38, NAN, INF, INF]] * 8]
    tokens, logprobs = ops.sample(padded(rows, any_device), **options, seed=1, return_logprobs=True)
    assert (tokens[:4].tolist(), support(tokens[4:])) == ([0, 0, 2, 1], [2, 3])
    assert_matches(logprobs, torch.tensor([NAN, NAN, 0, 0, *[-math.log(2)] * 8]))


def test_greedy_rows_take_the_first_allowed_maximum(any_device):
    logits = padded([[1, 5, 5, NAN], [1, 5, 5], [1, 5, 5], [0, INF, INF]], any_device)
    mask = torch.tensor([[-1, -1], [0b101, 0], [0, -1], [-1, 0]], dtype=torch.int32, device=any_device)
    tokens, logprobs = ops.sample(logits, temperature=0, min_p=1, mask=mask, return_logprobs=True)
    assert tokens.tolist() == [1, 2, 0, 1]
    assert_matches(logprobs, -torch.tensor([2 + math.exp(-4), 1 + math.exp(-4), NAN, 2]).log())


@pytest.mark.parametrize(("sampler", "settings"), FROM_PROBS)
def test_a_row_of_nan_is_flagged_and_leaves_the_others_alone(sampler, settings, any_device):
    probs = torch.randn(5, SMALL, device=any_device).softmax(1)
    expected, valid = sampler(probs, **settings, check_nan=True, seed=1, return_valid=True)
    assert valid.dtype == torch.bool and valid.all()
    probs[1], probs[3], probs[4, 7] = NAN, 0, INF
    expected[1], expected[3], expected[4] = 0, 0, 7
    tokens, valid = sampler(probs, **settings, seed=1, return_valid=True)
    assert torch.equal(tokens, expected) and valid.tolist() == [True, False, True, False, True]
    with pytest.raises(ValueError, match="probs has NaN in row 1"):
        sampler(probs, **settings, check_nan=True)


@pytest.mark.parametrize(("sampler", "settings"), FROM_LOGITS)
def test_a_row_of_nan_logits_gives_token_0_and_leaves_the_others_alone(sampler, settings, any_device):
    logits = torch.randn(4, SMALL, device=any_device)
    expected = sampler(logits, **settings, seed=1)
    logits[1], expected[1] = NAN, 0
    tokens = sampler(logits, **settings, seed=1)
    assert torch.equal(tokens, expected)
    with pytest.raises(ValueError, match="logits has NaN in row 1"):
        sampler(logits, **settings, check_nan=True)


@pytest.mark.parametrize(("sampler", "settings"), FROM_PROBS + FROM_LOGITS)
def test_each_sampler_follows_a_rows_own_seed(sampler, settings, device):
    flat = torch.full((4, SMALL), 1 / SMALL, device=device)

    def draws(*seeds):
        seed = torch.tensor(seeds, device=device)
        return torch.stack([sampler(flat, **settings, seed=seed, offset=offset) for offset in range(12)], 1).tolist()

    first, changed, reordered = draws(1, 2, 3, 4), draws(1, 5, 6, 7), draws(4, 3, 2, 1)
    assert len(set(map(tuple, first))) == 4
    assert [a == b for a, b in zip(first, changed, strict=True)] == [True, False, False, False]
    assert reordered == first[::-1]


def test_check_nan_names_logits(device):
    with pytest.raises(ValueError, match="logits has NaN in row 1"):
        ops.sampling_from_logits(padded([[0], [0, NAN]], device), check_nan=True)
