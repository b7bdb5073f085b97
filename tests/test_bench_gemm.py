import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from fi_bench import timers
from fi_bench.groups import fixed_rows, fp4, fp8, gemm, quantize
from fi_bench.groups import gemm_variants as variants
from fi_bench.measure import measure
from fi_bench.products import Operand, Product
from fi_bench.row import Staged

CPU = torch.device("cpu")
PLAIN = Product(3, 128, 256)
DEEPGEMM = [
    fp8.block_scaled(3, 192, 256),
    variants.experts(150, 128, 256, groups=3),
    variants.experts(9, 128, 256, groups=3, capacity=8),
]
TINY = [
    gemm.plain(PLAIN),
    fp4.mxfp4(3, 128, 256),
    *DEEPGEMM,
    *(variants.both_packed(format, 3, 128, 320) for format in ("nvfp4", "mxfp4", "mxfp8")),
    variants.quantised_inside(3, 128, 256),
    variants.variant("mm_bf16", PLAIN, variants.mm_bf16),
    variants.variant("tinygemm", PLAIN, variants.tinygemm),
    variants.variant("router", PLAIN, variants.router),
    variants.variant("bmm_fp8", Product(16, 128, 256, "fp8", "fp8"), variants.bmm_fp8, variants.scaled_mm),
    variants.variant("segments", replace(PLAIN, m=20, groups=3), variants.segments, variants.grouped_mm),
    variants.variant("nvfp4", replace(PLAIN, w_format="nvfp4"), variants.linear),
    variants.variant("gated", replace(PLAIN, gated=True), variants.linear),
    *(quantize.quantize(format, layout, 3, 576) for format, layout in quantize.CASES),
]
each = pytest.mark.parametrize("row", TINY, ids=lambda row: row.name)


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)


@each
def test_ours_and_torch_pass_the_check(row):
    measured = measure(row, CPU, skip=lambda peer: peer in ("deepgemm", "humming"))
    assert [why for why in measured.untimed.values() if why.reason != "skipped"] == []


@each
def test_the_check_sees_the_result_of_other_inputs(row):
    def stale(device):
        inputs = row.make_inputs(device)
        return lambda *_: row.ours(device)(*inputs)

    assert measure(replace(row, ours=stale, peers={}), CPU).untimed["ours"].reason == "wrong"


@pytest.mark.parametrize("row", DEEPGEMM, ids=lambda row: row.name)
def test_deepgemm_gets_the_layouts_that_it_reads_in_place(row, monkeypatch):
    def dense(a, b, out):
        assert a[1].stride()[-2:] == (1, -(-a[1].shape[-2] // 4) * 4)
        out.copy_(Operand("fp8_1x128", *a).values() @ Operand("fp8_128x128", *b).values().mT)

    def contiguous(a, b, out, owners):
        for first in range(0, len(out), 128):  # a tile has the weight of its first row
            tile = slice(first, first + 128)
            results = torch.empty_like(out)
            dense(a, [part[owners[first]] for part in b], results)
            out[tile] = results[tile].where(owners[tile, None] >= 0, torch.nan)

    def masked(a, b, out, counts, expected):
        dense(a, b, out)
        out[torch.arange(out.shape[1]) >= counts[:, None]] = torch.nan

    stand_in = SimpleNamespace(
        fp8_gemm_nt=dense,
        m_grouped_fp8_gemm_nt_contiguous=contiguous,
        fp8_m_grouped_gemm_nt_masked=masked,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    assert measure(row, CPU).untimed == {}


def test_each_set_is_staged_once():
    row, staged = TINY[0], []

    def setup(device):
        return Staged(lambda *inputs: staged.append(inputs[0].data_ptr()) or row.ours(device).stage(*inputs))

    assert measure(replace(row, ours=setup), CPU).untimed == {}
    assert len(set(staged)) == len(staged) == 2


@pytest.mark.parametrize(
    ("group", "floors"),
    [
        ("gemm", [11.2, 1.2, 9.8, 11.3, 1.3, 9.9, 11.9, 1.9, 10.6, 171.8, 21.5, 150.3]),
        ("fp8", [4.9, 9.8, 5.6, 10.4, 80.2, 160.3]),
        ("fp4", [10.4, 10.6, 18.8, 601.3]),
    ],
)
def test_floors(group, floors):
    assert [round(row.floor_us("h100"), 1) for row in fixed_rows([group])] == floors
