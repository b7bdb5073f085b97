import importlib
import importlib.util
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.specifiers import SpecifierSet

import fi_attention
import flashinfer
from fi_compat.listing import tables
from fi_compat.table import EXPORTS, PLACEHOLDERS
from fi_core import ops
from flashinfer import autotuner, utils

PAGE = Path(__file__).parents[3] / "docs/migration.md"


@pytest.mark.parametrize("name", EXPORTS)
def test_every_name_of_the_table_resolves(name):
    module = importlib.import_module(name)
    assert [x for x in module.__all__ if not hasattr(module, x)] == []


def test_names_are_the_families_own_objects():
    importlib.import_module("flashinfer.xqa")
    assert flashinfer.norm.rmsnorm is flashinfer.rmsnorm is ops.rmsnorm
    assert flashinfer.xqa is fi_attention.xqa  # not the submodule


def test_every_adapter_of_the_families_is_offered():
    offered = {name for names in EXPORTS.values() for name in names}
    for family in map(importlib.import_module, ["fi_core.ops", "fi_attention", "fi_gemm", "fi_moe", "fi_dllm"]):
        adapters = {x for x in family.__all__ if ".adapters" in getattr(getattr(family, x), "__module__", "")}
        assert adapters - offered == set()


def test_what_is_not_offered_is_absent_in_the_usual_ways():
    assert importlib.util.find_spec("flashinfer.moe_ep") is None
    assert not hasattr(flashinfer, "recurrent_kda")
    assert not hasattr(flashinfer.comm, "allreduce_fusion")
    with pytest.raises(ImportError):
        from flashinfer.comm import allreduce_fusion  # noqa: F401


def test_questions_that_models_ask_with_no_fallback_are_answered_no():
    from flashinfer.comm import init_tp_moe_finalize_rmsnorm, mnnvl

    ranks = mnnvl.TorchDistBackend(group=None)
    answers = [
        mnnvl.all_ranks_agree(ranks, mnnvl.is_multicast_supported(0)),
        init_tp_moe_finalize_rmsnorm(None),
        flashinfer.topk.can_implement_filtered_topk(),
    ]
    assert answers == [False] * 3
    with pytest.raises(NotImplementedError, match="local"):
        mnnvl.all_ranks_agree(ranks, True)


def test_a_placeholder_raises_when_it_is_called():
    found = [(module, name) for module, names in EXPORTS.items() for name in names if names[name] == PLACEHOLDERS]
    assert found
    for module, name in found:
        with pytest.raises(NotImplementedError, match="not offered"):
            getattr(importlib.import_module(module), name)(None)


def test_the_version_meets_the_pin_and_the_parsers_of_engines():
    assert flashinfer.__version__ in SpecifierSet("==0.7.8.post1")
    assert [int(part) for part in flashinfer.__version__.split(".")[:3]] == [0, 7, 8]


def test_the_migration_page_has_todays_tables():
    page = PAGE.read_text()
    assert page.endswith(f"\n\n{tables()}\n"), "end the page with the output of `python -m fi_compat table`"


def test_the_migration_page_asks_an_index_for_flashinfer_only_to_go_back():
    words = " ".join(re.findall(r"pip install ([^`#\n]*)", PAGE.read_text())).split()
    assert [x for x in words if re.match("fi[-_]|flashinfer", x)] == ["flashinfer-python==0.7.8.post1"]
    assert {x for x in words if x.startswith("-")} == {"--no-deps"}  # reinstalling or upgrading would replace torch


def test_the_helpers_answer_as_flashinfers_do():
    assert utils.get_trtllm_gen_multi_ctas_kv_counter_bytes(3, 4, 132) == 544
    assert utils.get_trtllm_gen_multi_ctas_kv_counter_bytes(8, 32, 132) == 1024
    sizes = [(64, 64), (192, 128), (192, 192), (128, 64), (512, 512)]
    assert [utils.is_fa3_prefill_head_dim_supported(*x) for x in sizes] == [True, True, False, False, False]
    assert list(map(utils.next_positive_power_of_2, [0, 1, 2, 3, 64, 65])) == [1, 1, 2, 4, 64, 128]


@pytest.mark.gpu
def test_the_helpers_describe_the_gpu():
    device = torch.device("cuda", 0)
    assert utils.get_device_sm_count(device) == torch.cuda.get_device_properties(0).multi_processor_count
    assert utils.device_support_pdl(device) == (utils.get_compute_capability(device)[0] >= 9)


def test_tuning_nests_lets_errors_through_and_keeps_an_existing_file(tmp_path):
    tuner, new, old = autotuner.AutoTuner.get(), tmp_path / "new/tuned.json", tmp_path / "old.json"
    old.write_text('{"gemm": 3}')
    with (
        pytest.raises(KeyError),
        flashinfer.autotune(True, cache=str(old), cuda_graph_profile_replays=2),
        flashinfer.autotune_v2(mode="replay", strict_replay=True) as report,
    ):
        raise KeyError
    for path in new, old:
        tuner.save_configs(str(path))
    loaded = tuner.load_configs(str(new))
    assert loaded is True and not report.misses and json.loads(old.read_text()) == {"gemm": 3}
    for group in "group", None:
        autotuner.set_autotune_process_group(group)
        assert autotuner.get_autotune_process_group() == group


def declared_function():
    tag = utils.supported_compute_capability
    checks = {"wide": tag([80, 90])(lambda x, backend: x > 0), "new": tag([100])(lambda x, backend: x > 10)}

    @utils.backend_requirement(checks, lambda x, backend: x < 100, lambda passed, x, backend: passed[::-1])
    def function(x, backend="auto"):
        return function.suitable_auto_backends if backend == "auto" else backend

    return function


def test_a_declared_function_checks_its_arguments():
    function = declared_function()
    results = [function(20), function(5), function(5, "wide"), function(5, "new", skip_check=True)]
    assert results == [["new", "wide"], ["wide"], "wide", "new"]
    for arguments in (5, "new"), (100, "wide"), (100,):
        with pytest.raises(ValueError, match="refused"):
            function(*arguments)
    for arguments in (5, "other"), (0,):
        with pytest.raises(utils.BackendSupportedError):
            function(*arguments)


def test_a_declared_function_checks_its_gpu():
    function = declared_function()
    assert function.is_backend_supported("new") and not function.is_backend_supported("new", 90)
    assert function.is_compute_capability_supported(80) and not function.is_compute_capability_supported(120)
    with mock.patch("fi_compat.support._capability", return_value=90):
        ranked = function(20)
        with pytest.raises(utils.BackendSupportedError, match="90"):
            function(20, "new")
    assert ranked == ["wide"]
