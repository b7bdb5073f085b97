import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fi_attention
from fi_attention import Batch, latent_attention
from fi_bench import timers
from fi_bench.groups import fixed_rows, mla_variants
from fi_bench.groups.mla_variants import variant
from fi_bench.latent import Indexer, Latent, Sparse
from fi_bench.latent_calls import FP8_QUERIES, trtllm_decode, wrapper
from fi_bench.measure import measure

CPU = torch.device("cpu")
DECODE = Latent([1, 1, 1], [130, 64, 7], heads=3)
DRAFTS = replace(DECODE, q_lens=[2, 2, 2])
ROWS = {
    row.name: row
    for row in (
        variant("decode", DECODE),
        variant("drafts", DRAFTS),
        variant("chunks", replace(DECODE, q_lens=[20, 1, 7])),
        variant("page 1", replace(DECODE, page_size=1)),
        variant("fp8", replace(DECODE, fp8_kv=True)),
        variant("smaller", replace(DECODE, qk_dim=320, v_dim=256)),
        variant("sparse", Sparse([3, 1], [130, 40], heads=3, top_k=32)),
        variant("wrapper", DRAFTS, wrapper),
        variant("trtllm", DRAFTS, trtllm_decode),
        mla_variants.indexer("indexer", Indexer([3, 1], [130, 70], top_k=32)),
        mla_variants.concat(3, heads=2),
        mla_variants.append(2, 64),
    )
}
each_row = pytest.mark.parametrize("row", ROWS.values(), ids=list(ROWS))


def _dense(q, cache, table, lengths, v_size, schedule, *, softmax_scale, causal, use_legacy, **fp8):
    assert bool(fp8) == (q.itemsize == 1) and q.dtype is cache.dtype
    options = dict(scale=softmax_scale, causal=causal, out_dtype=torch.bfloat16)
    return latent_attention(q.flatten(0, 1), cache.squeeze(2), Batch.from_table(table, lengths), **options), None


def _sparse(q, cache, slots, scale, v_size, *, use_legacy, return_log2_lse):
    assert q.shape[1] % 64 == 0
    return latent_attention(q, cache, slots=slots.squeeze(1), scale=scale), None, None


FLASH_MLA = SimpleNamespace(
    get_mla_metadata=lambda use_legacy: (SimpleNamespace(), None),
    get_mla_decoding_metadata=lambda *sizes, **options: (None, None),
    flash_mla_with_kvcache=_dense,
    flash_mla_sparse_fwd=_sparse,
)


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)


@each_row
def test_our_side_and_the_peers_calls_pass_the_check(row, monkeypatch):
    for name, module in {"flashinfer": fi_attention, "flashinfer.mla": fi_attention, "flash_mla": FLASH_MLA}.items():
        monkeypatch.setitem(sys.modules, name, module)
    measurement = measure(row, CPU)
    assert not measurement.untimed and measurement.times_us.keys() == {"ours", *row.peers}


@each_row
def test_the_check_sees_a_wrong_output(row):
    inputs = row.make_inputs(CPU)
    check, output = row.expect(*inputs), row.ours(CPU)(*inputs)
    with pytest.raises(AssertionError):
        check([part.roll(1, 0) for part in output] if isinstance(output, tuple) else output.roll(1, 0))


def test_the_indexers_check_wants_the_best_keys():
    row = ROWS["indexer"]
    q, cache, weights = row.make_inputs(CPU)
    with pytest.raises(AssertionError, match="lacks a better key"):
        row.expect(q, cache, weights)(row.ours(CPU)(q, cache, -weights))


def test_each_row_meets_the_peers_that_support_it():
    peers = {name: list(row.peers) for name, row in ROWS.items()}
    assert peers["decode"] == peers["drafts"] == peers["sparse"] == ["fi-fa3", "flashmla"]
    assert peers["page 1"] == peers["chunks"] == ["fi-fa3"]
    assert (peers["fp8"], peers["smaller"]) == (["fi-fa3", FP8_QUERIES], [])


def test_floors():
    assert [round(row.floor_us("h100"), 1) for row in fixed_rows(["mla"])] == [3.2, 6.5, 101.4, 3.2, 106.6]
