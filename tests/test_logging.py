"""FLASHINFER_LOGLEVEL."""

import re

import pytest
import torch
from safetensors.torch import load_file

import fi_core
from fi_core import api, call_log, flashinfer_api, ops, settings
from fi_core.examples import Inputs
from fi_core.observers import list_calls
from runtime_support import EXAMPLES, output_of, start_python
from trace_cases import command

X = torch.tensor([[1.0, -3.0, torch.nan, torch.inf, 5.0, 1.0]])


@pytest.fixture
def log_at(monkeypatch, capsys):
    """Starts the log as importing fi_core would, and returns a function that reads it."""

    def start(level):
        monkeypatch.setattr(call_log, "LEVEL", level)
        api.observe_as_the_environment_asks()
        return lambda: re.sub(r"(?m)^\[[-\d :.]+\] ", "", capsys.readouterr().out).splitlines()

    yield start
    fi_core.observers.active.clear()


def test_with_logging_off_the_decorator_returns_the_function():
    def function():
        pass

    assert flashinfer_api(function) is function and flashinfer_api()(function) is function


def test_level_1_names_the_public_call_of_each_operator(log_at):
    read = log_at(1)
    for example in EXAMPLES.values():
        call = example(Inputs("meta"))
        with list_calls() as operators:
            call()
        call()
        assert read() == [f"{call.func.__module__}.{call.func.__qualname__}"] * len(operators) != []


def test_level_3_adds_arguments_and_results(log_at):
    read = log_at(3)
    ops.silu_and_mul(X.expand(2, 6))
    out = "  out: shape=(2, 3) stride=(3, 1) dtype=torch.float32 device=cpu"
    name, given = "fi_core.ops.activation.silu_and_mul", "shape=(2, 6) stride=(0, 1) dtype=torch.float32 device=cpu"
    assert read() == [name, f"  input: {given}", out, f"{name} returned", out]


def test_level_5_adds_statistics(log_at, device, monkeypatch):
    monkeypatch.setattr(call_log, "_PIECE", 6)
    read = log_at(5)
    ops.silu_and_mul(torch.cat([X, X + 2]).to(device))
    _, input, unwritten, _, out = read()
    assert input.endswith("min=-3 max=7 mean=2 nan=2 inf=2") and "min=" not in unwritten and out.endswith("nan=2 inf=2")


@pytest.mark.gpu
def test_level_5_leaves_graph_capture_alone(log_at):
    x, graph = torch.ones(2, 6, device="cuda"), torch.cuda.CUDAGraph()
    expected, read = ops.silu_and_mul(x), log_at(5)
    with torch.cuda.graph(graph):
        out = ops.silu_and_mul(x)
    graph.replay()
    assert torch.equal(out, expected) and "not read during graph capture" in read()[1]


def test_a_users_function_is_logged_once_and_still_compiles(log_at):
    read = log_at(5)

    class Base:
        @flashinfer_api
        def run(self, pair, scale=2):
            return ops.silu_and_mul(pair[0])

    class Child(Base):
        @flashinfer_api
        def run(self, pair, scale=2):
            return super().run(pair, scale)

    pair = torch.ones(2), torch.ones(0, dtype=torch.float8_e4m3fn)
    result = Child().run(pair)
    name, _, given, scale, _, returned = read()
    assert name.endswith("Child.run") and given.count("shape=") == 2 and scale == "  scale: 2"
    assert returned.startswith("  return: shape=(1,)")
    assert torch.equal(torch.compile(Base().run, fullgraph=True, backend="aot_eager")(pair), result)
    assert read()[0] == "silu_and_mul"


def test_the_name_reaches_its_file_before_a_crash(tmp_path):
    script = """
import os, torch, fi_attention, fi_core
wrapper, indptr = fi_attention.BatchPrefillWithRaggedKVCacheWrapper(torch.ones(0)), torch.tensor([0, 1])
wrapper.plan(indptr, indptr, 1, 1, 8)
with fi_core.observe(lambda call, proceed: os._exit(0), innermost=True):
    wrapper.run(*torch.ones(3, 1, 1, 8).half())
"""
    process = start_python("-c", script, FLASHINFER_LOGLEVEL=1, FLASHINFER_LOGDEST=tmp_path / "log-%i")
    assert output_of(process) == ""
    lines = (tmp_path / f"log-{process.pid}").read_text().splitlines()
    assert [line.rpartition("Wrapper.")[2] for line in lines] == ["plan", "run"]


def test_level_10_saves_the_chosen_calls_for_replay(tmp_path):
    script = """
import torch
from fi_core import ops
for value in range(5):
    x = torch.full((2, 8), float(value))
    ops.rmsnorm(x, x[0]), ops.silu_and_mul(x), ops.fused_add_rmsnorm(x, x.clone(), torch.ones(8))
"""
    options = dict(DIR=tmp_path, MAX_COUNT=3, INCLUDE="*rmsnorm, gemm*", EXCLUDE="fused_*")
    variables = {f"FLASHINFER_DUMP_{name}": value for name, value in options.items()}
    assert "mean=4" in output_of(start_python("-c", script, FLASHINFER_LOGLEVEL=10, **variables))
    for kind, key in ("workloads", "hidden_states"), ("outputs", "output"):
        blobs = (tmp_path / "blob" / kind).rglob("*.safetensors")
        assert sorted(round(float(load_file(blob)[key].mean())) for blob in blobs) == [0, 1, 2]
    assert "3 of 3 workloads passed" in command("replay", tmp_path, "--device", "cpu")


def test_a_level_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("FLASHINFER_LOGLEVEL", "debug")
    with pytest.raises(ValueError, match="FLASHINFER_LOGLEVEL is 'debug'"):
        settings.log_level()
