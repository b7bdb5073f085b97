import sys
from types import SimpleNamespace

import pytest
import torch

import fi_attention
from fi_bench import timers
from fi_bench.groups import drawn_rows, rope
from fi_bench.measure import measure
from fi_core.ops import rmsnorm

CPU = torch.device("cpu")
STEP = rope.Step(300, heads=3, kv_heads=2, size=32)
ROWS = [*rope.each_name(STEP), rope.fusion(STEP, True), rope.fusion(rope.Step(1), False)]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


@each_row
def test_our_side_and_flashinfers_calls_pass_the_check(row, monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(**vars(fi_attention), rmsnorm=rmsnorm))
    monkeypatch.setitem(sys.modules, "flashinfer.rope", fi_attention)
    measurement = measure(row, CPU)
    assert not measurement.untimed and measurement.times_us.keys() == {"ours", *row.peers}


@each_row
def test_the_check_sees_each_wrong_output(row):
    inputs = row.make_inputs(CPU)
    check, outputs = row.expect(*inputs), row.ours(CPU)(*inputs)
    for wrong in outputs:
        with pytest.raises(AssertionError, match="times the allowed error"):
            check([(1.3 * x.float()).to(x.dtype) if x is wrong else x for x in outputs])


def test_every_row_runs_without_memory():
    rows, meta = [*rope.rows(), *drawn_rows(["rope"], seed=0, count=20)], torch.device("meta")
    assert all(row.ours(meta)(*row.make_inputs(meta))[0].is_meta for row in rows)
