"""Swapping a kernel by the name of its definition."""

import json

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fi_trace
from fi_core import Operator, ops
from fi_core.examples import Inputs
from fi_trace import Solution
from fi_trace.replay import load_run
from runtime_support import output_of, start_python
from trace_cases import CASES, NAMED, command, consumer, keywords

NORM = "rmsnorm_h128"


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    fi_trace.disable_apply()


def solution(body, definition=NORM, name="mine", **spec):
    return {
        "name": name,
        "definition": definition,
        "author": "me",
        "spec": {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::run", **spec},
        "sources": [{"path": "main.py", "content": body}, {"path": "lib/sign.py", "content": "SIGN = -1"}],
    }


NEGATE = solution("from .lib.sign import SIGN\ndef run(x, weight, out):\n    out.copy_(SIGN * x)")


def save(folder, value):
    file = folder / "solutions/me" / f"{value['name']}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))
    return file


def outcome(call):
    tensors = (x for x in tree_leaves((call(), call.args, call.keywords)) if isinstance(x, torch.Tensor))
    return [x.flatten().contiguous().view(torch.uint8) for x in tensors]


@pytest.mark.parametrize("takes_outputs", [False, True], ids=["callable", "solution with destinations"])
@pytest.mark.parametrize("example", CASES.values(), ids=list(CASES))
def test_a_definitions_own_run_stands_in_for_the_operator(example, takes_outputs):
    call = example(Inputs("cpu"))
    definition = fi_trace.fi_trace(call.func, **keywords(call))
    name, count = definition["name"], len(definition["inputs"])
    into = f"""
def into(*tensors):
    results = run(*tensors[:{count}])
    for out, result in zip(tensors[{count}:], results if isinstance(results, tuple) else [results], strict=True):
        out.copy_(result)
"""
    with_outputs = solution(definition["reference"] + into, name, entry_point="main.py::into")
    with fi_trace.applied({name: with_outputs if takes_outputs else load_run(definition["reference"])}):
        swapped = outcome(call)
    assert fi_trace.stats()["hits"] == {name: 1}
    torch.testing.assert_close(swapped, outcome(example(Inputs("cpu"))), rtol=0, atol=0)


def test_hits_are_swapped_misses_run_ours_and_both_are_traced(device, tmp_path):
    hit, miss = NAMED[NORM](Inputs(device)), NAMED["rmsnorm_h4096"](Inputs(device))
    expected, out = [hit(), miss()], torch.empty_like(hit.args[0])
    with fi_trace.dump(tmp_path):
        fi_trace.enable_apply({NORM: lambda x, weight: -x})
        assert fi_trace.is_enabled() and hit(out=out) is out and torch.equal(out, -hit.args[0])
        assert torch.equal(miss(), expected[1])
    fi_trace.disable_apply()
    assert not fi_trace.is_enabled() and torch.equal(hit(), expected[0])
    assert fi_trace.stats() == {"hits": {NORM: 1}, "misses": {"rmsnorm_h4096": 1}}
    assert len(list(tmp_path.iterdir())) == 2


def test_ours_does_not_also_run_for_an_output_that_was_not_asked_for(monkeypatch):
    x = torch.ones(2, 128, dtype=torch.bfloat16)
    monkeypatch.setattr(Operator, "_run", lambda *_: pytest.fail("ours ran as well"))
    with fi_trace.applied({"gemma_rmsnorm_h128": lambda x, weight: -x}):  # its operator can also write scales
        assert torch.equal(ops.gemma_rmsnorm(x, x[0]), -x)


def test_the_canonical_fused_norm_still_updates_its_residual():
    call = NAMED["fused_add_rmsnorm_h4096"](Inputs("cpu"))
    x, residual = (tensor.clone() for tensor in call.args[:2])
    with fi_trace.applied({"fused_add_rmsnorm_h4096": lambda x, residual, weight: residual}):
        call()
    assert torch.equal(call.args[0], residual) and torch.equal(call.args[1], x + residual)


@pytest.mark.parametrize("form", ["dict", "file", "folder", "consumer"])
def test_each_form_of_solution(form, tmp_path):
    call = NAMED[NORM](Inputs("cpu"))
    with fi_trace.record(tmp_path):
        call()
    command("replay", tmp_path, "--device", "cpu")  # adds a solution of its own, which apply passes over
    file = save(tmp_path, NEGATE)
    replacements = {
        "dict": lambda: {NORM: NEGATE},
        "file": lambda: {NORM: Solution.from_file(file)},
        "folder": lambda: tmp_path,
        "consumer": lambda: {NORM: consumer().Solution.model_validate(NEGATE)},
    }
    with fi_trace.applied(replacements[form]()):
        assert torch.equal(call(), -call.args[0])


def test_the_environment_applies_a_folder_and_a_bad_file_only_warns(tmp_path):
    save(tmp_path, NEGATE).with_name("cut.json").write_text('{"name": ')
    script = """
import torch, fi_trace, fi_core.ops
x = torch.ones(1, 128).bfloat16()
print(fi_core.ops.rmsnorm(x, x[0]).sum())
"""
    output = output_of(start_python("-c", script, FLASHINFER_TRACE_APPLY=1, FLASHINFER_TRACE_APPLY_PATH=tmp_path))
    assert "tensor(-128." in output and "solutions/me/cut.json: JSON is malformed" in output


@pytest.mark.gpu
def test_a_swap_is_captured():
    call, graph = NAMED[NORM](Inputs("cuda")), torch.cuda.CUDAGraph()
    with fi_trace.applied({NORM: NEGATE}), torch.cuda.graph(graph):
        out = call()
    call.args[0].normal_()
    graph.replay()
    assert torch.equal(out, -call.args[0])


@pytest.mark.parametrize(
    ("replacement", "error", "complaint"),
    [
        (lambda x, weight: 1 / 0, ZeroDivisionError, "division"),
        (lambda x, weight: weight, ValueError, r"returned \[\(\(128,\), 'bfloat16'\)\], but must return"),
        (lambda x, weight: x.float(), ValueError, "float32"),
        (7, TypeError, "must be a callable or a Solution"),
        (solution("pass", "other"), ValueError, "is a solution of other"),
        (solution("pass", language="cuda"), ValueError, "spec.language is 'cuda'"),
        (NEGATE | {"sources": [{"path": "../main.py", "content": "pass"}]}, ValueError, r"sources\[0\].path"),
    ],
)
def test_a_bad_replacement_raises(replacement, error, complaint):
    with pytest.raises(error, match=complaint), fi_trace.applied({NORM: replacement}):
        NAMED[NORM](Inputs("cpu"))()


def test_a_folder_needs_one_solution_for_a_definition(tmp_path):
    with pytest.raises(ValueError, match="no solutions/ folder"):
        fi_trace.enable_apply(tmp_path)
    for name in "first", "second":
        save(tmp_path, NEGATE | {"name": name})
    with pytest.raises(ValueError, match=f"both first and second for {NORM}"):
        fi_trace.enable_apply(tmp_path)


def test_a_fused_norm_that_works_in_place_adds_to_the_residual_once():
    def in_place(hidden_states, residual, weight):
        ops.fused_add_rmsnorm(hidden_states, residual, weight, 1e-5)
        return hidden_states

    swapped, ours = (NAMED["fused_add_rmsnorm_h4096"](Inputs("cpu")) for _ in range(2))
    with fi_trace.applied({"fused_add_rmsnorm_h4096": in_place}):
        swapped()
    ours()
    assert fi_trace.stats()["hits"] and all(map(torch.equal, swapped.args, ours.args))


def test_compiled_calls_are_swapped_and_an_inner_block_keeps_the_outer_counts():
    call = NAMED["rmsnorm_h128"](Inputs("cpu"))
    compiled = torch.compile(lambda: call(), fullgraph=True, backend="aot_eager")
    with fi_trace.applied({"rmsnorm_h128": lambda x, weight: -x}):
        assert torch.equal(compiled(), -call.args[0])
        with fi_trace.applied({}):
            ours = compiled()
        assert torch.equal(compiled(), -call.args[0])
    assert torch.equal(ours, call()) and fi_trace.stats() == {"hits": {"rmsnorm_h128": 2}, "misses": {}}
