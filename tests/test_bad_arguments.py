"""Every tensor argument of every example, spoiled in turn. A kernel trusts the checks, so they must come first."""

import inspect
import re
from functools import partial

import pytest
import torch

import fi_core
from fi_core.examples import Inputs
from fi_core.ops import rmsnorm
from fi_gemm import mm_bf16
from runtime_support import EXAMPLES

each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))
# FlashInfer's signatures have these, but they restate other arguments or offer scratch.
UNREAD = {"workspace_buffer", "semaphores", "cum_seq_lens_kv", "trtllm_ragged_attention_deepseek.seq_lens"}
MOVE_ANY_DTYPE = {
    "shuffle_matrix_a",
    "reorder_rows_for_gated_act_gemm",
    "convert_to_block_layout",
    "prepare_low_latency_gemm_weights",
}
RESHAPES = [
    lambda x: x[None, None, None],
    lambda x: x.flatten()[0] if x.numel() else x,
    lambda x: x[..., :-1].contiguous() if x.ndim else x[None],
    lambda x: x[:-1] if x.ndim else x[None],
]


def spoiled(call, change):
    """The name of each tensor argument, and the call with that one changed."""
    signature = inspect.signature(call.func)
    for name, value in signature.bind(*call.args, **call.keywords).arguments.items():
        if isinstance(value, torch.Tensor) and UNREAD.isdisjoint({name, f"{call.func.__name__}.{name}"}):
            bound = signature.bind(*call.args, **call.keywords)
            bound.arguments[name] = change(value)
            yield name, lambda bound=bound: call.func(*bound.args, **bound.kwargs)


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    return None


def refusal(call):
    """The message of the checks, if they refuse. A dry run has no reference to stumble over the mistake."""
    with fi_core.dry_run("a100"):
        error = error_of(call)
    return str(error) if isinstance(error, ValueError | TypeError) else ""


def not_refused_by_name(calls):
    return [(name, message) for name, call in calls if not re.search(rf"\b{name}\b", message := refusal(call))]


@each_example
def test_a_list_in_place_of_a_tensor_is_refused(example):
    missed = not_refused_by_name(spoiled(example(Inputs("cpu")), lambda x: [1.0]))
    assert missed == []


@each_example
def test_a_dtype_that_nothing_computes_in_is_refused(example):
    original = example(Inputs("cpu"))
    missed = not_refused_by_name(spoiled(original, lambda x: torch.zeros(x.shape, dtype=torch.complex64)))
    assert len(missed) == (original.func.__name__ in MOVE_ANY_DTYPE), missed


@each_example
def test_a_shape_that_passes_the_checks_is_one_that_the_reference_can_take(example):
    """It may still find an index out of range, as a kernel would."""
    calls = [pair for reshape in RESHAPES for pair in spoiled(example(Inputs("cpu")), reshape)]
    errors = [(name, error_of(call)) for name, call in calls if not refusal(call)]
    assert [(name, error) for name, error in errors if not isinstance(error, ValueError | None)] == []


ATTENTION = {name: example for name, example in EXAMPLES.items() if name.startswith("attention")}


@pytest.mark.parametrize("example", ATTENTION.values(), ids=list(ATTENTION))
def test_attention_blames_a_wrong_shape_on_an_argument_that_the_caller_knows(example):
    """It may be the other of two that disagree."""
    original = example(Inputs("cpu"))
    known = set(inspect.signature(original.func).parameters)
    messages = [refusal(call) for reshape in RESHAPES for _, call in spoiled(original, reshape)]
    assert [x for x in messages if x and known.isdisjoint(re.findall(r"\w+", x.split(", but")[0]))] == []


@each_example
def test_a_written_tensor_may_not_repeat_its_memory(example):
    """A kernel's blocks would race to write it."""
    calls = []
    with fi_core.observe(lambda call, proceed: (calls.append(call), proceed())):
        example(Inputs("cpu"))()
    for call in calls:
        for name in call.operator.writes:
            if (x := call.arguments[name]) is not None and x.numel() > 1:
                arguments = {**call.arguments, name: x.as_strided(x.shape, [0] * x.ndim)}
                message = refusal(partial(call.operator, *arguments.values()))
                assert f"{name} has strides" in message


def test_a_size_of_one_may_have_any_stride():
    x, weight = torch.randn(1, 8), torch.ones(8)
    out = rmsnorm(x, weight, out=torch.empty(16).as_strided((1, 8), (0, 2)))
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (8,), eps=1e-6))


def test_an_error_names_the_users_argument_beside_the_operators():
    a, b = torch.ones(2, 8, dtype=torch.bfloat16), torch.ones(4, 8, dtype=torch.bfloat16, device="meta")
    with pytest.raises(ValueError, match=r"w \(from b\) is on meta, but must be on cpu with x \(from a\)"):
        mm_bf16(a, b.T)
