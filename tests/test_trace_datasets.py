"""Recording, and the `fi-trace` command."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import fi_core
import fi_trace
from fi_attention import apply_rope_with_cos_sin_cache
from fi_core import ops
from fi_core.examples import Inputs, specs_of
from fi_core.jit import cache
from fi_trace import graphs, plugins, recording
from fi_trace.dataset import Dataset, read_manifest
from runtime_support import needs_compilers, output_of, start_python
from trace_cases import CASES, NAMED, command, consumer, operator_calls, paged

NORM, DECODE, ROPE = "rmsnorm_h128", "gqa_paged_decode_h6_kv2_d64_ps4", "rope_h1_kv1_d64_r64"
DEFINITION, WORKLOADS = f"definitions/gqa_paged/{DECODE}.json", f"workloads/gqa_paged/{DECODE}.jsonl"


@pytest.fixture
def dataset(tmp_path):
    with fi_trace.record(tmp_path / "a dataset"):
        for name in NORM, NORM, DECODE:
            NAMED[name](Inputs("cpu"))()
    return tmp_path / "a dataset"


def edit(file, change):
    value = json.loads(file.read_text())
    change(value)
    file.write_text(json.dumps(value))


def rotate(positions):
    x = torch.ones(len(positions), 64, dtype=torch.bfloat16, device=positions.device)
    return apply_rope_with_cos_sin_cache(positions, x, x, 64, torch.ones(512, 64, device=positions.device))


def stored_positions(folder):
    dataset = Dataset(folder)
    return [dataset.stored_tensors(workload)["positions"].tolist() for workload in dataset.workloads()]


def calls(folder):
    return read_manifest(Dataset(folder))["calls"]


def test_every_case_replays(device, tmp_path):
    if device.type == "cuda":
        fi_core.build(spec for example in CASES.values() for spec in specs_of(example, fi_core.card_of(device)))
    with fi_trace.record(tmp_path):
        for example in CASES.values():
            example(Inputs(device))()
    count = len(Dataset(tmp_path).workloads())
    assert count > len(NAMED) and f"{count} of {count} workloads passed" in command(
        "replay", tmp_path, "--device", device
    )
    assert f"{count} traces" in command("validate", tmp_path)


def test_the_demo_is_recorded_replayed_and_loaded_whole(device, tmp_path):
    demo = "-m", "fi_generate", "--random-weights", "--max-new-tokens", 6, "--device", device.type
    output_of(start_python("-m", "fi_trace", "record", "-o", tmp_path, "--budget-mb", 4, "--", sys.executable, *demo))
    dataset = Dataset(tmp_path)
    decodes = [x for x in dataset.workloads() if x.definition["name"].startswith("gqa_paged_decode")]
    last_page_lengths = {int(dataset.stored_tensors(x)["kv_last_page_len"][0]) for x in decodes}
    assert {1, 2, 3} <= last_page_lengths  # on a GPU, these steps ran in a graph
    assert len(dataset.definitions) == 11 and read_manifest(dataset)["over_budget"] == 0
    command("replay", tmp_path, "--device", device)
    if device.type == "cpu":
        loaded = consumer().TraceSet.from_path(tmp_path)
        assert loaded.definitions.keys() == loaded.workloads.keys() == dataset.definitions.keys()
        statuses = [trace.evaluation.status.value for traces in loaded.traces.values() for trace in traces]
        assert statuses == ["PASSED"] * len(dataset.workloads())


def test_the_consumer_runs_the_solution_that_replay_writes(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "cache"))
    command("replay", dataset, "--device", "cpu")
    loaded, builder = consumer().TraceSet.from_path(dataset), consumer("compile.builders").PythonBuilder()
    call = NAMED[NORM](Inputs("cpu"))
    assert torch.equal(builder.build(loaded.definitions[NORM], loaded.solutions[NORM][0])(*call.args), call())


def test_only_index_tensors_are_saved_and_repeats_are_counted(dataset):
    [blob] = dataset.glob("blob/**/*.safetensors")
    batch = paged(Inputs("cpu")).args[3]
    expected = dict(kv_indptr=batch.kv_indptr, kv_indices=batch.page_ids, kv_last_page_len=batch.last_page_len)
    torch.testing.assert_close(load_file(blob), expected)
    [row] = (line.split() for line in command("show", dataset).splitlines() if NORM in line)
    assert row == ["rmsnorm", NORM, "2", "1", "batch_size=3"]


def test_a_long_run_is_thinned_and_a_second_adds_nothing(tmp_path):
    for _ in range(2):
        with fi_trace.record(tmp_path, per_shape=3):
            for step in range(1, 41):
                rotate(torch.tensor([step], dtype=torch.int32))
    assert stored_positions(tmp_path) == [[1], [2], [3], [4], [8], [16], [32]]
    assert calls(tmp_path) == {ROPE: 80}


def test_the_budget_holds_across_runs(tmp_path):
    for first in 1, 100:
        with fi_trace.record(tmp_path, budget_mb=0.005):
            for tokens in range(first, first + 50):
                rotate(torch.arange(tokens))
    used = sum(
        file.stat().st_size for x in ("blob", "workloads") for file in (tmp_path / x).rglob("*") if file.is_file()
    )
    assert 0.004 < used / 2**20 <= 0.005
    assert f"budget was spent: {100 - len(stored_positions(tmp_path))}" in command("show", tmp_path)


def test_dry_meta_hidden_and_empty_calls_leave_no_workload(tmp_path):
    with fi_trace.record(tmp_path):
        NAMED[NORM](Inputs("meta"))()
        with fi_core.dry_run("a100"):
            NAMED[NORM](Inputs("cpu"))()
        with fi_core.unobserved():
            NAMED[NORM](Inputs("cpu"))()
        rotate(torch.arange(0, dtype=torch.int32))
    assert calls(tmp_path) == {ROPE: 1} and stored_positions(tmp_path) == []


def test_eight_ranks_share_a_folder_and_one_that_crashes_loses_no_file(tmp_path):
    script = """
