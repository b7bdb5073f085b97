import importlib.metadata
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
import torch
from rich.text import Text

from fi_core import __version__, card_of, cudart, examples, settings
from fi_core.cli.output import FAILED, NO_EXAMPLES, OK, WARNING, describe, print_table
from fi_core.jit import builder, cache

_CUDA_TORCH = "install a build of torch for CUDA 12.8 or later that this driver supports"


class Finding(NamedTuple):
    subject: str
    found: str
    status: Text = OK
    remedy: str = ""


def _packages() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("torch", torch.__version__)
    yield Finding("fi-core", __version__)
    plugins = examples.plugins()
    if not plugins:
        yield Finding("Examples", "none", WARNING, NO_EXAMPLES)
    for name, entry in plugins.items():
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
        try:
            yield Finding(f"Plug-in {name}", f"{package}, {len(entry.load().EXAMPLES)} examples")
        except Exception as error:
            yield Finding(f"Plug-in {name}", describe(error), FAILED, f"reinstall or upgrade {package}")


def _driver_version() -> str | None:
    if tool := shutil.which("nvidia-smi"):
        query = [tool, "--query-gpu=driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        if answer.returncode == 0:
            return answer.stdout.partition("\n")[0]
    return None


def _gpus() -> Iterator[Finding]:
    if driver := _driver_version():
        yield Finding("Driver", driver)
    if not torch.cuda.is_available():
        remedy = f"{_CUDA_TORCH}, and check CUDA_VISIBLE_DEVICES" if driver else "kernels run only on an NVIDIA GPU"
        yield Finding("GPU", "none that torch can use; CPU tensors run the references", WARNING, remedy)
        return
    try:
        cudart.load()
        yield Finding("CUDA runtime", str(torch.version.cuda))
    except (RuntimeError, OSError) as error:
        yield Finding("CUDA runtime", str(error), FAILED, _CUDA_TORCH)
    for index in range(torch.cuda.device_count()):
        try:
            card = card_of(index)
            yield Finding(f"GPU {index}", f"{torch.cuda.get_device_name(index)}, sm_{card.arch}, {card.sm_count} SMs")
        except RuntimeError as error:
            yield Finding(f"GPU {index}", str(error), FAILED, "use an Ampere or later GPU")


def _library(subject: str, module: str, distribution: str, if_broken: Text, purpose: str) -> Finding:
    if failure := builder.import_failure(module):
        return Finding(subject, failure, if_broken, f"`pip install {distribution}` {purpose}")
    versions = (found.version for found in importlib.metadata.distributions(name=distribution))
    return Finding(subject, next(versions, "unknown version"))


def _c_compiler(if_broken: Text) -> Finding:
    command = settings.c_compiler()
    remedy = "install gcc or clang with the C library's headers, or name one in CC"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <stdio.h>\n")
        try:
            probe = subprocess.run(
                [*command, "-shared", "-fPIC", "probe.c"], cwd=folder, capture_output=True, text=True
            )
        except OSError as error:
            return Finding("C compiler", str(error), if_broken, remedy)
    if probe.returncode:
        return Finding("C compiler", f"{shlex.join(command)} failed. {probe.stderr.strip()}", if_broken, remedy)
    return Finding("C compiler", shutil.which(command[0]) or command[0])


def _tools() -> Iterator[Finding]:
    to_run = FAILED if sys.platform == "linux" else WARNING
    to_build = WARNING if settings.jit_disabled() else to_run
    yield _library("TVM-FFI", "tvm_ffi", "apache-tvm-ffi", to_run, "to launch kernels")
    yield _library("Triton", "triton", "triton", to_build, "to build kernels")
    yield _library("CuTe DSL", "cutlass.cute", "nvidia-cutlass-dsl", WARNING, "for Hopper's fastest kernels")
    yield _library("Ninja", "ninja", "ninja", to_build, "to build kernels")
    yield _c_compiler(to_build)


def _kernels_in(folder: Path) -> int:
    return sum(cache.read(path) is not None for path in cache.entry_folders(folder))


def _cache() -> Finding:
    folder = settings.cache_folder()
    try:
        if not settings.jit_disabled():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(2**20))  # room for a few kernels
    except OSError as error:
        remedy = "set FLASHINFER_WORKSPACE_BASE to a writable folder, or each process builds its kernels again"
        return Finding("Cache", f"cannot write to {folder}: {error.strerror}", WARNING, remedy)
    return Finding("Cache", f"{folder}, kernels: {_kernels_in(folder)}")


def _folders() -> Iterator[Finding]:
    yield Finding("JIT", "off (FLASHINFER_DISABLE_JIT)" if settings.jit_disabled() else "on")
    yield _cache()
    for folder in settings.bundle_folders():
        if count := _kernels_in(folder):
            yield Finding("Bundle", f"{folder}, kernels: {count}")
        else:
            remedy = "correct FI_CORE_BUNDLES, or fill the folder with `fi-core build --bundle`"
            yield Finding("Bundle", f"no kernels in {folder}", FAILED, remedy)


@click.command()
def doctor() -> None:
    """Show versions, GPUs, compilers and folders, with a remedy for anything wrong."""
    findings = [*_packages(), *_gpus(), *_tools(), *_folders()]
    print_table(["Subject", "Found", "Status"], (finding[:3] for finding in findings))
    for finding in findings:
        if finding.remedy:
            click.echo(f"{finding.subject}: {finding.remedy}")
    if any(finding.status is FAILED for finding in findings):
        raise click.exceptions.Exit(1)
