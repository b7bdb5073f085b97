"""Checks that are remembered, and the quick allocation of scratch."""

import numpy as np
import pytest
import torch

import fi_core
from fi_core import remember
from fi_core.checks import FLOATS, check_tensor


@pytest.fixture
def check():
    @remember.once_per_shapes
    def rows(settings, x, other):
        rows.runs += 1
        return check_tensor("x", x, FLOATS, *settings)[0]

    rows.runs = 0
    return rows


def test_a_check_runs_once_for_the_same_settings_shapes_and_dtypes(check):
    x = torch.empty(3, 2)
    calls = [((2,), x, None), ((1, 2), x, None), ((2,), x.T, None), ((2,), x.half(), None), ((2,), x, x)]
    first = [check(*call) for call in calls]
    again = [check(settings, x.clone(), other) for settings, x, other in calls]
    assert first == again == [3, 3, 2, 3, 3] and check.runs == len(calls)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (torch.empty(3, 2).int(), ValueError),
        (np.empty((3, 2), np.float32), TypeError),
        ([1], TypeError),
        (None, TypeError),
    ],
)
def test_a_passed_check_excuses_no_wrong_argument(check, wrong, error):
    check((2,), torch.empty(3, 2), None)
    for _ in range(2):
        with pytest.raises(error, match=r"^x "):
            check((2,), wrong, None)


def test_old_shapes_are_forgotten(check, monkeypatch):
    monkeypatch.setattr(remember, "CAPACITY", 4)
    for rows in (1, 2, 3, 4, 5, 1):
        check((1,), torch.empty(rows), None)
    assert check.runs == 6


@pytest.mark.parametrize("shape", [(5,), (3, 1, 4), (0, 2, 8), (4, 0, 2)])
def test_scratch_is_laid_out_as_torch_would(shape, device):
    like = torch.empty(1, device=device)
    scratch = fi_core.Gpu(fi_core.CARDS["h100"]).scratch(like, *shape, dtype=torch.int32)
    assert (scratch.shape, scratch.dtype, scratch.device) == (shape, torch.int32, like.device)
    assert scratch.stride() == torch.empty(shape).stride()
