"""Datasets are users' data, which every later release must open, replay and add to.

`data/trace_dataset_v1` was recorded by fi-trace 0.1.0 from `trace_cases.NAMED`. Never record it again: a failure here
means that a change breaks stored datasets. It has every kind of stored argument, a solution and a trace.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fi_trace
from fi_core.examples import Inputs, specs_of
from fi_trace.dataset import Dataset, read_manifest
from fi_trace.inputs import inputs_of
from fi_trace.inputs import specs_of as specs_of_workload
from fi_trace.replay import load_run
from trace_cases import NAMED, command


def forget_optional_arguments(definition):
    """As if it were recorded before its operator had them."""
    arguments = definition["fi_trace"]["arguments"]
    for name, source in list(arguments.items()):
        if source == {"value": None} or name in ("out_scale", "check_nan"):
            del arguments[name]
    return definition


@pytest.fixture(params=["as stored", "with fewer arguments"])
def folder(request, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "data/trace_dataset_v1", tmp_path / "dataset")
    for file in folder.glob("definitions/*/*.json") if request.param == "with fewer arguments" else ():
        file.write_text(json.dumps(forget_optional_arguments(json.loads(file.read_text()))))
    return folder


def test_it_validates_and_replays(folder):
    assert "Valid: 8 definitions, 8 workloads, 1 solutions, 1 traces" in command("validate", folder)
    assert "8 of 8 workloads passed" in command("replay", folder, "--device", "cpu")


def test_it_builds_the_kernels_of_todays_calls(folder):
    dataset = Dataset(folder)
    for workload in dataset.workloads():
        assert specs_of_workload(dataset, workload, "a100") == specs_of(NAMED[workload.definition["name"]], "a100")


@pytest.mark.filterwarnings("error:fi-trace")
def test_todays_calls_are_recorded_under_its_definitions(folder):
    definitions = Dataset(folder).definitions
    with fi_trace.record(folder, tensors=True):
        for name in definitions:
            NAMED[name](Inputs("cpu"))()
    assert Dataset(folder).definitions == definitions
    assert read_manifest(Dataset(folder))["calls"] == dict.fromkeys(definitions, 2)
    assert "16 of 16 workloads passed" in command("replay", folder, "--device", "cpu")


def test_its_solution_still_calls_the_installed_operator(folder):
    dataset = Dataset(folder)
    [solution] = dataset.solutions().values()
    [workload] = (x for x in dataset.workloads() if x.definition["name"] == solution["definition"])
    inputs = inputs_of(dataset, workload, torch.device("cpu")).values()
    expected = load_run(workload.definition["reference"])(*inputs)
    torch.testing.assert_close(fi_trace.Solution(solution)(*inputs), expected)
