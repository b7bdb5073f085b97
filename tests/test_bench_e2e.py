"""The group `e2e`, and what a long run of the engine may not do."""

import random
import sys
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import fi_attention
import fi_core
from fi_bench import timers
from fi_bench.groups import e2e
from fi_bench.llama_models import LibraryLlama, SharedLlama, seeded
from fi_bench.measure import measure
from fi_bench.row import draw_size
from fi_bench.serving import Traffic
from fi_core import ops
from fi_generate import SHAPES, Engine, Limits, Llama, Request, Sampling, kernel_specs, randomize_weights

CPU = torch.device("cpu")
LLAMA = SHAPES["llama-3.1-8b"]
# The same head size and group, and so the same attention kernels.
TINY = replace(
    LLAMA, vocab_size=512, hidden_size=128, mlp_size=256, layers=2, q_heads=8, kv_heads=2, max_positions=2048
)
TRAFFIC = Traffic(
    count=16, limits=Limits(max_batch=3, chunk=24, pages=32), sampling=e2e.SAMPLING, vocab_size=512, prompt=16, reply=4
)
ROWS = [
    e2e.one_step("tiny", TINY, batch=1, past=32, new=1),
    e2e.one_step("tiny", TINY, batch=4, past=20, new=1),
    e2e.one_step("tiny", TINY, batch=1, past=0, new=40),
    e2e.serving_mix("tiny", TINY, TRAFFIC),
]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)


@pytest.fixture
def stand_in(monkeypatch):
    """Our operators as the module `flashinfer`."""
    library = SimpleNamespace(**{name: getattr(part, name) for part in (ops, fi_attention) for name in part.__all__})
    for module in "flashinfer", "flashinfer.decode":
        monkeypatch.setitem(sys.modules, module, library)
    return library


@each_row
def test_ours_and_the_peers_path_are_right(row, device, stand_in):
    measured = measure(row, device, build_peers=True)
    assert measured.untimed == {}
    assert list(measured.times_us) == ["ours", *row.peers]


@pytest.mark.gpu
@each_row
def test_the_real_flashinfer_is_right(row):
    pytest.importorskip("flashinfer")
    measured = measure(row, torch.device("cuda"), build_peers=True)
    assert measured.untimed == {}


@pytest.mark.parametrize("row", [ROWS[1], ROWS[3]], ids=lambda row: row.name)
@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("append_paged_kv_cache", lambda *arguments: None),
        ("apply_rope_with_cos_sin_cache", lambda positions, q, k, *rest: (q.clone(), k.clone())),
        ("top_k_top_p_sampling_from_logits", lambda logits, *filters, **seed: logits.argmin(-1)),
    ],
)
def test_a_peer_that_skips_work_is_not_timed(row, name, mistake, stand_in):
    setattr(stand_in, name, mistake)
    measured = measure(row, CPU)
    assert {label: why.reason for label, why in measured.untimed.items()} == dict.fromkeys(row.peers, "wrong")


def test_contenders_read_one_copy_of_the_weights_which_goes_with_them():
    config = replace(TINY, layers=1)
    ours = SharedLlama(seeded(config, CPU))
    ours.prepare()
    peer = LibraryLlama(seeded(config, CPU), ops)
    assert ours.layers[0].down._operand.data.data_ptr() == peer.layers[0].down.weight.data_ptr()
    peer.embedding.zero_()
    del ours, peer
    assert seeded(config, CPU).embedding.any()


def test_the_peer_refuses_a_model_that_it_would_compute_wrongly():
    with pytest.raises(ValueError, match="no FP8, Q/K norm or bias"):
        LibraryLlama(Llama(replace(TINY, qkv_bias=True), torch.bfloat16, "meta"), ops)


def test_floors():
    one, many, prefill, _ = (round(row.floor_us("h100")) for row in e2e.rows())
    weights = sum(weight.nbytes for weight in matrices(Llama(LLAMA, torch.bfloat16, "meta")))
    assert one == round(weights / 3e6) == 5003
    assert many == round((weights + 64 * 1024 * 2**17) / 3e6)  # a token has 128 KiB of keys and values
    assert prefill == pytest.approx(8192 * 2 * 6.98e9 / 800e6 + 32 * 687.2, rel=1e-3)


def matrices(model):
    projections = [part for layer in model.layers for part in (layer.qkv, layer.output, layer.gate_up, layer.down)]
    return [projection.weight for projection in (*projections, model.lm_head)]


@pytest.mark.parametrize("traffic", [TRAFFIC, e2e.traffic_of(LLAMA)], ids=["tiny", "llama"])
def test_the_mix_has_full_decodes_and_prompts_in_chunks_beside_decodes(traffic):
    lengths = [[stop - start for _, start, stop in step] for step in traffic.steps]
    assert {len(step) for step in lengths if max(step) == 1} == {traffic.limits.max_batch}
    assert sum(min(step) == 1 < max(step) for step in lengths) > traffic.count / 4
    assert any(start > 0 and stop - start > 1 for _, start, stop in traffic.chunks)


# After warm-up

LIMITS = Limits(max_batch=16, chunk=256, pages=512)


def random_steps(engine):
    """Run steps for ever, under a load that rises and falls. Replies are drawn here, so a dry run can go on too."""
    rng, scheduler = random.Random(0), engine.scheduler
    while True:
        load = draw_size(rng, 1, LIMITS.max_batch)
        for _ in range(20):
            while len(scheduler.running) + len(scheduler.waiting) < load:
                prompt = rng.choices(range(TINY.vocab_size), k=draw_size(rng, 1, 1024))
                sampling = rng.choice([Sampling(), Sampling(temperature=1, seed=7), e2e.SAMPLING])
                engine.add(Request(prompt, draw_size(rng, 1, 32), sampling))
            chunks = scheduler.schedule()
            yield engine.runner.run(chunks)
            scheduler.advance(chunks, rng.choices(range(TINY.vocab_size), k=len(chunks)))


def test_random_batches_launch_only_kernels_that_warm_up_builds():
    built = kernel_specs(TINY, LIMITS, torch.bfloat16, "h100")
    with fi_core.dry_run("h100") as used:
        steps = random_steps(Engine(Llama(replace(TINY, layers=1), torch.bfloat16, "meta"), LIMITS))
        sizes = {len(output.tokens) for output in islice(steps, 120)}
    assert len(sizes) > 4
    assert used and set(used) <= set(built)


@pytest.mark.gpu
def test_ten_thousand_random_batches_compile_nothing_and_take_no_more_memory():
    model = Llama(TINY, torch.bfloat16, "cuda")
    randomize_weights(model)
    built = kernel_specs(TINY, LIMITS, model.dtype, fi_core.card_of(model.device))  # the engine builds these
    steps = random_steps(Engine(model, LIMITS))

    def memory_after(count):
        for output in islice(steps, count):
            tokens = output.tokens.tolist()
            assert 0 <= min(tokens) <= max(tokens) < TINY.vocab_size
        del output  # its size varies
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    with fi_core.record_specs() as used:
        warm, last = memory_after(1000), memory_after(10_000)  # torch's allocator needs to meet the large steps too
    assert used and set(used) <= set(built)
    assert last[0] <= warm[0] and last[1] <= warm[1]
