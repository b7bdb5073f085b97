"""What holds for every definition. A new family joins these tests by listing its examples and templates."""

import ast
import importlib
import importlib.metadata
import inspect
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import fi_attention
import fi_core
import fi_trace
from fi_core import Call, flashinfer_api, ops
from fi_core.examples import Inputs
from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var, plugins
from fi_trace.definition import definition_of as as_json
from fi_trace.description import describe
from runtime_support import EXAMPLES
from trace_cases import CASES, NAMED, consumer, keywords, operator_calls, paged

each_case = pytest.mark.parametrize("example", CASES.values(), ids=list(CASES))
FAMILIES = [folder.name for folder in Path(__file__).parents[1].glob("packages/*/src/fi_*")]
FAMILIES = sorted({*FAMILIES, "fi_core.ops"} - {"fi_core", "fi_trace"})


def definition_of(example, device="meta"):
    call = example(Inputs(device))
    return fi_trace.fi_trace(call.func, **keywords(call))


def fresh_run(definition):
    namespace = {}
    exec(definition["reference"], namespace)
    return namespace["run"]


def bits(tensor):
    return tensor.flatten().contiguous().view(torch.uint8)


def names_in(folder):
    return sorted(file.name.removesuffix(".json") for file in folder.iterdir())


def test_every_operator_has_a_template_or_is_an_index_helper():
    installed = {name for name, op in fi_core.OPERATORS.items() if op.launcher.__module__.startswith("fi_")}
    assert plugins.templates().keys() == installed
    helpers = {name for name, template in plugins.templates().items() if template is None}
    for operator, arguments in (call for example in EXAMPLES.values() for call in operator_calls(example)):
        if operator.name in helpers:
            assert not any(arguments[name].is_floating_point() for name in operator.writes)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_public_function_has_fi_trace_and_an_example(family):
    module = importlib.import_module(family)
    values = (getattr(module, name) for name in module.__all__)
    functions = [x for x in (getattr(value, "run", value) for value in values) if inspect.isfunction(x)]
    shown = {getattr(x, "__func__", x) for x in (example(Inputs("meta")).func for example in EXAMPLES.values())}
    assert functions and [x for x in functions if not hasattr(x, "fi_trace")] == []
    assert [x for x in functions if x not in shown and not hasattr(x, "fi_function")] == []
    assert [x for x in functions if hasattr(x, "__wrapped__")] == []  # so tracing that is off costs nothing


@each_case
def test_run_equals_the_operator_in_the_consumers_hands(example, tmp_path):
    data, utils = consumer(), consumer("bench.utils")
    with fi_trace.record(tmp_path, tensors=True):
        example(Inputs("cpu"))()
    dataset = data.TraceSet.from_path(tmp_path)
    assert dataset.definitions
    for name, definition in dataset.definitions.items():
        [workload] = (trace.workload for trace in dataset.workloads[name])
        inputs = utils.gen_inputs(definition, workload, "cpu", utils.load_safetensors(definition, workload, tmp_path))
        before = [x.clone() for x in inputs if isinstance(x, torch.Tensor)]
        results = dict(zip(definition.outputs, tree_leaves(fresh_run(vars(definition))(*inputs)), strict=True))

        assert [list(x.shape) for x in results.values()] == definition.get_output_shapes(workload.axes)
        assert [x.dtype for x in results.values()] == definition.torch_output_dtypes
        [outputs] = tmp_path.glob(f"blob/outputs/*/{name}/*")
        for key, written in load_file(outputs).items():
            assert torch.equal(bits(results[key]), bits(written)), key
        after = [x for x in inputs if isinstance(x, torch.Tensor)]
        assert all(torch.equal(bits(x), bits(y)) for x, y in zip(before, after, strict=True))
        known = definition.const_axes | workload.axes | dict(zip(definition.inputs, inputs, strict=True))
        assert [text for text in definition.constraints if not eval(text, known)] == []


@each_case
def test_a_definition_is_complete_and_stands_alone(example):
    definition = definition_of(example)
    parts = [definition, *(x for key in ("axes", "inputs", "outputs") for x in definition[key].values())]
    assert all(part.get("description") for part in parts)
    declared = {*definition["axes"], *definition["inputs"], *definition["outputs"]}
    assert {word for part in parts for word in re.findall(r"[a-z]+_\w+", part["description"])} <= declared

    for node in ast.walk(ast.parse(definition["reference"])):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            module = getattr(node, "module", node.names[0].name)
            assert module.partition(".")[0] in {"torch", *sys.stdlib_module_names}
    operator = fi_core.OPERATORS[definition["fi_trace"]["operator"]]
    assert inspect.getsource(operator.reference) in definition["reference"]
    sources = definition["fi_trace"]["arguments"]  # an output that was passed as None has a value
    unreported = [name for name in operator.writes if sources[name].keys().isdisjoint({"output", "value"})]
    assert not unreported or re.fullmatch(r"fused_add_rmsnorm_h\d+", definition["name"])


