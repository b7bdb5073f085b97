import csv
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import fi_attention
import fi_core
from fi_bench import cli, timers
from fi_bench.attention import FP8, Attention
from fi_bench.groups import NAMES, decode, drawn_rows, fixed_rows, host, norm, prefill, variants
from fi_bench.machine import Machine
from fi_bench.measure import kernels_of, measure
from fi_bench.report import write_report
from fi_bench.results import Result
from fi_bench.samplers import Scores, sampler

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
RAGGED = Attention([300, 5], [300, 5], heads=4, kv_heads=2, qk_dim=64, v_dim=64)
PAGED = replace(RAGGED, q_lens=[20, 1, 3], kv_lens=[45, 16, 3], page_size=16)
DECODE = replace(PAGED, q_lens=[1, 1, 1])
TINY = [
    prefill.prefill("ragged", RAGGED),
    prefill.prefill("ragged d192", replace(RAGGED, qk_dim=192, v_dim=128)),
    prefill.prefill("paged", PAGED),
    decode.decode("decode", DECODE),
    norm.fused_add_rmsnorm(3, 256),
    norm.silu_and_mul(3, 256, torch.float16),
    sampler("sampling", Scores(3, 1000), "logits", top_k=50, top_p=0.9),
    host.rmsnorm(256),
    host.decode_run(DECODE),
    host.decode_by_attention(DECODE),
    host.decode_plan(DECODE, tables_on_host=True),
    host.decode_plan(DECODE, tables_on_host=False),
]
TREES = replace(PAGED, q_lens=[6, 6], kv_lens=[45, 6], mask="tree")
PREFIXED = replace(DECODE, kv_lens=[45, 64, 33], shared_pages=2)
VARIANTS = [
    prefill.prefill("ragged window", replace(RAGGED, window=20)),
    prefill.prefill("random mask", replace(RAGGED, mask="random")),
    prefill.prefill("paged fp8", replace(PAGED, fp8_kv=True)),
    prefill.prefill("trees", TREES),
    decode.decode("decode window fp16", replace(DECODE, window=20, dtype=torch.float16)),
    decode.decode("decode fp8", replace(DECODE, fp8_kv=True)),
    variants.cascade("cascade", PREFIXED),
]


@pytest.fixture(autouse=True)
def _few_repeats(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 2)
    monkeypatch.setattr(timers, "HOST_BATCH", 1)


def spoiled(setup, spoil):
    def spoiled_setup(device):
        call = setup(device)
        return lambda *inputs: spoil(call(*inputs))

    return spoiled_setup


def broken(device):
    raise RuntimeError("unsupported shape")


@pytest.fixture
def bench(monkeypatch):
    """Runs a command with the CPU posing as an H100, and `rows` as the fixed rows."""
    monkeypatch.setattr(cli, "_machine", lambda: Machine(CPU, "NVIDIA H100 80GB HBM3", None))

    def invoke(rows, *arguments):
        monkeypatch.setattr(cli, "fixed_rows", lambda groups=NAMES: [row for row in rows if row.group in groups])
        return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)

    return invoke


def silu(tokens, **changes):
    row = norm.silu_and_mul(tokens, 64)
    return replace(row, **{"peers": {"twin": row.ours}, **changes})


