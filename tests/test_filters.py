import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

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
    ignore_numpy_warnings,
    padded,
    sorted_filter,
)
from views import sixteen_bit

pytestmark = ignore_numpy_warnings


def awkward_batch(width):
    rows, k, p = zip(*awkward_rows(width), strict=True)
    return torch.stack(rows), torch.tensor(k), torch.tensor(p)


def without_nan(logits):
    return logits.nan_to_num(-INF, INF, -INF)


def sorted_mask(logits, ks):
    logits = without_nan(logits.cpu())
    ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(1)
    return logits.where((ranks < ks[:, None]) | (ks[:, None] <= 0), -INF)


def assert_renormalised(out, probs, kept):
    assert torch.equal(out.cpu() > 0, kept)
    weights = probs.cpu().double() * kept
    assert_matches(out, weights / weights.sum(1, keepdim=True))


def assert_nucleus(out, probs, ps):
    """Sums in fp32 may move the edge of the nucleus by their rounding, and no further."""
    kept, logits = out.cpu() > 0, probs.cpu().double().log()
    for row, p in enumerate(ps.tolist()):
        least, most = (sorted_filter(logits[row], top_p=p + margin * (p < 1)) > 0 for margin in (-1e-5, 1e-5))
        assert (least <= kept[row]).all() and (kept[row] <= most).all()
        assert torch.equal(kept[row], logits[row] >= logits[row][kept[row]].min())
    assert out.dtype == torch.float32
    assert_renormalised(out, probs, kept)


@pytest.mark.parametrize(("k", "p"), [(1, 0.0), (50, 0.9), (700, 0.3), (MEDIUM, 1.0)])
def test_filters_keep_what_transformers_keeps(k, p, device):
    logits = 3 * torch.randn(4, MEDIUM)
    probs = logits.softmax(1).to(device)
    top_k, top_p = TopKLogitsWarper(k)(None, logits), TopPLogitsWarper(p)(None, logits.double())
    ks, ps = torch.full((4,), k, device=device), torch.full((4,), p, device=device)
    assert torch.equal(ops.top_k_mask_logits(logits.to(device), ks).cpu(), top_k)
    assert_renormalised(ops.top_k_renorm_probs(probs, ks), probs, top_k.isfinite())
    assert_renormalised(ops.top_p_renorm_probs(probs, ps), probs, top_p.isfinite())


@each_layout
@each_width
def test_top_k_mask_of_every_kind_of_row(width, lay_out, any_device):
    logits, ks, _ = awkward_batch(width)
    out = ops.top_k_mask_logits(lay_out(logits.to(any_device)), ks.to(any_device))
    assert torch.equal(out.cpu().view(torch.int32), sorted_mask(logits, ks).view(torch.int32))


@each_layout
@each_width
def test_renormalising_every_kind_of_row(width, lay_out, any_device):
    logits, ks, ps = awkward_batch(width)
    probs = without_nan(logits).softmax(1)
    probs[::3] *= 1e20
    given = lay_out(probs.where(~logits.isnan(), NAN).to(any_device))
    assert_renormalised(ops.top_k_renorm_probs(given, ks.to(any_device)), probs, sorted_mask(probs, ks) > 0)
    rows = slice(0, None, 1 if given.is_cuda else 3)  # the interpreter is slow
    assert_nucleus(ops.top_p_renorm_probs(given[rows], ps[rows].to(any_device)), probs[rows], ps[rows])


@each_layout
@each_width
def test_softmax_of_every_kind_of_row(width, lay_out, any_device):
    logits, _, _ = awkward_batch(width)
    t = torch.linspace(0.1, 3, len(logits))
    out = ops.softmax(lay_out(logits.to(any_device)), t.to(any_device))
    assert_matches(out, (without_nan(logits).double() / t[:, None]).softmax(1))


@pytest.mark.parametrize("vocabulary", [1, 49_155, 262_144])
def test_vocabularies_in_16_bits(vocabulary, device):
    logits = 3 * torch.randn(2, vocabulary).to(device, torch.bfloat16)
    probs, ks = logits.softmax(1), torch.tensor([900, 900])
    masked, renormalised = ops.top_k_mask_logits(logits, 900), ops.top_k_renorm_probs(probs, 900)
    assert masked.dtype == renormalised.dtype == torch.bfloat16
    assert torch.equal(masked.cpu(), sorted_mask(logits, ks))
    assert_renormalised(renormalised, probs, sorted_mask(probs, ks) > 0)
    assert_nucleus(ops.top_p_renorm_probs(probs, 0.8), probs, torch.tensor([0.8, 0.8]))
    out = ops.softmax(logits)
    assert out.dtype == torch.float32
    assert_matches(out, logits.double().softmax(1))