def test_run_takes_an_absent_in_place_argument_as_none():
    x, residual = torch.randn(2, 3, 128).bfloat16()
    [(operator, arguments)] = operator_calls(lambda _: lambda: ops.gemma_fused_add_rmsnorm(x, residual, x[0]))
    assert "residual" in operator.writes
    definition = as_json(describe(Call(operator, arguments | {"residual": None})), "api")
    assert torch.equal(fresh_run(definition)(x, x[0]), ops.gemma_rmsnorm(x, x[0]))


def test_no_run_leaves_a_name_undefined_even_on_a_path_not_taken(tmp_path):
    pytest.importorskip("ruff")
    for definition in map(definition_of, CASES.values()):
        (tmp_path / f"{definition['name']}.py").write_text(definition["reference"])
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "-n", "--select=F821", tmp_path], check=True)


@each_case
def test_describing_changes_nothing_and_agrees_with_a_dump(example, tmp_path):
    call, untouched, random_state = example(Inputs("cpu")), example(Inputs("cpu")), torch.get_rng_state()
    with fi_trace.dump(tmp_path / "idle"):
        definition = fi_trace.fi_trace(call.func, save_dir=tmp_path / "asked", **keywords(call))
    assert not (tmp_path / "idle").exists() and torch.equal(random_state, torch.get_rng_state())
    for x, y in zip(tree_leaves(call.args), tree_leaves(untouched.args), strict=True):
        assert not isinstance(x, torch.Tensor) or torch.equal(bits(x), bits(y))

    with fi_trace.dump(tmp_path / "dumped"):
        example(Inputs("meta"))()
    saved = [json.loads((tmp_path / x / f"{definition['name']}.json").read_text()) for x in ("asked", "dumped")]
    assert saved == [definition, definition]


def other_values(value):
    if isinstance(value, torch.Tensor):
        return [value.to(torch.float64 if value.is_floating_point() else torch.int16)]
    return [not value] if isinstance(value, bool) else [value * 2 + 1] if isinstance(value, float) else []


def test_calls_that_share_a_name_share_a_definition():
    by_name = {}
    for operator, arguments in (call for example in CASES.values() for call in operator_calls(example)):
        changes = [{}, *({name: other} for name, value in arguments.items() for other in other_values(value))]
        for description in filter(None, (describe(Call(operator, arguments | change)) for change in changes)):
            definition = as_json(description, "api")
            assert by_name.setdefault(definition["name"], definition) == definition
    assert len(by_name) > 5 * len(CASES)


@pytest.mark.parametrize("name", NAMED)
def test_names(name):
    assert definition_of(NAMED[name])["name"] == name


PAGED = "k_cache:num_pages,page_size,num_kv_heads,head_dim v_cache:num_pages,page_size,num_kv_heads,head_dim"
PAGES = "kv_indptr:len_indptr kv_indices:num_kv_indices"
DECODE, PREFILL = (f"{rows},num_qo_heads" for rows in ("batch_size", "total_q"))
CANONICAL = {
    "gqa_paged_decode_h6_kv2_d64_ps1": (
        f"q:{DECODE},head_dim {PAGED} {PAGES} sm_scale: output:{DECODE},head_dim lse:{DECODE}"
    ),
    "gqa_paged_decode_h6_kv2_d64_ps4": (
        f"q:{DECODE},head_dim {PAGED} {PAGES} kv_last_page_len:batch_size sm_scale: "
        f"output:{DECODE},head_dim lse:{DECODE}"
    ),
    "gqa_paged_prefill_causal_h6_kv2_d64_ps1": (
        f"q:{PREFILL},head_dim {PAGED} qo_indptr:len_indptr {PAGES} sm_scale: output:{PREFILL},head_dim lse:{PREFILL}"
    ),
    "gqa_paged_prefill_causal_h6_kv2_d64_ps4": (
        f"q:{PREFILL},head_dim {PAGED} qo_indptr:len_indptr {PAGES} kv_last_page_len:batch_size sm_scale: "
        f"output:{PREFILL},head_dim lse:{PREFILL}"
    ),
    "gqa_ragged_prefill_causal_h6_kv2_d64": (
        f"q:{PREFILL},head_dim k:total_kv,num_kv_heads,head_dim v:total_kv,num_kv_heads,head_dim "
        f"qo_indptr:len_indptr kv_indptr:len_indptr sm_scale: output:{PREFILL},head_dim lse:{PREFILL}"
    ),
    "mla_ragged_prefill_causal_h4_qk192_vo128": (
        f"q:{PREFILL},qk_dim k:total_kv,num_kv_heads,qk_dim v:total_kv,num_kv_heads,vo_dim "
        f"qo_indptr:len_indptr kv_indptr:len_indptr sm_scale: output:{PREFILL},vo_dim lse:{PREFILL}"
    ),
    "rmsnorm_h4096": "hidden_states:batch_size,hidden_size weight:hidden_size output:batch_size,hidden_size",
    "fused_add_rmsnorm_h4096": (
        "hidden_states:batch_size,hidden_size residual:batch_size,hidden_size weight:hidden_size "
        "output:batch_size,hidden_size"
    ),
}


