import pytest
import torch

from fi_bench import timers
from fi_bench.groups.unmask import unmask
from fi_bench.measure import measure

ROW = unmask(2, 4, 1000)


def test_both_contenders_pass_the_check(device, monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 2)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    measurement = measure(ROW, device)
    assert not measurement.untimed and measurement.times_us.keys() == {"ours", "torch"}


@pytest.mark.parametrize(
    ("place", "token", "complaint"),
    [((1, 0), 3, "not the likeliest"), ((1, 0), 999, "still masked"), (0, 999, "accepted nothing")],
)
def test_the_check_sees_a_wrong_block(place, token, complaint):
    [logits] = ROW.make_inputs(torch.device("cpu"))
    tokens = ROW.ours(logits.device)(logits)
    tokens[place] = token
    with pytest.raises(AssertionError, match=complaint):
        ROW.expect(logits)(tokens)
