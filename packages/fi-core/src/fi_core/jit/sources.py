"""The files that a kernel is made from, found without importing any of them."""

import ast
import functools
import importlib.util
import sys
from pathlib import Path

# Their versions are recorded in an entry, not in its key, so that a bundle works where they are missing.
_TOOLS = {"triton", "cutlass", "cuda", "numpy", *sys.stdlib_module_names}


def _file_of(module: str) -> Path | None:
    top, *inner = module.split(".")
    found = None if top in _TOOLS else importlib.util.find_spec(top)
    if found is None:
        return None
    folders = found.submodule_search_locations
    if folders is None:
        return Path(found.origin) if found.origin and not inner else None
    files = (Path(folder, *inner).with_suffix(".py") for folder in folders if inner)
    return next((file for file in files if file.is_file()), None)


@functools.cache
def _imports(module: str, source: bytes) -> list[str]:
    names: list[str] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += (origin, *(f"{origin}.{alias.name}" for alias in node.names))
    return names


def sources_of(module: str) -> dict[str, bytes]:
    """The text of `module` and of all that it imports. Builds never run an `__init__.py`, so none is listed."""
    sources: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name not in sources and (file := _file_of(name)):
            sources[name] = file.read_bytes()
            pending += _imports(name, sources[name])
    if not sources:
        raise ValueError(f"kernel module {module} is not installed")
    return sources
