"""Cache entries: a folder with one kernel's library and a manifest. A folder of entries is a bundle."""

import dataclasses
import hashlib
import json
import platform
import re
import shutil
from pathlib import Path

from fi_core.jit.sources import sources_of
from fi_core.jit.spec import Spec

LIBRARY = "kernel.so"
MANIFEST = "entry.json"
LOCKS = ".locks"
# An entry, or with a leading dot one that is still being written.
_OUR_NAME = re.compile(r"\.?\w+-sm\d+-[0-9a-f]{24}")
# Build flags live in these files.
_RECIPES = {"triton": ("triton_compiler.py", "launcher.c.j2", "worker.py"), "cute": ("cute_compiler.py", "worker.py")}


@dataclasses.dataclass(frozen=True)
class Entry:
    folder: Path
    spec: Spec
    compiler_version: str
    registers: int
    spilled_bytes: int
    shared_bytes: int | None  # for each block; None where the compiler does not tell

    @property
    def library(self) -> Path:
        return self.folder / LIBRARY


def entry_name(spec: Spec) -> str:
    recipe = [Path(__file__).with_name(name).read_bytes() for name in _RECIPES[spec.compiler]]
    parts = (spec.json, platform.machine(), recipe, sorted(sources_of(spec.module).items()))
    return f"{spec.name}-sm{spec.arch}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:24]}"


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def read(folder: Path) -> Entry | None:
    """The entry in `folder`, or None if it is absent or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["sha256"] != _digest(folder / LIBRARY):
            return None
        return Entry(folder, Spec.from_json(manifest["spec"]), **manifest["build"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def publish(folder: Path, library: Path, spec: Spec, **build: str | int | None) -> None:
    """Make the entry appear whole or not at all. The caller holds the entry's lock."""
    staging = folder.with_name(f".{folder.name}")
    try:
        staging.mkdir(exist_ok=True)  # a killed builder may have left it
        shutil.copyfile(library, staging / LIBRARY)
        (staging / MANIFEST).write_text(json.dumps({"spec": spec.json, "sha256": _digest(library), "build": build}))
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def entry_folders(folder: Path) -> list[Path]:
    """The folders that builds have made in a cache or bundle, whole or not."""
    return sorted(path for path in folder.glob("*") if _OUR_NAME.fullmatch(path.name) and not path.is_symlink())


def clear(folder: Path) -> int:
    """Remove what builds have put in `folder`, and nothing else. Returns the number of entries."""
    entries = [path for path in entry_folders(folder) if path.is_dir()]
    for path in entries:
        shutil.rmtree(path)
    for lock in entry_folders(folder / LOCKS):
        lock.unlink(missing_ok=True)
    return len(entries)
