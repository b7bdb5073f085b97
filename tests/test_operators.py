"""What holds for every operator. A new family joins these tests by listing its examples."""

import contextlib
import ctypes
import threading

import pytest
import torch

import fi_attention
import fi_core
from fi_core import device_errors
from fi_core.examples import Inputs, compare, specs_of
from fi_core.jit.spec import argument_code
from fi_core.ops import rmsnorm
from fi_core.testing import assert_matches
from runtime_support import EXAMPLES, run_in_fresh_process
from stress_support import SeededInputs, tensors_in

each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))


@pytest.fixture(scope="module", autouse=True)
def _kernels_built_in_parallel():
    if torch.cuda.is_available():
        card = fi_core.card_of("cuda")
        with contextlib.suppress(fi_core.KernelUnavailableError):  # fails only the tests that need that kernel
            fi_core.build(spec for example in EXAMPLES.values() for spec in specs_of(example, card))


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def outcome(call, wrap=lambda function: function):
    """Every tensor that a caller can see after the call: its results, and the arguments that it may have changed."""
    return tensors_in(wrap(call.func)(*call.args, **call.keywords), call.args, call.keywords)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def recording_into(calls):
    def record(call, proceed):
        calls.append(call)
        proceed()

    return fi_core.observe(record)


def operator_calls(call):
    calls = []
    with recording_into(calls):
        call()
    return calls


def test_every_operator_has_an_example():
    called = {call.operator for example in EXAMPLES.values() for call in operator_calls(example(Inputs("meta")))}
    assert called == {op for op in fi_core.OPERATORS.values() if op.launcher.__module__.startswith("fi_")}


@each_example
def test_matches_its_reference(example, device):
    comparison = compare(example, device)
    assert comparison.error_ratio <= 1
    if device.type == "cuda":
        assert comparison.specs and set(comparison.specs) == set(specs_of(example, fi_core.card_of(device)))


@each_example
def test_a_dry_run_lists_kernels_and_changes_nothing(example):
    call, untouched = example(Inputs("cpu")), example(Inputs("cpu"))
    with fi_core.dry_run("a100") as specs:
        call()
    assert specs == specs_of(example, "a100")
    assert specs or specs_of(example, "h100")  # other cards leave some products to cuBLAS
    assert_same_bits(tensors_in(call.args, call.keywords), tensors_in(untouched.args, untouched.keywords))


@each_example
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiles_whole_with_the_same_bits(example, dynamic, device):
    def compile(function):
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")

    compiled_calls, eager_calls = [], []
    with recording_into(compiled_calls):
        compiled = outcome(example(Inputs(device)), compile)
    with recording_into(eager_calls):
        eager = outcome(example(Inputs(device)))
    assert_same_bits(compiled, eager)
    assert [call.operator for call in compiled_calls] == [call.operator for call in eager_calls]


def test_inductor_gives_the_same_bits(device):
    def run_all(calls):
        return [call() for call in calls]

    def outcomes(run):
        calls = [example(Inputs(device)) for example in EXAMPLES.values()]
        return tensors_in(run(calls), [(call.args, call.keywords) for call in calls])

    assert_same_bits(outcomes(torch.compile(run_all, fullgraph=True)), outcomes(run_all))


@pytest.mark.gpu
@each_example
def test_a_graph_replays_the_same_bits(example):
    expected = outcome(example(Inputs("cuda")))
    call, graph = example(Inputs("cuda")), torch.cuda.CUDAGraph()
    inputs = tensors_in(call.args, call.keywords)
    originals = [tensor.clone() for tensor in inputs]
    with torch.cuda.graph(graph):
        actual = outcome(call)
    for _ in range(3):
        for tensor in actual:
            tensor.zero_()
        for tensor, original in zip(inputs, originals, strict=True):
            tensor.copy_(original)
        graph.replay()
        assert_same_bits(actual, expected)


@pytest.mark.gpu
@each_example
def test_streams_share_no_scratch(example):
    expected = [outcome(example(SeededInputs("cuda", seed))) for seed in range(4)]
    calls, outcomes = [example(SeededInputs("cuda", seed)) for seed in range(4)], []
    torch.cuda._sleep(10_000_000)  # holds every stream back, so that they start together
    for call in calls:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outcomes.append(outcome(call))
    torch.cuda.synchronize()
    assert_same_bits(outcomes, expected)


