import random
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

import fi_core
from fi_bench import cli, growth, timers
from fi_bench.groups import NAMES, drawn_rows, fp8, mla_variants, moe, moe_models, names, norm, small_ops
from fi_bench.machine import Machine
from fi_bench.measure import Measurement, bytes_of_a_call, measure
from fi_core.observers import list_calls
from fi_core.operator import OPERATORS

CPU, META = torch.device("cpu"), torch.device("meta")
SMALL = [
    small_ops.merge("merge_state", 3, 2, 64),
    small_ops.merge("merge_state_in_place", 3, 2, 64),
    small_ops.merge("merge_states", 3, 2, 64, states=5),
    small_ops.packbits(100),
    small_ops.packbits(100, segments=3),
    small_ops.positions(200),
    small_ops.slots(200),
    small_ops.index_keys(70),
    small_ops.dequantize("nvfp4", 3, 64),
    small_ops.shuffle(32, 16),
    *(small_ops.routing(model, 5) for model in moe_models.MODELS[:2]),
]


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 1)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)
    monkeypatch.setattr(cli, "_machine", lambda: Machine(CPU, "NVIDIA H100 80GB HBM3", None))


def run_dry(rows):
    with fi_core.dry_run("h100"):
        for row in rows:
            inputs = row.make_inputs(META)
            row.ours(META)(*inputs)
            if row.other_kernels:
                row.other_kernels(*inputs)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_round_calls_every_operator_of_one_gpu(seed):
    rows = drawn_rows(NAMES, seed, count=1)
    run_dry(rows)
    with list_calls() as calls:
        for row in rows:
            row.ours(META)(*row.make_inputs(META))
    ours = {name for name, operator in OPERATORS.items() if operator.launcher.__module__.startswith("fi_")}
    assert ours - {call.operator.name for call in calls} <= {"collective"}


def test_a_draw_goes_from_small_to_large():
    work = [row.work for row in drawn_rows(["decode"], seed=0, count=4)]
    assert work == sorted(work) and work[-1] > 10 * work[0]


@pytest.mark.parametrize("group", ["decode", "prefill", "mla", "gdn", "quantize", "recorded"])
def test_each_name_passes_the_check_of_a_small_draw(group):
    rows = sorted(drawn_rows([group], seed=0, count=20), key=lambda row: row.work, reverse=True)
    smallest = {row.name.split(" by ")[1]: row for row in rows if " by " in row.name}
    assert len(smallest) > 1
    for row in smallest.values():
        measured = measure(replace(row, peers={}), CPU)
        assert not measured.untimed, row.name


@pytest.mark.parametrize("number", range(len(names.DRAWS)))
def test_each_further_name_passes_its_check(number, monkeypatch):
    monkeypatch.setattr(fp8, "DEEPSEEK_EXPERT", [(256, 128)])
    monkeypatch.setattr(moe, "SHAPES", [(8, 2, 128, 64)])
    rng = random.Random(0)
    row = min((names.DRAWS[number](rng) for _ in range(40)), key=lambda row: row.work)
    inputs = row.make_inputs(CPU)
    check = row.expect(*inputs)
    check(row.ours(CPU)(*inputs))


@pytest.mark.parametrize("row", SMALL, ids=lambda row: row.name)
def test_a_small_operators_check_sees_each_wrong_output(row):
    inputs = row.make_inputs(CPU)
    check, outputs = row.expect(*inputs), row.ours(CPU)(*inputs)
    check(outputs)
    for wrong in outputs:
        with pytest.raises(AssertionError, match="times the allowed error"):
            check([x.roll(1, 0) if x is wrong else x for x in outputs])


def test_the_indexers_check_wants_every_key_of_a_short_request():
    row = mla_variants.indexer_of([1, 1], [70, 5])
    inputs = row.make_inputs(CPU)
    check, slots = row.expect(*inputs), row.ours(CPU)(*inputs)
    check(slots)
    with pytest.raises(AssertionError, match="has 69 of its own slots"):
        check(slots[:, 1:])


def test_only_ours_and_the_fastest_peer_are_timed_eagerly():
    row = norm.silu_and_mul(1, 64)
    measured = measure(replace(row, peers={"a": row.ours, "b": row.ours, "(c)": row.ours}), CPU, eager_too=True)
    assert list(measured.eager_us) == ["ours", measured.fastest_peer]


def test_eager_calls_go_at_the_pace_of_the_slower_processor():
    measured = Measurement(SMALL[0], {"ours": 2, "fi": 30}, {}, (), {}, eager_us={"ours": 10, "fi": 5})
    assert measured.eager_ratio == 3


def test_an_interrupted_round_lists_its_ten_worst_rows(monkeypatch):
    def raising(error):
        def make_inputs(device):
            raise error

        return make_inputs

    rows = [replace(norm.silu_and_mul(tokens, 64), peers={}) for tokens in range(1, 14)]
    rows[5] = replace(rows[5], make_inputs=raising(MemoryError))
    rows[-1] = replace(rows[-1], make_inputs=raising(KeyboardInterrupt))
    monkeypatch.setattr(cli, "drawn_rows", lambda *_: rows)
    outcome = CliRunner().invoke(cli.main, ["fresh", "--seed", "3"])
    worst = outcome.stdout.split("The worst of 12 rows in a graph (seed 3)\n")[1].splitlines()
    assert outcome.exit_code == 1 and "ours eager" in outcome.stdout
    assert len(worst) == 10 and worst[0].endswith(rows[5].name)


def test_every_growing_row_runs_and_has_more_work():
    pairs = [(make(1), make(growth.FACTOR)) for make in growth.GROWING]
    run_dry(row for pair in pairs for row in pair)
    assert [large.name for usual, large in pairs if large.work < 3 * usual.work] == []


@pytest.mark.parametrize(
    ("floor", "time", "large_mib", "verdict"),
    [(10, 11, 20, "ok"), (10, 13, 20, "TIME"), (3, 9, 20, "ok"), (100, 100, 200, "MEMORY")],
)
def test_growth_beyond_the_work_is_marked(floor, time, large_mib, verdict):
    assert growth.describe_growth(floor, time, 2 << 20, large_mib << 20).split()[-1] == verdict


def test_grow_compares_the_chosen_pairs():
    outcome = CliRunner().invoke(cli.main, ["grow", "--rows", "merge_states"], catch_exceptions=False)
    (line,) = outcome.output.split("times the size\n")[1].splitlines()
    assert outcome.exit_code == 0
    assert line.startswith("floor x9.0") and line.endswith("merge_states 80 of 64x32x128")


@pytest.mark.gpu
def test_a_calls_memory_is_its_output():
    size = bytes_of_a_call(norm.silu_and_mul(64, 1024), torch.device("cuda"))
    assert size == 64 * 1024 * 2