import os, torch
from fi_core import observe, ops
ranks = []
for rank in range(8):
    if not (child := os.fork()):
        for width in range(8, 16):
            ops.rmsnorm(torch.ones(1 + rank % 2, width), torch.ones(width))
        with observe(lambda call, proceed: os._exit(1), innermost=True):
            ops.silu_and_mul(torch.ones(2, 8))
    ranks.append(child)
assert [os.waitpid(child, 0)[1] for child in ranks] == [256] * 8
"""
    variables = dict(FLASHINFER_TRACE_DUMP=1, FI_CORE_RECORD_WORKLOADS="dataset", OMP_NUM_THREADS=1)
    output_of(start_python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{script}", **variables))
    assert len(list((tmp_path / "fi_trace_out").iterdir())) == 9
    assert "9 definitions" in command("validate", tmp_path / "fi_trace_out")
    assert "9 definitions, 17 workloads" in command("validate", tmp_path / "dataset")


def test_forked_workers_add_their_counts(tmp_path):
    script = """
import multiprocessing, torch
from fi_core import ops
ops.silu_and_mul(torch.ones(2, 8))
for _ in range(2):
    worker = multiprocessing.get_context("fork").Process(target=ops.silu_and_mul, args=[torch.ones(2, 8)])
    worker.start()
    worker.join()
"""
    output_of(start_python("-c", script, FI_CORE_RECORD_WORKLOADS=tmp_path, OMP_NUM_THREADS=1))
    assert calls(tmp_path) == {"silu_and_mul_d4_fp32": 3}


def test_without_fi_trace_calls_work_and_tracing_says_to_install_it():
    script = """
import sys, torch
sys.modules["fi_trace"] = None
import fi_attention
from fi_core.ops import silu_and_mul
print(silu_and_mul(torch.zeros(2)))
try:
    silu_and_mul.fi_trace(input=torch.zeros(2))
except ModuleNotFoundError as error:
    print(error)
