import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import fi_attention
from fi_bench import block_calls, timers
from fi_bench.attention import Attention
from fi_bench.groups import dllm, dllm_variants, fixed_rows
from fi_bench.measure import Measurement, measure
from fi_bench.report import write_report
from fi_bench.results import Record

CPU = torch.device("cpu")
PROMPTS = Attention([24] * 3, [24] * 3, heads=4, kv_heads=2, qk_dim=64, v_dim=64, mask="blocks", block=8)
PROMPT = replace(PROMPTS, q_lens=[48], kv_lens=[48])
STEP = replace(PROMPTS, q_lens=[8, 8], kv_lens=[40, 8], page_size=16)
TINY = [
    dllm.extend("prompts", PROMPTS),
    dllm.extend("paged chunks", replace(STEP, q_lens=[20, 5])),
    dllm.denoise("denoise", STEP),
    dllm_variants.chunked("chunks", PROMPT, 16),
    dllm_variants.whole("batch", PROMPTS),
    dllm_variants.whole("one", PROMPT),
    dllm_variants.over_causal("causal", PROMPTS),
]


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    monkeypatch.setattr(block_calls, "_FLEX_REQUESTS", 2)
    monkeypatch.setattr(block_calls, "_compiled_flex", lambda: flex_attention)
    monkeypatch.setitem(sys.modules, "flashinfer", fi_attention)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("row", TINY, ids=lambda row: row.name)
def test_every_contender_gives_the_right_output(row):
    measured = measure(row, CPU, skip=lambda peer: peer == "fa4")
    assert [why for why in measured.untimed.values() if why.reason != "skipped"] == []
    assert measured.fastest_peer


@pytest.mark.parametrize("row", [TINY[0], TINY[1]], ids=lambda row: row.name)
def test_the_causal_mask_is_not_taken_for_blocks(row):
    causal = replace(row, ours=row.peers["(fi-fa3 causal)"], peers={})
    assert measure(causal, CPU).untimed["ours"].reason == "wrong"


def test_a_yardstick_is_never_the_fastest_peer():
    assert Measurement(TINY[0], {"ours": 3, "flex": 2, "(fi-fa3 causal)": 1}, {}, (), {}).fastest_peer == "flex"


def test_floors():
    assert [round(row.floor_us("h100"), 1) for row in fixed_rows(["dllm"])] == [689.9, 201.3, 2.9, 46.1]
    assert {row.group for row in fixed_rows(["dllm-variants"])} == {"dllm-variants"}


def test_peak_memory_is_recorded_and_reported(tmp_path):
    record = Record(tmp_path, "h100")
    record.update(Measurement(TINY[5], {"ours": 1, "flex": 2}, {}, (), {"ours": 3 << 20, "flex": 130 << 20}))
    record.save([])
    write_report(tmp_path, tmp_path / "page.md")
    assert "| one | ours 3, flex 130 |" in (tmp_path / "page.md").read_text()


@pytest.mark.gpu
def test_peak_memory_counts_what_a_plan_keeps_and_a_call_makes():
    def setup(device):
        kept = torch.zeros(5 << 20, dtype=torch.uint8, device=device)
        return lambda *inputs: kept.repeat(2)

    row = replace(TINY[5], ours=setup, peers={}, expect=lambda *inputs: lambda output: None, nbytes=0)
    row = replace(row, make_inputs=lambda device: (torch.empty(80 << 20, dtype=torch.uint8, device=device),))
    assert 15 << 20 <= measure(row, torch.device("cuda")).peak_bytes["ours"] <= 17 << 20


def test_slow_contenders_are_sampled_less(monkeypatch):
    class Fixed:
        summarise = staticmethod(len)

        def __init__(self, us):
            self.sample_us = lambda: us

    monkeypatch.setattr(timers, "ROUNDS", 9)
    assert timers.time_in_turns({"quick": Fixed(10), "slow": Fixed(1e6)}) == {"quick": 9, "slow": timers.SLOW_ROUNDS}
