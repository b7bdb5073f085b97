from dataclasses import replace

import pytest
import torch

from fi_bench import timers
from fi_bench.groups import fixed_rows, moe, moe_models
from fi_bench.measure import measure

CPU = torch.device("cpu")
SMALL = [
    replace(model, experts=32, held=4 if model.held < model.experts else 32, hidden=256, inner=128)
    for model in moe_models.MODELS
]
ROWS = [
    moe.plain(5, (8, 2, 64, 32)),
    *(moe_models.of_model(model, is_trtllm, 3, is_trtllm) for model in SMALL for is_trtllm in (False, True)),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_check_passes_each_contender_and_no_other_routing(row, monkeypatch):
    def misrouted(device):
        return lambda x, logits: row.ours(device)(x, logits.roll(1, 1))

    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    untimed = measure(replace(row, peers={**row.peers, "misrouted": misrouted}), CPU).untimed
    assert {label: why.reason for label, why in untimed.items()} == {"misrouted": "wrong"}, untimed


def test_the_check_and_the_contenders_share_weights_however_the_device_is_named(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    assert not measure(ROWS[0], torch.device("cpu", 0)).untimed  # its tensors say "cpu", as "cuda"'s say "cuda:0"


@pytest.mark.parametrize("model", moe_models.MODELS, ids=lambda model: model.name)
def test_every_set_hits_as_many_experts_as_the_floor_counts(model):
    row = moe_models.of_model(model, False, 32, True)
    chosen = [model.route(row.make_inputs(CPU)[1])[0] for _ in range(3)]
    hit = [frozenset(ids[ids < model.held].tolist()) for ids in chosen]
    bits = {"fp8_128x128": 8, "mxfp4": 4.25, None: 16}[model.format]
    assert len(set(hit)) == 3
    assert {len(experts) * 3 * model.hidden * model.inner * bits / 8 for experts in hit} == {row.nbytes}


def test_floors():
    assert [round(row.floor_us("h100"), 1) for row in fixed_rows(["moe"])] == [25.2, 257.9, 399.5, 773.1]
