"""The machine code of Hopper's product kernel, in the tilings that are shortest of registers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fi_core
from fi_core.jit import builder
from fi_gemm import Quantized, linear, prepare
from runtime_support import needs_compilers

pytestmark = needs_compilers

COMPILE = """
import pathlib, sys
from fi_core.jit import cute_compiler, spec
cute_compiler.compile_kernel(spec.Spec.from_json(sys.argv[1]), pathlib.Path("kernel.cubin"))
"""


def operand(format, rows):
    def empty(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device="meta")

    if format is None:
        return empty(rows, 4096, dtype=torch.bfloat16)
    if format.endswith("fp4"):
        return Quantized(format, empty(rows, 2048), empty(rows, 256 if format == "nvfp4" else 128))
    scales = empty(rows // 128 if format == "fp8_128x128" else rows, 32, dtype=torch.float32)
    return Quantized(format, empty(rows, 4096, dtype=torch.float8_e4m3fn), scales)


@pytest.mark.parametrize(("x", "w"), [(None, None), (None, "mxfp4"), (None, "nvfp4"), ("fp8_1x128", "fp8_128x128")])
def test_the_largest_tiles_issue_four_products_at_a_time_and_do_not_spill(x, w, tmp_path):
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL: {failure}")
    import triton

    with fi_core.dry_run("h100") as specs:
        linear(operand(x, 4096), prepare(operand(w, 4096)), activation="silu")
    [spec] = specs
    assert spec.constants["tokens"] == 256

    subprocess.run([sys.executable, "-c", COMPILE, spec.json], cwd=tmp_path, check=True)
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    code = subprocess.check_output([tools / "nvdisasm", tmp_path / "kernel.cubin"], text=True)
    products = re.findall(r"GMMA\..*;", code)
    # Short of registers, the assembler ends a group after each product, and says so only in a log that nobody sees.
    assert products
    assert 4 * sum("gsb0" in product for product in products) == len(products)
    assert not re.search(r"\b(STL|LDL)\b", code)
