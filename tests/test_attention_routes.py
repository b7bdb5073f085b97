"""Which kernels an H100 gets, by dry run. These also keep the GPU tests on the routes that they are meant for."""

import pytest
import torch

import fi_core
from attention_cases import (
    DECODE,
    DECODE_VARIANTS,
    HOPPER_CONFIGS,
    HOPPER_VARIANTS,
    PREFILL,
    Case,
    one_wave_case,
    planned,
    small_case,
)
from fi_attention import Batch, attention
from fi_core.jit import builder

CPU = torch.device("cpu")
DIRECT, PLANNER, MERGE = ["PrefillAttention"], ["plan_pieces", "PrefillAttention"], ["merge_splits"]


@pytest.fixture(autouse=True)
def _cute_dsl():
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")


def route(q, k, v, batch, **options):
    """The kernels in order, and the rows of the prefill kernel's tile."""
    with fi_core.dry_run("h100") as specs:
        attention(q, k, v, batch, **options)
    rows = next((spec.constants["rows"] for spec in specs if spec.name == "PrefillAttention"), None)
    return [spec.name for spec in specs], rows


def route_of(case):
    return route(case.q, case.k, case.v, case.batch, **case.options())


@pytest.mark.parametrize("config", [DECODE, *DECODE_VARIANTS], ids=str)
def test_decoding_is_one_launch(config):
    assert route_of(small_case(config, CPU))[0] == ["DecodeAttention"]


@pytest.mark.parametrize("twin", planned(HOPPER_CONFIGS + HOPPER_VARIANTS), ids=str)
def test_idle_requests_add_the_planner_and_keep_the_kernel(twin):
    direct, rows = route_of(Case(twin._replace(idle=0), [2, 1], [70, 1], CPU, kv_heads=1))
    assert direct == DIRECT
    assert (rows > 64) == twin.batch_invariant
    assert route_of(Case(twin, [2, 1], [70, 1], CPU, kv_heads=1)) == (PLANNER, rows)


@pytest.mark.parametrize(("requests", "kernels"), [(3, DIRECT), (31, DIRECT), (32, PLANNER)])
def test_up_to_31_requests_split_their_keys_with_no_planner(requests, kernels):
    assert route_of(one_wave_case(PREFILL, CPU, requests))[0] == kernels + MERGE


@pytest.mark.parametrize(
    ("tokens", "requests", "keys", "has_q_indptr", "expected"),
    [
        pytest.param(128, 1, 128, True, (DIRECT, 64), id="a short prompt"),
        pytest.param(512, 1, 512, True, (DIRECT, 128), id="a prompt that fills the card"),
        pytest.param(640, 2, 640, True, (DIRECT, 128), id="whole prompts are not split"),
        pytest.param(780, 12, 780, True, (PLANNER, 64), id="prompts that would leave tall tiles empty"),
        pytest.param(8192, 1, 8192, True, (PLANNER, 128), id="a long prompt"),
        pytest.param(64, 1, 65_536, True, (DIRECT + MERGE, 128), id="a chunk on a long prefix"),
        pytest.param(4096, 8, 65_536, True, (PLANNER + MERGE, 128), id="many chunks"),
        pytest.param(64 * 8, 64, 65_536, False, (PLANNER + MERGE, 64), id="drafts"),
        pytest.param(64 * 8, 64, 65_536, True, (PLANNER + MERGE, 64), id="drafts that only the device can confirm"),
        pytest.param(64 * 8 + 1, 64, 65_536, True, (PLANNER + MERGE, 128), id="a chunk among decodes"),
    ],
)
def test_shapes_choose_the_planner_and_the_tile(tokens, requests, keys, has_q_indptr, expected):
    q, k = (torch.empty(*shape, 128, dtype=torch.bfloat16, device="meta") for shape in [(tokens, 32), (keys, 8)])
    indptr = torch.empty(requests + 1, dtype=torch.int32, device="meta")
    assert route(q, k, k, Batch.ragged(indptr, indptr if has_q_indptr else None), causal=True) == expected


def prompts(tokens, requests, keys=None, size=128, kv_dtype=torch.bfloat16):
    q = torch.empty(tokens, 32, size, dtype=torch.bfloat16, device="meta")
    k = torch.empty(keys or tokens, 8, size, dtype=kv_dtype, device="meta")
    indptr = torch.empty(requests + 1, dtype=torch.int32, device="meta")
    return q, k, k, Batch.ragged(indptr, indptr)


@pytest.mark.parametrize(("tokens", "requests"), [(396, 12), (320, 5), (200, 31)])
def test_short_whole_prompts_skip_the_hopper_kernel(tokens, requests):
    assert route(*prompts(tokens, requests), causal=True)[0] == ["attend_directly"]
    assert "PrefillAttention" in route(*prompts(tokens, requests), causal=True, batch_invariant=True)[0]


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(prompts(60, 2), id="short tiles need no planner"),
        pytest.param(prompts(396, 6), id="longer prompts"),
        pytest.param(prompts(520, 12), id="one prompt might be long"),
        pytest.param(prompts(200, 32), id="too many requests"),
        pytest.param(prompts(500, 31), id="more than one wave"),
        pytest.param(prompts(396, 12, keys=500), id="a prefix"),
        pytest.param(prompts(396, 12, size=256), id="wide heads"),
        pytest.param(prompts(396, 12, kv_dtype=torch.float8_e4m3fn), id="FP8"),
    ],
)
def test_other_small_batches_keep_the_hopper_kernel(arguments):
    assert "PrefillAttention" in route(*arguments, causal=True)[0]


@pytest.mark.parametrize("config", HOPPER_CONFIGS + HOPPER_VARIANTS, ids=str)
def test_the_small_cases_keep_the_hopper_kernel(config):
    assert "PrefillAttention" in route_of(small_case(config, CPU))[0]
