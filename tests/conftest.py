import os

import pytest
import torch

import fi_core
from fi_core.testing import interpret

torch.set_num_threads(1)  # small inputs gain nothing from more, and crawl when the cores are busy
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded_and_free_of_device_errors():
    torch.manual_seed(0)
    yield
    fi_core.check_errors(wait=True)
    if HAS_GPU:
        torch.cuda.empty_cache()  # parallel workers share the card


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each backend that users have."""
    return torch.device(request.param)


@pytest.fixture
def kernel_device():
    """Where the kernels run: the GPU, or else Triton's interpreter, which needs small shapes and no bf16."""
    if HAS_GPU:
        yield torch.device("cuda")
    else:
        with interpret():
            yield torch.device("cpu")


@pytest.fixture(params=["reference", "kernels"])
def any_device(request):
    """The CPU backend, then `kernel_device`."""
    return torch.device("cpu") if request.param == "reference" else request.getfixturevalue("kernel_device")
