"""The opt-in module `flashinfer`, always in a process of its own: in this one that name means the real FlashInfer."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
COMPAT = TESTS.parent / "tools/flashinfer-compat"


def python(*arguments, path=COMPAT / "src"):
    paths = [path, COMPAT / "tests", TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def installed(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=COMPAT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize("marks", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_its_own_tests_pass(marks):
    code, output = python(
        "-m", "pytest", "-q", "-p", "conftest", "-p", "no:cacheprovider", "-m", marks, COMPAT / "tests"
    )
    assert code == 0, output


def test_the_wheel_is_flashinfers_distribution_and_imports_nothing_early(installed):
    [metadata] = installed.glob("*.dist-info")
    (installed / "flashinfer/moe_ep/__pycache__").mkdir(parents=True)  # as an uninstall may leave it
    script = """
import sys
from importlib.util import find_spec
print(bool(find_spec("flashinfer.fused_moe.core")), find_spec("flashinfer.moe_ep"), "torch" in sys.modules)
print(sys.modules["flashinfer"].__version__)
"""
    result = python("-c", script, path=installed)
    assert PathDistribution(metadata).name == "flashinfer-python"
    assert result == (0, f"True None False\n{PathDistribution(metadata).version}\n")


def test_it_refuses_to_share_a_folder_with_flashinfer(installed):
    (installed / "flashinfer/decode.py").touch()
    code, output = python("-c", "import flashinfer", path=installed)
    assert code == 1 and "ImportError" in output and "real FlashInfer, such as decode.py" in output


def test_a_name_of_an_absent_family_says_what_to_install():
    script = """
import sys
sys.modules["fi_moe"] = None
from flashinfer import rmsnorm
from flashinfer.fused_moe import cutlass_fused_moe
"""
    code, output = python("-c", script)
    assert code == 1 and "flashinfer.fused_moe.cutlass_fused_moe needs the fi-moe package" in output
    assert "pip install ./packages/fi-core ./packages/fi-gemm ./packages/fi-moe" in output


def test_a_name_may_first_be_used_while_a_model_is_built_or_compiled():
    script = """
import flashinfer, torch
with torch.device("meta"):  # as mini-sglang does
    from flashinfer import rmsnorm
x = torch.randn(2, 8).half()
out = torch.compile(lambda x: flashinfer.activation.silu_and_mul(x), fullgraph=True, backend="eager")(x)
torch.testing.assert_close(out, (torch.nn.functional.silu(x.float()[:, :4]) * x[:, 4:]).half())
torch.testing.assert_close(rmsnorm(x, torch.ones(8).half()), torch.nn.functional.rms_norm(x, [8], eps=1e-6))
"""
    code, output = python("-c", script)
    assert code == 0, output
