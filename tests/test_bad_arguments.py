"""Every tensor argument of every example, spoiled in turn. A kernel trusts the checks, so they must come first."""

import inspect

import pytest
import torch

import fi_core
from fi_core.examples import Inputs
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


def is_refused_by_checks(call):
    """A dry run has no reference to stumble over the mistake."""
    with fi_core.dry_run("a100"):
        return isinstance(error_of(call), ValueError | TypeError)


@each_example
def test_a_list_in_place_of_a_tensor_is_refused(example):
    calls = spoiled(example(Inputs("cpu")), lambda x: [1.0])
    assert [name for name, call in calls if not is_refused_by_checks(call)] == []


@each_example
def test_a_dtype_that_nothing_computes_in_is_refused(example):
    original = example(Inputs("cpu"))
    calls = spoiled(original, lambda x: torch.zeros(x.shape, dtype=torch.complex64))
    accepted = [name for name, call in calls if not is_refused_by_checks(call)]
    assert len(accepted) == (original.func.__name__ in MOVE_ANY_DTYPE), accepted


@each_example
def test_a_shape_that_passes_the_checks_is_one_that_the_reference_can_take(example):
    """It may still find an index out of range, as a kernel would."""
    calls = [pair for reshape in RESHAPES for pair in spoiled(example(Inputs("cpu")), reshape)]
    errors = [(name, error_of(call)) for name, call in calls if not is_refused_by_checks(call)]
    assert [(name, error) for name, error in errors if not isinstance(error, ValueError | None)] == []
