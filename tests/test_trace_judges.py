"""Replays of results that jump: a rounding's worth of difference passes, and a mistake does not."""

import pytest
import torch

import fi_trace
from fi_attention.indexer.examples import EXAMPLES as INDEXER
from fi_core.examples import Inputs
from fi_moe.experts.examples import EXAMPLES as EXPERTS
from fi_trace.binding import BoundCall
from fi_trace.dataset import Dataset
from fi_trace.replay import replay

CPU = torch.device("cpu")


@pytest.fixture
def replayed(tmp_path, monkeypatch):
    """Gives the status of an example's replay, with `change` applied to the arguments before and after the call."""

    def status(example, before=lambda given: None, after=lambda given: None):
        with fi_trace.record(tmp_path):
            example(Inputs(CPU))()

        def run(call):
            given = call.operator.by_name(call.arguments)
            before(given)
            call.operator(*given.values())
            after(given)

        monkeypatch.setattr(BoundCall, "run", run)
        dataset = Dataset(tmp_path)
        return replay(dataset, dataset.workloads()[-1], CPU)["status"]

    return status


def nudged(name, share):
    def before(given):
        given[name] = given[name] * (1 + share * torch.randn(given[name].shape, generator=torch.manual_seed(0)))

    return before


@pytest.mark.parametrize(("share", "status"), [(2**-11, "PASSED"), (0.5, "INCORRECT_NUMERICAL")])
def test_keys_may_swap_only_if_their_scores_nearly_tie(share, status, replayed):
    assert replayed(INDEXER["indexer, prefill"], nudged("weights", share)) == status


@pytest.mark.parametrize("slot", [-1, 10**6, "repeated"])
def test_a_lost_foreign_or_repeated_slot_is_wrong(slot, replayed):
    def after(given):
        given["out"][0, 5] = given["out"][0, 6] if slot == "repeated" else slot

    assert replayed(INDEXER["indexer, decode"], after=after) == "INCORRECT_NUMERICAL"


@pytest.mark.parametrize(("share", "status"), [(2**-10, "PASSED"), (0.3, "INCORRECT_NUMERICAL")])
def test_experts_may_round_to_another_fp8_code_between_their_products(share, status, replayed):
    assert replayed(EXPERTS["FP8 experts"], nudged("w1_scales", share)) == status
