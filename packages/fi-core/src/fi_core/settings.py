"""Every environment variable that the library reads. An empty value or `0` means off."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _read(name: str) -> str:
    value = os.environ.get(name, "")
    return "" if value == "0" else value


def cache_folder() -> Path:
    return Path(_read("FLASHINFER_WORKSPACE_BASE") or Path.home(), ".cache", "fi-core").absolute()


def bundle_folders() -> list[Path]:
    return [Path(folder).absolute() for folder in _read("FI_CORE_BUNDLES").split(os.pathsep) if folder]


def jit_disabled() -> bool:
    return bool(_read("FLASHINFER_DISABLE_JIT"))


def spec_log() -> Path | None:
    name = _read("FI_CORE_RECORD_SPECS")
    return Path(name) if name else None


def build_jobs() -> int:
    jobs = _read("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not jobs.isdecimal():
        raise ValueError(f"MAX_JOBS is {jobs!r}, but must be a whole number")
    return int(jobs)


def c_compiler() -> list[str]:
    return shlex.split(_read("CC") or "cc")


def _amount(name: str, default: float) -> float:
    text = _read(name)
    if text and not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"{name} is {text!r}, but must be a number of 0 or more")
    return float(text or default)


def _patterns(name: str) -> list[str]:
    return [pattern.strip() for pattern in _read(name).split(",") if pattern.strip()]


def log_level() -> int:
    return int(_amount("FLASHINFER_LOGLEVEL", 0))


def log_destination() -> str:
    return _read("FLASHINFER_LOGDEST") or "stdout"


def tracing_variables() -> list[str]:
    """The settings in force that need fi-trace."""
    switches = ("FLASHINFER_TRACE_DUMP", "FLASHINFER_TRACE_APPLY", "FI_CORE_RECORD_WORKLOADS")
    return [name for name in switches if _read(name)] + ["FLASHINFER_LOGLEVEL=10"] * (log_level() >= 10)


def dumps_definitions() -> bool:
    return bool(_read("FLASHINFER_TRACE_DUMP"))


def definitions_folder() -> Path:
    return Path(_read("FLASHINFER_TRACE_DUMP_DIR") or "fi_trace_out")


def solutions_dataset() -> Path | None:
    if not _read("FLASHINFER_TRACE_APPLY"):
        return None
    if not (folder := _read("FLASHINFER_TRACE_APPLY_PATH")):
        raise ValueError("FLASHINFER_TRACE_APPLY is set, so FLASHINFER_TRACE_APPLY_PATH must name a dataset's folder")
    return Path(folder)


def recordings() -> Iterator[dict[str, Any]]:
    """The arguments of `fi_trace.record` for each recording that is asked for."""
    if folder := _read("FI_CORE_RECORD_WORKLOADS"):
        limits = {"budget_mb": "FI_CORE_RECORD_BUDGET_MB", "per_shape": "FI_CORE_RECORD_PER_SHAPE"}
        given = {option: _amount(name, 0) for option, name in limits.items() if _read(name)}
        yield dict(folder=folder, tensors=bool(_read("FI_CORE_RECORD_TENSORS")), **given)
    if log_level() >= 10:
        most = _amount("FLASHINFER_DUMP_MAX_COUNT", 1000)
        yield dict(
            folder=_read("FLASHINFER_DUMP_DIR") or "flashinfer_dumps",
            tensors=True,
            budget_mb=1024 * _amount("FLASHINFER_DUMP_MAX_SIZE_GB", 20),
            per_shape=most,
            max_workloads=most,
            include=_patterns("FLASHINFER_DUMP_INCLUDE"),
            exclude=_patterns("FLASHINFER_DUMP_EXCLUDE"),
        )