@each_example
def test_mixed_devices_are_refused(example, device):
    elsewhere = "cpu" if device.type == "cuda" else "meta"
    for operator, arguments in operator_calls(example(Inputs(device))):
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                with pytest.raises(ValueError, match=rf"{operator.name}: (.* with )?{name}\b"):
                    operator(*(arguments | {name: value.to(elsewhere)}).values())


def _norm_twice_reference(input, weight):
    return rmsnorm(rmsnorm(input, weight), weight)


def _norm_twice(gpu: fi_core.Gpu, input: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    rmsnorm(rmsnorm(input, weight), weight, out=out)


norm_twice = fi_core.Operator("norm_twice", reference=_norm_twice_reference, launcher=_norm_twice, writes=["out"])


@pytest.fixture
def norm_arguments(device):
    make = Inputs(device)
    return make.normal(7, 4096), torch.nn.Parameter(make.normal(4096)), make.normal(7, 4096)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_observers_see_only_the_outermost_call(norm_arguments, compiled):
    def run():
        norm_twice(*norm_arguments)

    run, calls = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run, []
    run()  # compiled before there is an observer
    with recording_into(calls):
        run()
    run()
    assert [(call.operator, list(call.arguments)) for call in calls] == [(norm_twice, ["input", "weight", "out"])]


def test_an_observer_can_replace_a_call_with_other_operators(norm_arguments):
    input, weight, out = norm_arguments
    with fi_core.observe(lambda call, proceed: rmsnorm(-input, weight, out=call.arguments["out"])):
        norm_twice(input, weight, out)
    assert_same_bits(out, rmsnorm(-input, weight))


def test_observers_nest_and_see_other_threads(norm_arguments):
    outer, inner = [], []
    thread = threading.Thread(target=norm_twice, args=norm_arguments)
    with recording_into(outer), recording_into(inner):
        thread.start()
        thread.join()
    assert len(outer) == len(inner) == 1


def test_an_observer_that_raises_leaves_later_calls_observed(norm_arguments):
    with fi_core.observe(lambda call, proceed: 1 / 0), pytest.raises(ZeroDivisionError):
        norm_twice(*norm_arguments)
    assert len(operator_calls(lambda: norm_twice(*norm_arguments))) == 1


def test_autocast_does_not_change_a_reference():
    q, k, v = torch.randn(3, 5, 2, 16)
    with torch.autocast("cpu"):
        inside = fi_attention.attention(q, k, v)
    assert_same_bits(inside, fi_attention.attention(q, k, v))


@pytest.mark.parametrize(("reported", "named"), [("weight", "weight"), ("no parameter", "one of its arguments")])
def test_a_recorded_error_is_raised_once(reported, named):
    ctypes.c_int32.from_address(device_errors.address_of("norm_twice")).value = argument_code(reported)
    with pytest.raises(ValueError, match=f"norm_twice: {named}"):
        fi_core.check_errors()
    fi_core.check_errors()


def _capture_a_first_call():
    def rotate(positions, query, key, table):
        return fi_attention.apply_rope_with_cos_sin_cache(positions, query, key, 64, table)[0]

    on_cpu = torch.arange(2), *torch.randn(3, 2, 64)
    on_gpu, graph = [tensor.cuda() for tensor in on_cpu], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # builds and loads the kernel, and makes the error record
        rotated = rotate(*on_gpu)
    graph.replay()
    fi_core.check_errors(wait=True)
    assert_matches(rotated, rotate(*on_cpu))

    on_gpu[0][1] = 2
    graph.replay()
    assert rotated[0].isfinite().all() and rotated[1].isnan().all()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        rotate(*on_gpu)
        fi_core.check_errors()
        fi_core.check_errors(wait=True)
    with pytest.raises(ValueError, match="rope: positions"):
        fi_core.check_errors()
    fi_core.check_errors(wait=True)


@pytest.mark.gpu
def test_the_error_record_works_from_a_first_call_during_capture(tmp_path):
    run_in_fresh_process(_capture_a_first_call, FLASHINFER_WORKSPACE_BASE=tmp_path)
