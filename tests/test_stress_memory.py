"""Every example between guard bands, and proof that the bands catch a kernel that strays."""

from functools import partial

import pytest
import torch

import fi_core
from runtime_support import EXAMPLES
from stress_support import SeededInputs, check_guarded
from views import sixteen_bit

SEEDS = (0, 1, 2)
WIDTH = 8
# Triton's interpreter runs these in a second or two each.
CHEAP = [
    "attention: single decode",
    "attention: RoPE in place",
    "attention: cache append",
    "attention: merge in place",
    "core: add and norm to NVFP4",
    "dllm: acceptance within an entropy budget",
    "gemm: gate and quantise experts' rows",
    "gemm: SegmentGEMMWrapper",
    "moe: grouped router",
]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_keeps_to_its_memory(name, device):
    for seed in SEEDS if device.type == "cuda" else SEEDS[-1:]:
        check_guarded(EXAMPLES[name], SeededInputs(device, seed))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels of every example")
@pytest.mark.parametrize("name", CHEAP)
def test_interpreted_kernels_keep_to_their_memory(name, kernel_device):
    check_guarded(EXAMPLES[name], SeededInputs(kernel_device, 1, sixteen_bit(kernel_device)))


def _copy_twice(gpu: fi_core.Gpu, input: torch.Tensor, out: torch.Tensor, fault: str) -> None:
    vector = fi_core.view(torch.float32, None, aligned=False)
    arguments = dict(source=vector, target=vector, loaded="int32", stored="int32")
    spec = fi_core.Spec("stress_kernel:careless_copy", gpu.card.arch, arguments, dict(block=2 * WIDTH))
    copy, scratch = partial(gpu.launch, spec, (1, 1, 1)), gpu.scratch(input, WIDTH)
    copy(input, scratch, WIDTH + (fault == "over-read"), WIDTH + (fault == "scratch overrun"))
    copy(scratch, out, WIDTH, WIDTH + (fault == "overrun") - (fault == "element left out"))
    if fault == "input changed":
        copy(scratch, input, 0, 1)
    if fault == "wrong result":
        copy(scratch, out, 1, WIDTH)


copy_twice = fi_core.Operator("copy_twice", reference=lambda input: input, launcher=_copy_twice, writes=["out"])


def copy_example(fault, make):
    input, out = make.normal(2, 2 * WIDTH, dtype=torch.float32)[:, :WIDTH]  # with room for the faults
    return partial(copy_twice, input, out, fault)


def test_the_bands_let_a_sound_kernel_pass(kernel_device):
    check_guarded(partial(copy_example, "none"), SeededInputs(kernel_device, 0))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("overrun", "bytes in or around out"),
        ("scratch overrun", "bytes in or around scratch"),
        ("input changed", "bytes in or around input"),
        ("over-read", "out depends on memory that is not an input"),
        ("element left out", "out depends on memory that is not an input"),
        ("wrong result", "times the allowed error"),
    ],
)
def test_the_bands_catch_a_faulty_kernel(fault, message, kernel_device):
    with pytest.raises(AssertionError, match=message):
        check_guarded(partial(copy_example, fault), SeededInputs(kernel_device, 0))
