"""The tolerance rule passes honest rounding and catches real faults."""

from functools import partial

import pytest
import torch

from fi_attention import attention
from fi_core import Operator
from fi_core.examples import compare
from fi_core.testing import assert_matches, error_ratio

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture
def exact():
    return torch.randn(512, 256, dtype=torch.float64)


@each_dtype
def test_rounding_passes(exact, dtype):
    assert_matches(exact.to(dtype), exact)
    assert_matches(exact[0, 0].to(dtype), exact[0, 0])
    assert_matches(exact[:0].to(dtype), exact[:0])


@each_dtype
def test_one_wrong_row_fails_even_if_it_is_small(exact, dtype):
    exact[300] *= 1e-3
    actual = exact.to(dtype, copy=True)
    actual[300] = 0
    with pytest.raises(AssertionError, match=r"times the allowed error"):
        assert_matches(actual, exact)


def test_a_failure_names_the_worst_element(exact):
    actual = exact.bfloat16()
    actual[3, 5] += 0.25
    with pytest.raises(AssertionError, match=r"at \(3, 5\)"):
        assert_matches(actual, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_bias_of_one_rounding_step_fails(exact, dtype):
    assert error_ratio((exact * (1 + torch.finfo(dtype).eps)).to(dtype), exact) > 1


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_must_be_in_the_same_places(exact, special):
    marked = exact.clone()
    marked[7, 7] = special
    assert_matches(marked.half(), marked)
    assert error_ratio(marked.half(), exact) == error_ratio(exact.half(), marked) == torch.inf


def test_a_baseline_allows_twice_its_own_error(exact):
    noise = 0.05 * torch.randn_like(exact)
    baseline = (exact + noise).half()
    assert_matches((exact + 1.5 * noise).half(), exact, baseline)
    assert error_ratio((exact + 3 * noise).half(), exact, baseline) > 1


def test_integers_and_shapes_must_be_equal():
    tokens = torch.arange(100_000, 100_004)
    assert_matches(tokens.int(), tokens)
    assert error_ratio(tokens + (tokens == 100_002), tokens) == torch.inf
    with pytest.raises(AssertionError, match="shape"):
        assert_matches(tokens[None], tokens)


@pytest.mark.parametrize(("factor", "passes"), [(1.002, True), (1.02, False)])
def test_an_example_with_its_own_out_dtype_is_allowed_the_error_of_bf16(factor, passes, monkeypatch):
    def example(make):
        return partial(attention, *make.normal(3, 40, 2, 64), out_dtype=torch.float16)

    def run_inexactly(operator, arguments):
        run_reference(operator, arguments | {"out_scale": factor})

    run_reference = Operator._run_reference
    monkeypatch.setattr(Operator, "_run_reference", run_inexactly)
    assert (compare(example, "cpu").error_ratio <= 1) == passes