@pytest.mark.parametrize("name", CANONICAL)
def test_canonical_signatures(name):
    definition = definition_of(NAMED[name])
    tensors = definition["inputs"] | definition["outputs"]
    assert " ".join(f"{key}:{','.join(x['shape'] or ())}" for key, x in tensors.items()) == CANONICAL[name]
    assert definition["axes"].keys() == {axis for x in tensors.values() for axis in x["shape"] or ()}
    assert name.removeprefix("fused_add_").startswith(definition["op_type"] + "_")
    assert "rmsnorm" in name or "num_qo_heads % num_kv_heads == 0" in definition["constraints"]


def test_a_samplers_run_has_the_right_support_and_distribution():
    draws, probabilities = 4000, torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])
    logits = probabilities.log().expand(draws, 5)
    definition = ops.top_k_top_p_sampling_from_logits.fi_trace(logits=logits, top_k=4, top_p=0.8, seed=3)
    frequencies = fresh_run(definition)(logits, 4, 0.8, 3, 0).bincount(minlength=5) / draws
    expected = torch.tensor([0, 0.4, 0, 0.25, 0.2]) / 0.85
    assert ((frequencies - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_describing_draws_no_seed_and_writes_no_output():
    generator, lse = torch.Generator(), torch.ones(2, 4)
    state = generator.get_state()
    ops.top_k_top_p_sampling_from_logits.fi_trace(logits=torch.ones(2, 9), top_k=1, top_p=1.0, generator=generator)
    wrapper, indptr = fi_attention.BatchPrefillWithRaggedKVCacheWrapper(torch.empty(0)), torch.tensor([0, 2])
    wrapper.plan(indptr, indptr, 4, 4, 8)
    x = torch.ones(2, 4, 8).half()
    fi_trace.fi_trace(wrapper.run, q=x, k=x, v=x, lse=lse, lse_base="ln")
    assert torch.equal(generator.get_state(), state) and (lse == 1).all()


def test_a_call_too_large_for_any_machine_is_described():
    x = torch.ones(7168, dtype=torch.bfloat16).expand(2**40, 7168)
    assert ops.rmsnorm.fi_trace(input=x, weight=x[0], name="mine")["name"] == "mine"


def test_what_cannot_be_described_says_why():
    indptr, lengths = torch.tensor([0, 2]), torch.tensor([2])
    with pytest.raises(ValueError, match="get_batch_indices_positions has no template"):
        fi_attention.get_batch_indices_positions.fi_trace(append_indptr=indptr, seq_lens=lengths, nnz=2)
    with pytest.raises(ValueError, match="get_seq_lens has no template"):
        fi_attention.get_seq_lens.fi_trace(kv_indptr=indptr, kv_last_page_len=lengths, page_size=4)
    with pytest.raises(ValueError, match="has no template"):
        fi_trace.fi_trace(print)
    with pytest.raises(TypeError, match="by keyword"):
        ops.silu_and_mul.fi_trace(torch.ones(2))
    with pytest.raises(TypeError, match=r"fi_trace\(instance.run"):
        fi_attention.BatchDecodeWithPagedKVCacheWrapper(torch.empty(0)).run.fi_trace()


def test_a_dump_writes_once_and_skips_dry_runs(tmp_path):
    with fi_trace.dump(tmp_path):
        paged(Inputs("cpu"))()
        [file] = tmp_path.iterdir()
        file.unlink()
        paged(Inputs("cpu"), scale=0.1)()
        with fi_core.dry_run("a100"):
            NAMED["rmsnorm_h128"](Inputs("meta"))()
    assert names_in(tmp_path) == []


def test_a_dump_tells_apart_calls_whose_first_tensors_look_alike(tmp_path):
    q, cache = torch.randn(2, 4, 16), torch.randn(3, 2, 2, 16)
    indptr, ids, last = torch.tensor([0, 1, 2]), torch.tensor([0, 1]), torch.tensor([2, 2])
    batch = fi_attention.Batch.paged(indptr, ids, last)
    calls = [
        (q, cache, cache, batch),
        (q.half(), cache.half(), cache.half(), batch),
        (q, cache.transpose(1, 2), cache.transpose(1, 2), batch),
        (q, cache, cache, fi_attention.Batch.paged(indptr, ids.int(), last)),
        (q, cache, cache, fi_attention.Batch.paged(indptr, ids, last, q_indptr=indptr)),
        (q, cache, cache, fi_attention.Batch.from_table(ids[:, None], last)),
    ]
    with fi_trace.dump(tmp_path):
        for _ in range(2):
            for arguments in calls:
                fi_attention.attention(*arguments)
                fi_attention.attention(*arguments, out_scale=2.0)
    assert len(names_in(tmp_path)) == 2 * len(calls)


def test_a_new_seed_is_not_a_new_call_to_a_dump_but_is_to_other_observers(tmp_path, monkeypatch):
    logits, seeds = torch.randn(2, 50), []
    with fi_trace.dump(tmp_path):
        ops.top_k_top_p_sampling_from_logits(logits, 5, 0.9, seed=1)
        with monkeypatch.context() as patch:
            patch.setattr("fi_trace.watcher.Watcher.lookup", lambda *_: pytest.fail("looked the call up again"))
            ops.top_k_top_p_sampling_from_logits(logits, 5, 0.9, seed=2)
        with fi_core.observe(lambda call, proceed: seeds.append(call.arguments["seed"])):
            ops.top_k_top_p_sampling_from_logits(logits, 5, 0.9, seed=3)
    assert seeds == [3]


def test_a_dump_comes_before_a_kernel_that_fails(tmp_path):
    call = paged(Inputs("cpu"))
    call.args[3].page_ids[0] = 99
    with fi_trace.dump(tmp_path), pytest.raises(ValueError, match="page 99"):
        call()
    assert names_in(tmp_path) == ["gqa_paged_decode_h6_kv2_d64_ps4"]


def test_a_dump_sees_compiled_calls(tmp_path):
    call = NAMED["rmsnorm_h128"](Inputs("cpu"))
    with fi_trace.dump(tmp_path):
        torch.compile(lambda: call(), fullgraph=True, backend="aot_eager")()
    assert names_in(tmp_path) == ["rmsnorm_h128"]


def test_a_broken_plugin_is_named_and_the_others_load(monkeypatch):
    entries = importlib.metadata.entry_points(group=plugins.GROUP)
    broken = importlib.metadata.EntryPoint("rotten", "no_such_family.trace", plugins.GROUP)
    expected = plugins.templates()
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [broken, *entries, broken])
    with pytest.warns(UserWarning, match="rotten.*no_such_family") as caught:
        assert plugins.templates.__wrapped__() == expected
    assert len(caught) == 1


# A user's own function.

SHIFT = 0.25


def shifted(x):
    return x + SHIFT


def scaled_reference(x, keys, factor, bias, power=1):
    return shifted(x.float() ** power * factor + keys.sum() + (0 if bias is None else bias)).to(x.dtype)


def make_inputs(rows):
    return dict(x=torch.ones(rows, 6))


def template(**changes):
    parts = dict(
        axes={
            "rows": Var(),
            "width": Const(abbrev="w"),
            "half": Const(abbrev="", extract=lambda x: x["x"].shape[1] // 2),
        },
        inputs={
            "x": Tensor(["rows", "width"]),
            "keys": Tensor(["rows", "half"], param="pair", tuple_idx=0),
            "factor": Scalar(),
            "bias": Tensor(["width"], optional=True),
        },
        outputs={"y": Tensor(["rows", "width"])},
        reference=scaled_reference,
        init=make_inputs,
    )
    return TraceTemplate("scaled", **parts | changes)


def traced(trace):
    @flashinfer_api(trace=trace)
    def scaled(x, pair, factor=2.0, bias=None, power=1):
        return scaled_reference(x, pair[0], factor, bias, power)

    return scaled


X, PAIR = torch.arange(18.0).view(3, 6).bfloat16(), (torch.ones(3, 3).bfloat16(), None)


@pytest.mark.parametrize(
    ("options", "name"), [({}, "scaled_w6"), ({"bias": X[0]}, "scaled_w6_bias"), ({"power": 2}, "scaled_w6_power2")]
)
def test_a_users_function(options, name, tmp_path):
    function = traced(template())
    definition = function.fi_trace(x=X, pair=PAIR, **options)
    assert definition["name"] == name and definition["tags"] == [
        f"fi_api:{function.__module__}.{function.__qualname__}"
    ]
    assert function.fi_init is make_inputs and "def make_inputs" in definition["init"]
    with fi_trace.dump(tmp_path / "dump"), fi_trace.record(tmp_path / "dataset", tensors=True):
        result = function(X, PAIR, **options)
    assert json.loads((tmp_path / "dump" / f"{name}.json").read_text()) == definition
    inputs = [X, PAIR[0], 2.0, *[X[0]] * ("bias" in options)]
    assert torch.equal(fresh_run(definition)(*inputs), result)
    with fi_trace.applied({name: lambda x, *_: -x}):
        assert torch.equal(function(X, PAIR, **options), -X)
        assert torch.equal(torch.compile(function, fullgraph=True, backend="eager")(X, PAIR, **options), result)
    assert len(consumer().TraceSet.from_path(tmp_path / "dataset").workloads[name]) == 1


def test_a_dispatch_callable_chooses_from_a_methods_state(tmp_path):
    class Scaler:
        prefix = None

        @flashinfer_api(trace=lambda self, **_: self.prefix and template(name_prefix=self.prefix))
        def run(self, x, pair, factor):
            return x

    scaler = Scaler()
    assert fi_trace.fi_trace(scaler.run, x=X, pair=PAIR, factor=1) == {}
    with fi_trace.dump(tmp_path):
        for scaler.prefix in None, "decode", "prefill":
            scaler.run(X, PAIR, 1)
    assert names_in(tmp_path) == ["decode_w6", "prefill_w6"]


def uses_a_missing_helper(x, keys, factor, bias):
    return left_behind(x)  # noqa: F821


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (dict(reference=None), "needs a reference"),
        (dict(reference=uses_a_missing_helper), "uses left_behind"),
        (dict(name_prefix="../up"), "must be a plain name"),
        (dict(inputs={"x": Tensor(["rows"])}), r"x has shape \(3, 6\)"),
        (dict(inputs={"x": Tensor(["rows", "rows"])}), "x has rows = 6"),
        (
            dict(inputs={"factor": Scalar()}, outputs={"y": Tensor(["rows"], dtype="bool")}),
            "rows is a Var that no input",
        ),
        (dict(inputs={"factor": Scalar()}, outputs={"y": Tensor(["width"], dtype="bool")}), "width is a Const"),
        (dict(outputs={"y": Tensor([])}), "dtype of y"),
    ],
)
def test_a_failing_template_raises_when_asked_and_warns_once_in_a_dump(changes, complaint, tmp_path):
    function = traced(template(**changes))
    with pytest.raises(ValueError, match=complaint):
        function.fi_trace(x=X, pair=PAIR)
    with pytest.warns(RuntimeWarning, match="skips calls of .*scaled") as caught, fi_trace.dump(tmp_path / "dump"):
        results = [function(X, PAIR, factor) for factor in (2.0, 3.0)]
    assert len(caught) == 1 and torch.equal(results[0], function(X, PAIR)) and names_in(tmp_path) == []


