import inspect
import sys
from types import SimpleNamespace

import pytest
import torch

import fi_attention
from fi_bench import timers
from fi_bench.delta_step import Step, step_row
from fi_bench.measure import measure

CPU = torch.device("cpu")
STEPS = [
    Step(1, 2, 2),
    Step(3, 2, 1, key_first=True),
    Step(5, 2, 1, state_dtype=torch.bfloat16, pooled=True),
    Step(5, 2, 1, tokens=4, pooled=True),
]
each_row = pytest.mark.parametrize("row", [step_row("gdn", step) for step in STEPS], ids=lambda row: row.name)


def like_fla(q, k, v, initial_state, **options):
    """The function that transformers falls back on where flash-linear-attention is absent."""
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return inspect.unwrap(model.torch_recurrent_gated_delta_rule)(q, k, v, initial_state=initial_state, **options)


@each_row
def test_our_side_and_the_peers_calls_pass_their_checks(row, monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    fla = SimpleNamespace(fused_recurrent_gated_delta_rule=like_fla)
    monkeypatch.setitem(sys.modules, "flashinfer.gdn_decode", fi_attention)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", fla)
    measurement = measure(row, CPU)
    assert not measurement.untimed and measurement.times_us.keys() == {"ours", *row.peers}


@each_row
def test_the_checks_see_each_wrong_output(row):
    inputs = row.make_inputs(CPU)
    checks = row.expect(*inputs), row.expect_of_peer["fi"](*inputs)
    out, states = row.ours(CPU)(*inputs)
    for check in checks:
        for wrong in (1.1 * out, states), (out, states.mT):
            with pytest.raises(AssertionError, match="error"):
                check(wrong)
