"""Cache entries: a folder with one kernel's library and a manifest. A folder of entries is a bundle."""

import dataclasses
import hashlib
import json
import platform
import shutil
from pathlib import Path

from fi_core.jit.sources import sources_of
from fi_core.jit.spec import Spec

LIBRARY = "kernel.so"
MANIFEST = "entry.json"
LOCKS = ".locks"
# Build flags live in these files.
_RECIPES = {"triton": ("triton_compiler.py", "launcher.c.j2", "worker.py"), "cute": ("cute_compiler.py", "worker.py")}


@dataclasses.dataclass(frozen=True)
class Entry:
    folder: Path
    spec: Spec
    compiler_version: str
    registers: int
    spilled_bytes: int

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


def publish(folder: Path, library: Path, spec: Spec, **build: str | int) -> None:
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