def test_a_template_refuses_a_shared_name_and_an_undeclared_axis():
    with pytest.raises(ValueError, match="x is both an input and an output"):
        template(outputs={"x": Tensor(["rows", "width"])})
    with pytest.raises(ValueError, match="y has the dimension 'width / 2'"):
        template(outputs={"y": Tensor(["width / 2"])})


def first_bytes(x):
    return x[:, 0]


def test_packed_fp4_is_declared_as_its_bytes():
    parts = {"n": Var(), "k": Const()}, {"x": Tensor(["n", "k"])}, {"y": Tensor(["n"])}
    function = flashinfer_api(lambda x: x[:, 0], trace=TraceTemplate("packed", *parts, reference=first_bytes))
    raw = torch.arange(8, dtype=torch.int8).view(2, 4)
    definition = function.fi_trace(x=raw.view(torch.float4_e2m1fn_x2))
    assert (definition["name"], definition["inputs"]["x"]["dtype"]) == ("packed_k4_fp4e2m1fnx2", "int8")
    assert torch.equal(fresh_run(definition)(raw), raw[:, 0])


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/tracing.md").read_text(), re.DOTALL)
    (tmp_path / "manual.py").write_text("\n".join(blocks))
    runpy.run_path(tmp_path / "manual.py")
    assert names_in(tmp_path / "fi_trace_out") == ["rmsnorm_h7168"]
