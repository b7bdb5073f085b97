"""What the runtime's tests share: the examples, fresh processes, and a kernel that builds in a second."""

import importlib
import inspect
import os
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch

from fi_core import Spec, examples, settings, view
from fi_core.jit import builder

needs_compilers = pytest.mark.skipif(sys.platform != "linux", reason="kernels build only on Linux")

# Read from the checkout, because an editable install does not see an entry point that was added after it.
PLUGINS = {
    name: module
    for project in sorted(Path(__file__).parents[1].glob("packages/*/pyproject.toml"))
    for name, module in tomllib.loads(project.read_text())["project"]
    .get("entry-points", {})
    .get(examples.GROUP, {})
    .items()
}
EXAMPLES = {
    f"{name}: {title}": example
    for name, module in PLUGINS.items()
    for title, example in importlib.import_module(module).EXAMPLES.items()
}

TINY_KERNEL = """
import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs
from tiny.offset import OFFSET


@triton.jit
def scale(input, absent, out, factor, step, BLOCK: tl.constexpr):
    wait_for_inputs()
    place = (tl.program_id(0) % input.shape[0], tl.arange(0, BLOCK))
    tl.store(at(out, place), tl.load(at(input, place)) * factor + step + OFFSET)
"""


def tiny_spec(arch=90):
    rows = view(torch.float32, None, 8)
    arguments = dict(input=rows, absent=None, out=rows, factor="float32", step="int32")
    return Spec("tiny.kernel:scale", arch, arguments, constants=dict(BLOCK=8), options=dict(num_warps=2))


class Sandbox:
    """An empty cache, default settings, and an importable folder `modules` that holds the package `tiny`."""

    def __init__(self, root, monkeypatch):
        self.root, self.modules = root, root / "modules"
        self.write("tiny/__init__.py", "")
        self.write("tiny/kernel.py", TINY_KERNEL)
        self.set_offset(1)
        monkeypatch.syspath_prepend(self.modules)
        monkeypatch.setattr(builder, "_overflow", {})
        monkeypatch.setattr(builder, "import_failure", builder.import_failure.__wrapped__)
        monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(root))
        for name in ("FI_CORE_BUNDLES", "FI_CORE_RECORD_SPECS", "FLASHINFER_DISABLE_JIT"):
            monkeypatch.delenv(name, raising=False)
        self.cache = settings.cache_folder()

    def write(self, name, text):
        file = self.modules / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def set_offset(self, value):
        self.write("tiny/offset.py", f"import triton.language as tl\nOFFSET = tl.constexpr({value})\n")

    def at_python_start(self, code):
        """Run `code` first in every Python process started from now on, build workers included."""
        self.write("sitecustomize.py", code)


def start_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | {k: str(v) for k, v in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def run_in_fresh_process(function, *arguments, **variables):
    """Call a test module's function on literal arguments, with more environment variables."""
    module = Path(inspect.getfile(function)).stem
    return output_of(start_python("-c", f"import {module}; {module}.{function.__name__}(*{arguments!r})", **variables))