"""
    output = output_of(start_python("-c", script, FLASHINFER_TRACE_DUMP=1))
    assert "FLASHINFER_TRACE_DUMP needs the fi-trace package" in output
    assert "tensor([0.])\n.fi_trace needs the fi-trace package" in output


def test_tracing_that_is_off_imports_nothing():
    script = "import sys, fi_attention, fi_core.ops; print('fi_trace' in sys.modules, fi_core.observers.active)"
    assert output_of(start_python("-c", script, FLASHINFER_TRACE_DUMP=0, FLASHINFER_LOGLEVEL=0)) == "False []\n"


@pytest.mark.gpu
def test_graph_replays_are_recorded_with_the_values_that_each_call_saw(tmp_path):
    positions, graph = torch.zeros(2, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with fi_trace.record(tmp_path / "dataset"), fi_trace.dump(tmp_path / "dump"):
        with torch.cuda.graph(graph):
            for _ in range(3):
                rotate(positions)
            positions += 5
        assert (tmp_path / "dump" / f"{ROPE}.json").exists() and stored_positions(tmp_path / "dataset") == []
        for _ in range(2):
            graph.replay()
    graph.replay()
    assert positions.tolist() == [15, 15]
    assert stored_positions(tmp_path / "dataset") == [[0, 0], [5, 5]] and calls(tmp_path / "dataset") == {ROPE: 6}


def test_a_capture_stores_nothing_until_its_replay(tmp_path, monkeypatch):
    class Graph:
        """Runs the captured calls at once, and its replays run nothing."""

        def capture_begin(self):
            monkeypatch.setattr(recording, "is_capturing", lambda: True)

        def capture_end(self):
            monkeypatch.setattr(recording, "is_capturing", lambda: False)

        def replay(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(graphs, "_buffer", lambda device: torch.empty(64, dtype=torch.uint8))
    graph, replay, positions = Graph(), Graph.replay, torch.tensor([3, 4], dtype=torch.int32)
    with fi_trace.record(tmp_path):
        graph.capture_begin()
        for tensor in positions, positions, positions.repeat(9):  # the last does not fit in the buffer
            rotate(tensor)
        positions += 1
        graph.capture_end()
        assert stored_positions(tmp_path) == []
        graph.replay()
    assert stored_positions(tmp_path) == [[3, 4]] and calls(tmp_path) == {ROPE: 3} and Graph.replay is replay


def test_record_passes_on_the_exit_status_and_names_what_stops_it(tmp_path):
    process = start_python("-m", "fi_trace", "record", "-o", tmp_path, sys.executable, "-c", "exit(7)")
    process.communicate()
    assert process.returncode == 7
    assert "cannot run no-such-program" in command("record", "-o", tmp_path, "--", "no-such-program", status=1)
    (tmp_path / "fi_trace/manifest.json").write_text('{"version": 2}')
    assert "manifest.json: version is 2" in command("record", "-o", tmp_path, "--", "no-such-program", status=1)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda x: x["inputs"]["kv_indptr"].update(dtype="int64"), " has other inputs"),
        (lambda x: x["axes"]["page_size"].update(value=8), " has other inputs"),
        (lambda x: x.pop("inputs"), ": inputs is missing"),
    ],
)
def test_a_stored_definition_that_differs_gets_no_workload(dataset, change, complaint):
    edit(dataset / DEFINITION, change)
    (dataset / WORKLOADS).unlink()
    with pytest.warns(RuntimeWarning, match=DEFINITION + complaint), fi_trace.record(dataset):
        paged(Inputs("cpu"))()
    assert not (dataset / WORKLOADS).exists()


@needs_compilers
def test_build_makes_the_bundle_that_the_recorded_calls_need(tmp_path):
    example = NAMED[NORM]
    with fi_trace.record(tmp_path / "dataset"):
        example(Inputs("cpu"))()
    command("build", tmp_path / "dataset", "--card", "h100", "--bundle", tmp_path / "bundle")
    assert all(cache.read(tmp_path / "bundle" / cache.entry_name(spec)) for spec in specs_of(example, "h100"))


def helpers_specs(example, card):
    """Index helpers have no definition, so no dataset holds their calls."""
    calls = [call for call in operator_calls(example) if plugins.templates()[call.operator.name] is None]
    with fi_core.dry_run(card) as specs:
        for operator, arguments in calls:
            operator(*arguments.values())
    return set(specs)


@pytest.mark.parametrize("example", CASES.values(), ids=list(CASES))
def test_build_lists_the_kernels_of_the_recorded_call(example, tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr("fi_trace.cli.build_specs", lambda specs, bundle: built.extend(specs))
    with fi_trace.record(tmp_path):
        example(Inputs("cpu"))()
    needed = set(specs_of(example, "a100")) - helpers_specs(example, "a100")  # none for a product that goes to cuBLAS
    output = command("build", tmp_path, "--card", "a100", status=0 if needed else 1)
    assert set(built) == needed and (needed or "no workload that launches a kernel" in output)


def test_only_replay_executes_the_datasets_code(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("fi_trace.cli.build_specs", lambda specs, bundle: None)
    marker = tmp_path / "executed"
    edit(dataset / DEFINITION, lambda x: x.update(reference=f"{x['reference']}\nopen({str(marker)!r}, 'w').close()\n"))
    for arguments in ["show"], ["validate"], ["build", "--card", "a100"]:
        command(*arguments, dataset)
    assert not marker.exists()
    command("replay", dataset, "--device", "cpu")
    assert marker.exists()


@pytest.mark.parametrize(
    ("result", "status"),
    [("1.1 * q, q", "INCORRECT_NUMERICAL"), ("q[1:], q", "INCORRECT_SHAPE"), ("1 / 0", "RUNTIME_ERROR")],
)
def test_replay_reports_a_disagreement_and_goes_on(dataset, result, status):
    edit(dataset / DEFINITION, lambda x: x.update(reference=f"def run(q, *rest):\n    return {result}"))
    output = command("replay", dataset, "--device", "cpu", status=1)
    assert f"{WORKLOADS}:1: {status}" in output and "1 of 2 workloads passed" in output
    assert "2 traces" in command("validate", dataset)
    assert consumer().TraceSet.from_path(dataset).traces[DECODE][0].evaluation.status.value == status


@pytest.mark.parametrize(("factor", "status"), [(1.002, 0), (1.02, 1)])
def test_replay_allows_a_reference_that_rounds_its_result_the_error_of_bf16(tmp_path, factor, status):
    name = f"{DECODE}_out_dtype_fp16"
    with fi_trace.record(tmp_path):
        NAMED[name](Inputs("cpu"))()
    change = "out_scale=1.0,", f"out_scale={factor},"
    edit(tmp_path / f"definitions/gqa_paged/{name}.json", lambda x: x.update(reference=x["reference"].replace(*change)))
    assert ("INCORRECT_NUMERICAL" in command("replay", tmp_path, "--device", "cpu", status=status)) == bool(status)


def test_a_workload_stores_masks_and_device_scales_but_not_sinks(tmp_path):
    with fi_trace.record(tmp_path):
        for name in NAMED:
            if "sinks" in name or "device_scale" in name:
                NAMED[name](Inputs("cpu"))()
    stored = {key for blob in tmp_path.glob("blob/**/*.safetensors") for key in load_file(blob)}
    assert {"packed_mask", "mask_indptr", "device_scale", "device_out_scale"} <= stored and "sinks" not in stored


def blob_of(root):
    return next(root.glob("blob/**/*.safetensors"))


def cut(file):
    file.write_bytes(file.read_bytes()[:100])


def link_outside(file, root):
    file.symlink_to(shutil.move(file, root.parent / file.name))


def in_definition(change):
    return lambda root: edit(root / DEFINITION, change)


def in_arguments(change):
    return in_definition(lambda x: change(x["fi_trace"]["arguments"]))


def in_workload(change):
    return lambda root: edit(root / WORKLOADS, lambda line: change(line["workload"]))


BLOB = f"{WORKLOADS}:1: workload.inputs.kv_indptr"
FAULTS = {
    f"{DEFINITION}: JSON is malformed or cut short": lambda root: cut(root / DEFINITION),
    f"{DEFINITION}: JSON holds a list": lambda root: (root / DEFINITION).write_text("[]"),
    f"{DEFINITION}: the file is": lambda root: link_outside(root / DEFINITION, root),
    f"{DEFINITION}: axes is missing": in_definition(lambda x: x.pop("axes")),
    f"{DEFINITION}: inputs.q.dtype is 'uint8'": in_definition(lambda x: x["inputs"]["q"].update(dtype="uint8")),
    f"{DEFINITION}: inputs.q.shape[0] is 3": in_definition(lambda x: x["inputs"]["q"].update(shape=[3])),
    f"{DEFINITION}: reference is not valid Python": in_definition(lambda x: x.update(reference="def run(")),
    f"{DEFINITION}: inputs has the order": in_definition(lambda x: x.update(inputs=dict(sorted(x["inputs"].items())))),
    f"{DEFINITION}: tags is": in_definition(lambda x: x.update(tags=None)),
    f"{DEFINITION}: inputs.q.description is 3": in_definition(lambda x: x["inputs"]["q"].update(description=3)),
    f"{DEFINITION}: op_type is '../..'": in_definition(lambda x: x.update(op_type="../..")),
    f"{DEFINITION}: fi_trace.operator is 'warp'": in_definition(lambda x: x["fi_trace"].update(operator="warp")),
    f"{DEFINITION}: fi_trace.version is 2": in_definition(lambda x: x["fi_trace"].update(version=2)),
    f"{DEFINITION}: fi_trace.arguments has no argument for q": in_arguments(lambda x: x.pop("q")),
    f"{DEFINITION}: fi_trace.arguments.warp is": in_arguments(lambda x: x.update(warp={"value": 1})),
    f"{WORKLOADS}:1: JSON is malformed": lambda root: cut(root / WORKLOADS),
    f"{WORKLOADS}:1: workload.axes.batch_size is '3'": in_workload(lambda x: x["axes"].update(batch_size="3")),
    f"{WORKLOADS}:1: workload.inputs is": in_workload(lambda x: x["inputs"].pop("q")),
    f"{BLOB} is stored as [4]": in_workload(lambda x: x["axes"].update(len_indptr=9)),
    f"{BLOB}.tensor_key is 'x'": in_workload(lambda x: x["inputs"]["kv_indptr"].update(tensor_key="x")),
    f"{BLOB}.path is '../x', which leads outside": in_workload(lambda x: x["inputs"]["kv_indptr"].update(path="../x")),
    f"{BLOB}.path names a damaged file": lambda root: cut(blob_of(root)),
    "but there is no such file": lambda root: blob_of(root).unlink(),
    ".safetensors', which leads outside": lambda root: link_outside(blob_of(root), root),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_its_file_and_field_and_the_rest_is_processed(dataset, message):
    FAULTS[message](dataset)
    assert message in command("validate", dataset, status=1)
    output = command("replay", dataset, "--device", "cpu", status=1)
    assert message in output and "1 of 1 workloads passed" in output


def test_replay_writes_nothing_through_a_link(dataset, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (dataset / "traces").symlink_to(tmp_path / "elsewhere")
    assert "leads outside" in command("replay", dataset, "--device", "cpu", status=1)
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_a_byte_order_mark_and_crlf_read_the_same(dataset):
    before = command("show", dataset)
    for file in dataset.rglob("*.json*"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert command("show", dataset) == before
    command("replay", dataset, "--device", "cpu")


def test_an_empty_folder_and_bad_options_are_refused(tmp_path):
    assert "has no valid definition" in command("show", tmp_path, status=1)
    with pytest.raises(ValueError, match="budget_mb is 0"), fi_trace.record(tmp_path, budget_mb=0):
        ops.silu_and_mul(torch.ones(2))
    with pytest.raises(TypeError, match="must be a list of globs"), fi_trace.record(tmp_path, include="rmsnorm*"):
        ops.silu_and_mul(torch.ones(2))
    assert "--budget-mb" in command("record", "--budget-mb", "inf", "-o", tmp_path, "no-such-program", status=2)
