"""The C launcher of Triton kernels, linked to a fake CUDA runtime so that it runs anywhere."""

import ctypes
import shlex
from pathlib import Path

import pytest
import torch

import fi_core
from fi_core import cudart, settings
from fi_core.gpu import misaligned_views
from fi_core.jit import loader
from runtime_support import Sandbox, needs_compilers, tiny_spec

pytestmark = needs_compilers
tvm_ffi = pytest.importorskip("tvm_ffi")
TINY = tiny_spec()
ONE = (1, 1, 1)


class Launcher:
    def __init__(self, entry, log):
        self.function, self.library, self.log = loader.load(entry.spec), ctypes.CDLL(entry.library), log

    def __call__(self, grid, input, out, factor=0.5, step=3):
        return self.function(*grid, input, None, out, factor, step)

    def variable(self, name):
        return (ctypes.c_double if name == "factor" else ctypes.c_longlong).in_dll(self.library, name)

    def saw(self, **expected):
        assert {name: self.variable(name).value for name in expected} == expected


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        log = Sandbox(tmp_path_factory.mktemp("a $folder"), patch).root / "specs.jsonl"
        fake = Path(__file__).with_name("fake_cudart.c")
        patch.setenv("CC", shlex.join([*settings.c_compiler(), str(fake), "-Wl,-Bsymbolic"]))
        patch.setenv("FI_CORE_RECORD_SPECS", str(log))
        patch.setattr(cudart, "load", lambda: None)
        return Launcher(*fi_core.build([TINY]), log)


def as_cuda(tensor, index=0):
    """The CPU tensor, relabelled as one on a GPU."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = tvm_ffi.DLDeviceType.kDLCUDA, index  # DLTensor.device
    return tvm_ffi.from_dlpack(capsule)


def rows(count=4, index=0):
    return as_cuda(torch.zeros(count, 8), index)


def test_a_loaded_kernel_is_recorded_once(launcher):
    loader.load(TINY)
    assert [fi_core.Spec.from_json(line) for line in launcher.log.read_text().splitlines()] == [TINY]


def test_arguments_reach_the_kernel(launcher):
    input, out = torch.zeros(5, 24)[1:, 8:16], torch.zeros(4, 8)
    assert launcher((4, 3, 2), as_cuda(input), as_cuda(out), 2, -7) == 0
    launcher.saw(grid_x=4, grid_y=3, grid_z=2, threads=64, starts_early=1, factor=2.0, step=-7)
    launcher.saw(input=input.data_ptr(), input_rows=4, input_stride=24, out=out.data_ptr())


def test_it_runs_on_the_tensors_device_and_stream_and_loads_once(launcher):
    loads = launcher.variable("loads").value
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:3"), 1234):
        for _ in range(2):
            launcher(ONE, rows(index=3), rows(index=3))
    launcher.saw(device=3, stream=1234, current_device=0, loads=loads + 1)


@pytest.mark.parametrize(
    ("view", "is_aligned"),
    [
        (lambda base: base[:, 1:9], False),
        (lambda base: base[:, ::2], False),
        (lambda base: base.view(-1)[:36].view(4, 9)[:, :8], False),
        (lambda base: base.view(-1)[:36].view(4, 9)[:1, :8], True),
        (lambda base: base[:1, :8].expand(4, 8), True),
        (lambda base: base[:0, 1:9], True),
    ],
    ids=["start", "step", "row stride", "one row", "broadcast", "empty"],
)
def test_misaligned_views_are_returned_as_a_dry_run_predicts(launcher, view, is_aligned):
    input, out = torch.zeros(4, 8), view(torch.zeros(4, 16))
    launches = launcher.variable("launches").value
    returned = launcher(ONE, as_cuda(input), as_cuda(out))
    assert returned == misaligned_views(TINY, (input, None, out, 0.5, 3)) == (0 if is_aligned else 0b100)
    launcher.saw(launches=launches + is_aligned)


def test_an_empty_grid_launches_nothing(launcher):
    launches = launcher.variable("launches").value
    assert launcher((4, 0, 1), rows(), rows()) == 0
    launcher.saw(launches=launches)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: dict(out=torch.zeros(4, 8)), ValueError, "out must be .* on the same GPU"),
        (lambda: dict(out=rows(index=1)), ValueError, "out must be .* on the same GPU"),
        (lambda: dict(out=as_cuda(torch.zeros(4, 8).int())), ValueError, "out must be float32"),
        (lambda: dict(out=as_cuda(torch.zeros(4, 16))), ValueError, r"out must be float32 \[under 2\^31, 8\]"),
        (lambda: dict(out=as_cuda(torch.zeros(8))), ValueError, "out must be"),
        (lambda: dict(out=as_cuda(torch.zeros(8).expand(2**31, 8))), ValueError, "out must be"),
        (lambda: dict(out=None), ValueError, "out must be"),
        (lambda: dict(factor="2"), TypeError, "factor must be a Python number"),
        (lambda: dict(step=1.0), TypeError, "step must be a Python number"),
        (lambda: dict(step=2**31), ValueError, "step must fit int32"),
        (lambda: dict(grid=(2**32 + 1, 1, 1)), ValueError, "the grid must be"),
        (lambda: dict(grid=(1, -1, 1)), ValueError, "the grid must be"),
        (lambda: dict(grid=(1, 1)), TypeError, "needs a grid and input, absent, out"),
    ],
)
def test_bad_arguments_are_refused_before_the_launch(launcher, change, error, message):
    launches = launcher.variable("launches").value
    with pytest.raises(error, match=f"scale: {message}"):
        launcher(**dict(grid=ONE, input=rows(), out=rows()) | change())
    launcher.saw(launches=launches)


def test_a_failed_launch_raises_clears_the_error_and_restores_the_device(launcher):
    launcher.variable("next_status").value = 1
    with pytest.raises(RuntimeError, match="scale: the fake's error"):
        launcher(ONE, rows(index=1), rows(index=1))
    launcher.saw(next_status=0, current_device=0)
