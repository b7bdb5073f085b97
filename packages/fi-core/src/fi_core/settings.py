"""Every environment variable that the library reads. An empty value or `0` means off."""

import os
import shlex
from pathlib import Path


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
