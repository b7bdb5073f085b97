"""Builds the kernel of ./spec.json into the folder given on the command line. One process builds one kernel.

It reports by leaving a file: `done`, or `unwritable` with the reason.
"""

import contextlib
import importlib
import importlib.util
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class BarePackages:
    """Imports packages without running their `__init__.py`, which would spend seconds on torch."""

    def __init__(self, kernel_package: str) -> None:
        self.kernel_package = kernel_package

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        ours = name.startswith("fi_") or name.partition(".")[0] == self.kernel_package
        found = PathFinder.find_spec(name, path) if ours else None
        if found is None or found.submodule_search_locations is None:
            return None
        bare = ModuleSpec(name, None, is_package=True)
        bare.submodule_search_locations = list(found.submodule_search_locations)
        return bare


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        Path("unwritable").write_text(str(error))
        raise


def resources(cubin: Path) -> dict[str, int]:
    """Read from the machine code, with the dump tool that Triton ships."""
    triton = importlib.util.find_spec("triton")
    assert triton and triton.origin
    tool = Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    report = subprocess.run([tool, "-res-usage", cubin], check=True, capture_output=True, text=True).stdout
    fields = {"registers": "REG", "spilled_bytes": "STACK"}
    return {name: max(map(int, re.findall(rf"\b{label}:(\d+)", report))) for name, label in fields.items()}


def main(folder: Path) -> None:
    text = Path("spec.json").read_text()
    sys.meta_path.insert(0, BarePackages(re.split("[.:]", json.loads(text)["kernel"])[0]))
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM-FFI would import it only because it is there

    from filelock import FileLock

    from fi_core import settings
    from fi_core.jit import cache
    from fi_core.jit.spec import Spec

    spec = Spec.from_json(text)
    entry = folder / cache.entry_name(spec)
    with writing():
        # The system drops the lock of a killed builder.
        lock = FileLock(folder / cache.LOCKS / entry.name)
        lock.acquire()
    if cache.read(entry) is None:
        compiler = importlib.import_module(f"fi_core.jit.{spec.compiler}_compiler")
        cubin, library = Path("kernel.cubin"), Path(cache.LIBRARY)
        inputs, shared_bytes = compiler.compile_kernel(spec, cubin)
        subprocess.run([*settings.c_compiler(), "-O2", "-shared", "-fPIC", "-s", "-o", library, *inputs], check=True)
        facts = resources(cubin)
        if cache.entry_name(spec) != entry.name:
            sys.exit("the kernel's source changed during the build; run it again")
        with writing():
            cache.publish(entry, library, spec, compiler_version=compiler.VERSION, shared_bytes=shared_bytes, **facts)
    lock.release()
    Path("done").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
