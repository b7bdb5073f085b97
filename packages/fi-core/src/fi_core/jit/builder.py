"""Builds kernels in worker processes, so that the caller never imports a compiler and survives a broken one."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

from fi_core import settings
from fi_core.jit import cache
from fi_core.jit.spec import Spec

_WORKER = Path(__file__).with_name("worker.py")
_PROGRESS = "finished "
# Takes the place of a cache that cannot be written, until the process ends.
_overflow: dict[Path, tempfile.TemporaryDirectory[str]] = {}


class KernelUnavailableError(RuntimeError):
    """A kernel is in no cache or bundle, and may not or could not be built."""


class _UnwritableError(OSError):
    """The folder for the entries is read-only, full or not a folder."""


def find(spec: Spec) -> cache.Entry | None:
    name = cache.entry_name(spec)
    folders = (*settings.bundle_folders(), settings.cache_folder(), *(Path(x.name) for x in _overflow.values()))
    return next(filter(None, (cache.read(folder / name) for folder in folders)), None)


def build(specs: Iterable[Spec], bundle: str | os.PathLike[str] | None = None) -> list[cache.Entry]:
    """Compile in parallel the kernels that are missing from the cache, or from the folder `bundle`. Needs no GPU.

    Returns each spec's entry. If some fail, the others are still kept.
    """

    def locate(spec: Spec) -> cache.Entry | None:
        return find(spec) if bundle is None else cache.read(Path(bundle, cache.entry_name(spec)).absolute())

    specs = list(specs)
    missing = [spec for spec in dict.fromkeys(specs) if locate(spec) is None]
    if missing and bundle is not None:
        _run_workers(missing, Path(bundle).absolute())
    elif missing:
        _build_into_cache(missing)
    entries = [entry for spec in specs if (entry := locate(spec))]
    if len(entries) < len(specs):
        raise KernelUnavailableError("kernel sources or the cache changed during the build; run it again")
    return entries


def _build_into_cache(specs: list[Spec]) -> None:
    if settings.jit_disabled():
        options = " ".join(f"--spec {shlex.quote(spec.json)}" for spec in specs)
        raise KernelUnavailableError(
            f"FLASHINFER_DISABLE_JIT is set, and no cache or bundle has the kernel {_names(specs)}. "
            f"Build it on any machine with\n  fi-core build --bundle FOLDER {options}\n"
            "and name FOLDER in FI_CORE_BUNDLES. To build all that a program needs, run it once with JIT on and "
            "FI_CORE_RECORD_SPECS=FILE, then `fi-core build --bundle FOLDER --specs FILE`."
        )
    folder = settings.cache_folder()
    if folder not in _overflow:
        try:
            return _run_workers(specs, folder)
        except _UnwritableError as error:
            remedy = "Kernels will be built again by each process; set FLASHINFER_WORKSPACE_BASE to a writable folder."
            warnings.warn(f"{error}. {remedy}", RuntimeWarning, stacklevel=1)
            # Replacing another thread's folder would delete its kernels.
            _overflow.setdefault(folder, tempfile.TemporaryDirectory(prefix="fi-core-"))
    _run_workers([spec for spec in specs if find(spec) is None], Path(_overflow[folder].name))


def _run_workers(specs: list[Spec], folder: Path) -> None:
    import ninja
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    progress = Progress(
        console=console, disable=not console.is_terminal, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    with tempfile.TemporaryDirectory(prefix="fi-build-") as work, progress:
        # CuTe DSL kernels take longest, so they start first.
        jobs = {Path(work, str(i)): spec for i, spec in enumerate(sorted(specs, key=lambda spec: spec.compiler))}
        for job, spec in jobs.items():
            job.mkdir()
            (job / "spec.json").write_text(spec.json)
        worker = shlex.join([sys.executable, "-P", str(_WORKER), str(folder)]).replace("$", "$$")
        edges = "".join(f"build {job.name}/done: kernel\n  job = {job.name}\n" for job in jobs)
        Path(work, "build.ninja").write_text(f"rule kernel\n  command = cd $job && {worker} >log 2>&1\n{edges}")

        command = [str(Path(ninja.BIN_DIR, "ninja")), "-k0", f"-j{settings.build_jobs()}"]
        environment = _worker_environment() | {"NINJA_STATUS": _PROGRESS}
        task = progress.add_task(f"Building {specs[0].name if len(specs) == 1 else 'kernels'}", total=len(specs))
        with subprocess.Popen(command, cwd=work, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                progress.advance(task, line.startswith(_PROGRESS))
        _raise_failures(jobs, folder)


def _raise_failures(jobs: dict[Path, Spec], folder: Path) -> None:
    for job in jobs:
        if (job / "unwritable").exists():
            raise _UnwritableError(f"cannot write kernels to {folder}: {(job / 'unwritable').read_text()}")
    if failed := [job for job in jobs if not (job / "done").exists()]:
        log = failed[0] / "log"
        reason = log.read_text(errors="replace").strip()[-4000:] if log.exists() else ""
        raise KernelUnavailableError(
            f"building {_names(jobs[job] for job in failed)} failed; `fi-core doctor` tests the compilers.\n"
            + (reason or "The compiler crashed or was killed.")
        )


def _names(specs: Iterable[Spec]) -> str:
    return ", ".join(dict.fromkeys(f"{spec.name} (sm_{spec.arch})" for spec in specs))


def _worker_environment() -> dict[str, str]:
    # Workers must see the modules that this process sees, and really compile.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return os.environ | {"PYTHONPATH": search_path, "TRITON_INTERPRET": "0"}


@functools.cache
def import_failure(module: str) -> str | None:
    """Why a build worker could not import `module`, or None if it can."""
    command = [sys.executable, "-P", "-c", f"import {module}"]
    probe = subprocess.run(command, env=_worker_environment(), capture_output=True, text=True)
    if probe.returncode == 0:
        return None
    return probe.stderr.strip().rpartition("\n")[2] or f"importing it ended with status {probe.returncode}"
