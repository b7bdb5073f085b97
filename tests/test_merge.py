import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from fi_attention import merge_state, merge_state_in_place, merge_states
from fi_core.testing import assert_matches
from views import assert_margin_untouched, view_in_nans


def in_place(v, s):
    first = v[:, 0].clone(), s[:, 0].clone()
    assert merge_state_in_place(*first, v[:, 1], s[:, 1]) is None
    return first


FORMS = {
    "pair": lambda v, s: merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]),
    "in place": in_place,
    "stack": merge_states,
}
each_form = pytest.mark.parametrize("merge", FORMS.values(), ids=list(FORMS))


def states(device, tokens=5, count=2, heads=3, size=64, dtype=torch.float16):
    return torch.randn(tokens, count, heads, size).to(device, dtype), 4 * torch.randn(tokens, count, heads).to(device)


def assert_merged(actual, v, s):
    scores = s.double() * math.log(2)
    assert_matches(actual[0], (scores.softmax(1)[..., None] * v.double()).sum(1))
    assert_matches(actual[1], scores.logsumexp(1) / math.log(2))


@each_form
def test_merged_halves_are_attention_over_all_keys(merge, any_device):
    q, k, v = torch.randn(3, 5, 64).double(), *torch.randn(2, 3, 40, 64).double()
    halves = slice(0, 9), slice(9, 40)
    outs = torch.stack([scaled_dot_product_attention(q, k[:, keys], v[:, keys]) for keys in halves])
    lses = torch.stack([(q @ k[:, keys].mT / 8).logsumexp(-1) / math.log(2) for keys in halves])
    out, lse = merge(*(x.movedim(2, 0).to(any_device, torch.float32) for x in (outs, lses)))
    assert_matches(out, scaled_dot_product_attention(q, k, v).transpose(0, 1))
    assert_matches(lse, (q @ k.mT / 8).logsumexp(-1).T / math.log(2))


@each_form
@pytest.mark.parametrize(("tokens", "heads", "size"), [(37, 3, 64), (2, 130, 1), (3, 1, 100), (1, 2, 4100)])
def test_any_heads_and_size(merge, tokens, heads, size, any_device):
    v, s = states(any_device, tokens, 2, heads, size)
    assert_merged(merge(v, s), v, s)


@pytest.mark.parametrize(("tokens", "count"), [(5, 1), (5, 7), (5, 16), (5, 75), (26, 19)])
def test_any_number_of_states(tokens, count, any_device):
    v, s = states(any_device, tokens, count)
    s[:, 1::3], s[0, -1, 0] = -math.inf, math.nan
    assert_merged(merge_states(v, s), v, s)


@each_form
def test_an_empty_state_adds_nothing_whatever_its_values(merge, any_device):
    v, s = states(any_device)
    for token, state in (0, 0), (1, 1), (2, 0), (2, 1):
        v[token, state], s[token, state] = math.nan, -math.inf
    out, lse = merge(v, s)
    for token, real in (0, 1), (1, 0):
        assert torch.equal(out[token], v[token, real]) and torch.equal(lse[token], s[token, real])
    assert not out[2].any() and (lse[2] == -math.inf).all()


@each_form
@pytest.mark.parametrize("other", [0.0, 1e4, -math.inf])
@pytest.mark.parametrize("state", [0, 1])
def test_a_nan_row_stays_nan_and_spoils_no_other(merge, state, other, any_device):
    v, s = states(any_device)
    s[:2, 1 - state], s[0, state], v[1, state] = other, math.nan, math.nan
    out, lse = merge(v, s)
    assert out[:2].isnan().all() and lse[0].isnan().all()
    assert_merged((out[2:], lse[2:]), v[2:], s[2:])


@each_form
def test_extreme_scores(merge, any_device):
    v, s = states(any_device)
    s += torch.tensor([-7e4, 7e4, -3e38, 3e38, 0], device=any_device)[:, None, None]
    assert_merged(merge(v, s), v, s)


@each_form
@pytest.mark.parametrize(("tokens", "heads", "size"), [(0, 3, 64), (5, 0, 64), (5, 3, 0)])
def test_empty_inputs(merge, tokens, heads, size, any_device):
    v, s = states(any_device, tokens, 2, heads, size)
    assert_merged(merge(v, s), v, s)


def test_no_states_merge_to_the_empty_state(any_device):
    out, lse = merge_states(*states(any_device, count=0))
    assert out.shape == (5, 3, 64) and not out.any() and (lse == -math.inf).all()


@pytest.mark.parametrize("margin", [8, 1])
def test_views_and_a_mask(margin, any_device):
    v, s = states(any_device, tokens=9)
    mask = (torch.arange(18, device=any_device) % 3 > 0)[::2]
    first = view_in_nans(v[:, 0], margin), view_in_nans(s[:, 0], margin)
    merge_state_in_place(*first, view_in_nans(v[:, 1], margin), s[:, 1].T.contiguous().T, mask)
    assert_merged([x[mask] for x in first], v[mask], s[mask])
    for result, before in zip(first, (v, s), strict=True):
        assert torch.equal(result[~mask], before[~mask, 0])
        assert_margin_untouched(result)
    assert_merged(merge_states(view_in_nans(v, margin), view_in_nans(s, margin)), v, s)


@pytest.mark.gpu
def test_rows_past_two_to_the_31():
    v, s = states("cuda")
    far = torch.empty(2**31 + v[0].numel(), dtype=v.dtype, device="cuda").as_strided(v.shape, (2**29, *v.stride()[1:]))
    assert_merged(merge_states(far.copy_(v), s), v, s)
    merge_state_in_place(far[:, 0], first_s := s[:, 0].clone(), far[:, 1], s[:, 1])
    assert_merged((far[:, 0], first_s), v, s)


def test_bad_arguments_are_named():
    v, s = (x[:, 0] for x in states("cpu"))
    for call, message in [
        (lambda: merge_state(v, s.half(), v, s), "s_a has dtype"),
        (lambda: merge_state(v, s, v.float(), s), "v_b has dtype"),
        (lambda: merge_state_in_place(v, s, v, s[:2]), "s_other has shape"),
        (lambda: merge_state_in_place(v, s, v, s, torch.ones(4, dtype=torch.bool)), "mask has shape"),
        (lambda: merge_states(v, s), "v has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
