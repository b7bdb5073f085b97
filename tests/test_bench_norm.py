import sys
from types import SimpleNamespace

import pytest
import torch

from fi_bench import timers
from fi_bench.groups import norm_variants as group
from fi_bench.measure import measure
from fi_core import ops

ROWS = [
    *(make_row(70, 256) for make_row in group.NORMS + group.GATES),
    group.plain(group.RMS, 3, 2, 128),
    *(group.to_fp8_blocks(step, 70, 256) for step in (group.RMS, group.ADD_RMS, group.ADD_GEMMA, group.SILU)),
]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


def fused_add_rmsnorm_fp8_block_quant(out, block_scale, normed_out, input, residual, weight):
    ops.rmsnorm_fp8_blocks(input, weight, residual=residual, out=out, scales=block_scale.T[: len(input)])


@each_row
def test_every_contender_passes_the_check(row, monkeypatch):
    stand_in = SimpleNamespace(**vars(ops), fused_add_rmsnorm_fp8_block_quant=fused_add_rmsnorm_fp8_block_quant)
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    measurement = measure(row, torch.device("cpu"))
    assert not measurement.untimed and measurement.times_us.keys() == {"ours", *row.peers}


@each_row
def test_the_check_sees_a_wrong_last_row(row):
    device = torch.device("cpu")
    inputs = row.make_inputs(device)
    check = row.expect(*inputs)
    inputs[0][-1] *= -1
    with pytest.raises(AssertionError, match="times the allowed error"):
        check(row.ours(device)(*inputs))