@pytest.mark.parametrize("k", [2, 50, 0])
def test_gaps_between_rows(k, any_device):
    logits = torch.randn(2, 8).to(any_device, sixteen_bit(any_device))[:, :3]
    assert torch.equal(ops.top_k_mask_logits(logits, k).cpu(), sorted_mask(logits, torch.tensor([k, k])))


def test_keeping_all_does_not_change_the_dtype():
    probs = torch.full((2, 4), 0.25, dtype=torch.float16)
    assert ops.top_k_renorm_probs(probs, 0).dtype == torch.float16
    assert ops.top_p_renorm_probs(probs, 1.0).dtype == torch.float32


def test_ties_and_exact_sums(any_device):
    probs = padded([[0.25, 0.375, 0.375], [0.5, 0.25, 0.25]], any_device, 0)
    assert_matches(ops.top_p_renorm_probs(probs, 0.75), padded([[0, 0.5, 0.5], [0.5, 0.25, 0.25]], "cpu", 0))
    assert_matches(ops.top_k_renorm_probs(probs, 2), padded([[0, 0.5, 0.5], [2 / 3, 1 / 3]], "cpu", 0))


def test_rows_with_nan_or_infinities(any_device):
    rows = padded([[NAN] * SMALL, [], [NAN, 3, -1], [1e38, INF, NAN, INF]], any_device)
    shared = [0, 0.5, 0, 0.5]
    assert torch.equal(ops.top_k_mask_logits(rows, 3), without_nan(rows))
    for out in ops.top_k_renorm_probs(rows, 3), ops.top_p_renorm_probs(rows, 0.9), ops.softmax(rows, 0.01):
        assert_matches(out, padded([[], [], [0, 1], shared], "cpu", 0))
    for temperature in 0, -1.0:
        assert_matches(
            ops.softmax(rows, temperature), padded([[], [], [0, 0.5, 0.5], [1 / 3, 1 / 3, 0, 1 / 3]], "cpu", 0)
        )


@pytest.mark.parametrize(("p", "kept"), [(0.5, 1), (0.75, 2), (0.875, 3), (0.9375, 4), (0.94, 6)])
def test_a_nucleus_ends_exactly_where_its_sum_is_reached(p, kept, any_device):
    probs = padded([[0.5, 0.25, 0.125, 0.0625, 0.03125, 0.03125]], any_device, 0)
    assert ops.top_p_renorm_probs(probs, p).count_nonzero() == kept


def test_tiny_probabilities_add_up(any_device):
    probs = torch.cat([torch.ones(1), torch.linspace(1e-10, 4e-10, 20_000)[torch.randperm(20_000)]])
    is_dropped = ops.top_p_renorm_probs(probs[None].to(any_device), 1 - 2**-19)[0].cpu() == 0
    assert abs(probs[is_dropped].sum() - 2**-19) < 2**-21  # four steps of fp32 near 1


def test_no_rows(any_device):
    rows = torch.zeros(0, SMALL, device=any_device)
    for function in ops.softmax, ops.top_k_mask_logits, ops.top_k_renorm_probs, ops.top_p_renorm_probs:
        assert function(rows, 1).shape == rows.shape


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits():
    logits = torch.zeros(2**31 // SERVING + 4, SERVING, dtype=torch.bfloat16, device="cuda")
    expected = torch.randint(SERVING, (len(logits), 1), device="cuda")
    out = ops.top_k_mask_logits(logits.scatter_(1, expected, 50.0), 1)
    assert (out.gather(1, expected) == 50).all() and out.scatter_(1, expected, -INF).amax() == -INF


@pytest.mark.parametrize(
    ("function", "scores", "setting", "error", "message"),
    [
        (ops.softmax, torch.ones(8), None, ValueError, r"logits has shape \(8,\)"),
        (ops.softmax, torch.ones(2, 8), NAN, ValueError, "temperature is nan"),
        (ops.softmax, torch.ones(2, 8), torch.ones(3), ValueError, "temperature has 3 values, but needs 2 or 1"),
        (ops.top_k_mask_logits, torch.ones(2, 8), 2.0, TypeError, "top_k is a float"),
        (ops.top_k_renorm_probs, torch.ones(2, 0), 1, ValueError, "probs has shape .* at least one column"),
        (ops.top_p_renorm_probs, torch.ones(2, 8).double(), 0.5, ValueError, "probs has dtype torch.float64"),
        (ops.top_p_renorm_probs, torch.ones(2, 8), -0.1, ValueError, "top_p is -0.1"),
    ],
)
def test_bad_arguments(function, scores, setting, error, message):
    with pytest.raises(error, match=message):
        function(scores, setting)