def read_csv(folder):
    with (folder / "h100.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("row", TINY + VARIANTS, ids=lambda row: row.name)
def test_right_outputs_are_timed(row, device):
    measured = measure(replace(row, peers={"twin": row.ours}), device)
    assert measured.untimed == {}
    assert list(measured.times_us) == ["ours", "twin"]
    assert bool(measured.kernels) == (device.type == "cuda" and "plan" not in row.name)


@pytest.mark.parametrize("row", TINY[:4] + VARIANTS, ids=lambda row: row.name)
def test_flashinfer_is_called_by_the_names_that_we_share(row, monkeypatch):
    for module in "flashinfer", "flashinfer.decode":
        monkeypatch.setitem(sys.modules, module, fi_attention)
    measured = measure(row, CPU, skip=lambda peer: not peer.startswith("fi-"))
    assert [why for why in measured.untimed.values() if why.reason != "skipped"] == []
    assert measured.fastest_peer.startswith("fi-")


def test_each_row_meets_the_peers_that_support_it():
    peers = {row.name: " ".join(row.peers) for row in TINY + VARIANTS}
    assert peers["ragged"] == peers["paged"] == peers["ragged window"] == "fi-fa2 fi-fa3 fa4"
    assert peers["random mask"] == peers["paged fp8"] == "fi-fa2"
    assert peers["trees"] == peers["decode fp8"] == "fi-fa2 fi-xqa"
    assert peers["decode"] == "fi-fa2 fi-fa3 fi-xqa"
    assert peers["cascade"] == "fi-cascade fi-fa2 fi-xqa"
    assert "cudnn" in prefill.causal_prompts(2, 8, 4, 2).peers


@pytest.mark.parametrize(
    ("problem", "change"),
    [
        (replace(PAGED, window=8), {"window": 9}),
        (replace(RAGGED, mask="random"), {"mask": "causal"}),
        (TREES, {"mask": "causal"}),
    ],
)
def test_the_check_knows_which_keys_are_visible(problem, change):
    row, other = prefill.prefill("right", problem), prefill.prefill("other", replace(problem, **change))
    assert measure(replace(row, ours=other.ours, peers={}), CPU).untimed["ours"].reason == "wrong"


def test_only_xqa_may_round_its_queries_to_fp8():
    row = decode.decode("fp8", replace(DECODE, fp8_kv=True))

    def coarse(device):
        call = row.ours(device)
        return lambda q, k, v: call(q.to(FP8).to(q.dtype), k, v)

    measured = measure(replace(row, ours=coarse, peers={"fi-fa2": coarse, "fi-xqa": coarse}), CPU)
    assert list(measured.times_us) == ["fi-xqa"]
    wrong = spoiled(row.ours, lambda output: output.roll(1, 0))
    assert measure(replace(row, peers={"fi-xqa": wrong}), CPU).untimed["fi-xqa"].reason == "wrong"


@pytest.mark.parametrize(("arguments", "forbidden"), [([], "1"), (["--build-peers"], "")])
def test_flashinfer_builds_only_when_allowed_and_we_always_may(arguments, forbidden, bench, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "")
    row, seen = silu(1), {}

    def watched(label):
        def setup(device):
            seen[label] = os.environ["FLASHINFER_DISABLE_JIT"]
            return row.ours(device)

        return setup

    bench([replace(row, ours=watched("ours"), peers={"fi": watched("fi")})], "run", "--results", tmp_path, *arguments)
    assert seen == {"ours": "", "fi": forbidden}


def nudge_last_row(output):
    output[-1] *= 1.1
    return output


@pytest.mark.parametrize(
    ("row", "spoil"),
    [
        *((row, nudge_last_row) for row in (*TINY[:4], TINY[5], TINY[7])),
        (TINY[0], lambda output: output.index_fill(0, torch.tensor([150]), torch.nan)),
        (TINY[4], lambda outputs: (nudge_last_row(outputs[0]), outputs[1])),
        (TINY[4], lambda outputs: (outputs[0], nudge_last_row(outputs[1]))),
        (TINY[6], lambda tokens: tokens.roll(1)),
        (TINY[6], lambda tokens: tokens - 1000),
    ],
)
def test_a_wrong_output_is_not_timed(row, spoil):
    measured = measure(replace(row, ours=spoiled(row.ours, spoil), peers={"right": row.ours}), CPU)
    assert measured.untimed["ours"].reason == "wrong"
    assert list(measured.times_us) == ["right"]


def test_a_wrong_plan_is_not_timed():
    one_key_short = host.decode_plan(replace(DECODE, kv_lens=[45, 16, 2]), tables_on_host=True)
    assert measure(replace(TINY[-1], ours=one_key_short.ours, peers={}), CPU).untimed["ours"].reason == "wrong"


def test_a_peer_without_a_time_is_never_beaten(bench, tmp_path):
    right = silu(1).ours
    peers = {
        "a": lambda device: __import__("no_such_peer"),
        "b": broken,
        "c": spoiled(right, nudge_last_row),
        "d": right,
    }
    outcome = bench([silu(1, peers=peers)], "run", "--skip-peers", "d", "--results", tmp_path)
    assert outcome.exit_code == 0
    assert "unsupported shape" in outcome.output
    (line,) = read_csv(tmp_path)
    assert (line["peer"], line["peer_us"]) == ("", "")
    write_report(tmp_path, tmp_path / "page.md")
    assert "| - | - | - | d skipped, a absent, b failed, c wrong |" in (tmp_path / "page.md").read_text()


def test_our_failure_fails_the_run_after_the_other_rows(bench, tmp_path):
    bench([silu(1)], "run", "--results", tmp_path)
    rows = [silu(1, ours=spoiled(silu(1).ours, nudge_last_row)), silu(2, ours=broken), silu(3)]
    outcome = bench(rows, "run", "--results", tmp_path)
    assert outcome.exit_code == 1
    assert "wrong in: silu_and_mul 1x64; silu_and_mul 2x64\n" in outcome.output
    assert [bool(line["ours_us"]) for line in read_csv(tmp_path)] == [False, False, True]


def test_a_partial_run_changes_only_its_rows(bench, tmp_path):
    rows = [silu(1), silu(2), silu(3, name="odd (a+b")]
    bench(rows, "run", "norm", "--rows", "(a+b", "--rows", r"2x\d+", "--results", tmp_path)
    second, third = read_csv(tmp_path)
    assert list(second) == ["group", "row", "floor_us", "ours_us", "peer", "peer_us"]
    bench(rows, "run", "--rows", "[12]x", "--skip-peers", ".", "--results", tmp_path)
    lines = read_csv(tmp_path)
    assert [(line["row"], line["peer"]) for line in lines[:2]] == [(rows[0].name, ""), (rows[1].name, "")]
    assert (second["peer"], lines[2]) == ("twin", third)


def test_a_filter_that_matches_nothing_lists_the_rows(bench):
    outcome = bench([silu(1)], "run", "--rows", "gelu")
    assert outcome.exit_code == 2
    assert "silu_and_mul 1x64" in outcome.output


@pytest.mark.parametrize("arguments", [[], ["run"], ["fresh"]])
def test_timing_says_that_it_needs_a_gpu(arguments, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        outcome = CliRunner().invoke(cli.main, arguments)
    assert outcome.exit_code == 1
    assert "needs an NVIDIA GPU" in outcome.output


def test_contenders_take_turns(monkeypatch):
    monkeypatch.setattr(timers, "ROUNDS", 6)
    calls = []
    sets = [(torch.empty(0),)]
    timers.time_in_turns({name: timers.HostTimer(lambda _, name=name: calls.append(name), sets, CPU) for name in "abc"})
    rounds = ["".join(calls[start : start + 3]) for start in range(0, 18, 3)]
    assert all(sorted(order) == list("abc") for order in rounds)
    assert len(set(rounds)) > 1


def test_floors():
    floors = {row.name: round(row.floor_us("h100"), 1) for row in fixed_rows()}
    assert len(floors) == len(fixed_rows()), "results are kept by row name"
    assert floors["ragged causal 1x512 h32/8 d128"] == 3.5
    assert floors["ragged causal 2x4096 h16/16 d192"] == 214.7
    assert floors["chunk 512 on 32k h8/1"] == 85.2
    assert floors["mixed 1024 + 63 decodes on 4k"] == 363.9
    assert floors["decode skewed 1x64k+63x512 bf16"] == 133.5
    assert floors["decode skewed 1x64k+63x512 fp8"] == 66.8
    assert floors["decode 32x4k window1024"] == 44.8
    assert floors["ragged causal 1x8192 window1024"] == 161.1
    assert floors["ragged random mask 4x2048"] == 343.6
    assert floors["cascade 64x256 on a shared 16k"] == 44.7
    assert floors["fused_add_rmsnorm 16384x4096"] == 179.0
    assert floors["silu_and_mul 16384x14336"] == 469.8
    assert floors["top-k50 top-p.9 logits b64"] == 13.0


def test_a_dry_run_finds_the_kernels_of_every_row():
    rows = [row for row in fixed_rows() + drawn_rows(NAMES, seed=0, count=2) if "plan" not in row.name]
    rows = [row for row in rows if row.group != "gemm" or row.flops < 100 * row.nbytes]  # others may go to cuBLAS
    assert [row.name for row in rows if not kernels_of([row], fi_core.CARDS["h100"])] == []


def test_a_seed_repeats_its_draw():
    def names(groups, seed):
        return [row.name for row in drawn_rows(groups, seed, count=3) if row.group == "sampling"]

    assert names(NAMES, 1) == names(["sampling"], 1) != names(NAMES, 2)


def test_fresh_draws_fp8_caches_and_windows_now_and_then():
    for group in ("prefill", "decode"):
        names = [row.name for row in drawn_rows([group], seed=0, count=100)]
        for option in ("fp8", "window"):
            drawn = [name for name in names if option in name]
            assert 0 < len(drawn) < 30
            assert all("d128" in name and "bf16" in name for name in drawn)


def test_fresh_prints_its_seed_and_a_failure_first(bench, monkeypatch):
    seeds = []
    rows = [silu(1), silu(2, ours=broken)]
    monkeypatch.setattr(cli, "drawn_rows", lambda groups, seed, count: seeds.append(seed) or rows)
    outcome = bench([], "fresh")
    ranking = outcome.output.split(f"(seed {seeds[0]})\n")[1].splitlines()
    assert outcome.exit_code == 1
    assert ranking[0].endswith(rows[1].name) and ranking[1].endswith(rows[0].name)


def test_a_loss_to_a_peer_ranks_above_distance_from_the_floor():
    worst_first = [
        Result("g", "loses", 10.0, 12.0, "fi", 11.0),
        Result("g", "far from the floor", 10.0, 50.0, None, None),
        Result("g", "near the floor", 10.0, 20.0, "fi", 21.0),
    ]
    assert sorted(worst_first[::-1], key=cli.badness, reverse=True) == worst_first


@pytest.mark.parametrize(
    ("full_name", "card"),
    [("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA A100-SXM4-80GB", "a100"), ("NVIDIA L4", "nvidia-l4")],
)
def test_card_names(full_name, card):
    assert Machine(CPU, full_name, None).card == card


def test_report(tmp_path):
    (tmp_path / "h100.csv").write_text(
        "group,row,floor_us,ours_us,peer,peer_us\ng,one,1.00,2.00,fi,16.00\ng,two,0.00,4.00,fa4,2.00\ng,three,1.00,4.00,,\n"
    )
    (tmp_path / "h100.json").write_text('{"card": "A card", "versions": {"torch": "2.11"}, "untimed": {}}')
    (tmp_path / "h100.notes.md").write_text("### Short rows\n\n`two` is *short*.\n")
    for folder in ("first", "second"):
        write_report(tmp_path, tmp_path / folder / "page.md")
    page = (tmp_path / "first/page.md").read_text()
    assert "## A card\n\nWith torch 2.11." in page
    assert "Geometric mean 2.00 over 2 of 3 rows." in page
    assert "| one | 1.0 | 2.0 | fi | 16.0 | 8.00 |" in page
    assert "### Short rows\n\n`two` is *short*.\n" in page
    chart = (tmp_path / "first/page-h100.svg").read_text()
    assert ">2.00<" in chart
    assert chart == (tmp_path / "second/page-h100.svg").read_text()


def test_the_performance_page_is_current(tmp_path):
    write_report(ROOT / "tools/bench/results", tmp_path / "performance.md")
    committed = (ROOT / "docs/performance.md").read_bytes()
    assert committed == (tmp_path / "performance.md").read_bytes(), "run `hatch run bench report`"
    assert all((ROOT / "docs" / chart.name).exists() for chart in tmp_path.glob("*.svg"))
