from types import SimpleNamespace

import pytest
import torch

from fi_bench import timers
from fi_bench.groups import drawn_rows, fixed_rows, top_k
from fi_bench.groups import sampling_variants as variants
from fi_bench.measure import measure
from fi_bench.samplers import Scores, sampler
from fi_core import ops

CPU = torch.device("cpu")
SCORES = Scores(3, 2000)
TINY = [
    *variants.rows_for(SCORES),
    sampler("sampling", SCORES, "probs", top_k=50),
    sampler("sampling", SCORES, "probs", top_k=50, top_p=0.9, filter_apply_order="joint"),
    top_k.top_k(3, 500, 50),
    top_k.top_k(3, 500, 50, torch.bfloat16, is_sorted=True),
    top_k.transform(3, 500, 50),
    top_k.transform(3, 500, 50, page_size=64),
]


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)


@pytest.mark.parametrize("row", TINY, ids=lambda row: row.name)
def test_a_check_passes_our_answer_and_fails_that_for_other_inputs(row):
    measurement = measure(row, CPU, skip=lambda peer: True)
    assert measurement.ours_us, measurement.untimed["ours"].detail
    if "unfiltered" not in row.name and "flat top-p" not in row.name:  # those allow nearly every token
        with pytest.raises(AssertionError):
            row.expect(*row.make_inputs(CPU))(row.ours(CPU)(*row.make_inputs(CPU)))


def test_the_separate_steps_give_what_the_whole_step_must(monkeypatch):
    def draw(*arguments, top_k_max, **seeds):
        return ops.top_k_top_p_sampling_from_probs(*arguments, **seeds)

    library = SimpleNamespace(softmax=ops.softmax, top_k_top_p_sampling_from_probs=draw)
    monkeypatch.setattr("fi_bench.row.import_module", lambda name: library)
    row = variants.whole_step(SCORES)
    inputs = row.make_inputs(CPU)
    check, (tokens, logprobs) = row.expect(*inputs), row.peers["fi"](CPU)(*inputs)
    check((tokens, logprobs))
    with pytest.raises(AssertionError, match="not close"):
        check((tokens, logprobs + 0.01))


@pytest.mark.parametrize(
    ("filters", "allowed"),
    [
        (dict(top_k=2, top_p=0.99), 2),
        (dict(top_k=4, top_p=0.6), 2),
        (dict(top_k=4, top_p=0.85), 3),
        (dict(top_k=2, top_p=0.6), 1),
        (dict(top_k=2, top_p=0.6, filter_apply_order="joint"), 2),
        (dict(min_p=0.2), 3),
    ],
)
def test_the_sampler_check_ends_at_the_last_allowed_token(filters, allowed):
    check = sampler("sampling", Scores(1, 4), "probs", **filters).expect(torch.tensor([[0.5, 0.3, 0.15, 0.05]]))
    check(torch.tensor([allowed - 1]))
    with pytest.raises(AssertionError, match="rules out"):
        check(torch.tensor([allowed]))


@pytest.mark.parametrize(("top_k", "complaint"), [(49, "should be kept"), (51, "rules out")])
def test_the_filter_check_counts_the_tokens(top_k, complaint):
    [probs] = SCORES.make(CPU, as_probs=True)
    with pytest.raises(AssertionError, match=complaint):
        variants.renorm(SCORES, top_k=50).expect(probs)(ops.top_k_renorm_probs(probs, top_k))


def test_the_main_rows_have_their_names_and_floors():
    forms = ["top-k50 top-p.9 logits b{}", *(f"from probs b{{}} {x}" for x in ("top-p.9", "top-k50", "joint"))]
    floors = {form.format(batch): floor for batch, floor in [(1, 0.2), (64, 13.0), (256, 51.9)] for form in forms}
    assert {row.name: round(row.floor_us("h100"), 1) for row in fixed_rows(["sampling"])} == floors


def test_draws_reach_every_sampler():
    called = {row.ours(CPU).func.__name__ for row in drawn_rows(["sampling"], seed=0, count=100)}
    assert called == {name for name in ops.__all__ if "sampling_from" in name}
