"""Makes `flashinfer` and its submodules from the table. A family is imported when one of its names is first used."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from fi_compat.table import EXPORTS

_ALSO_NEEDS = {"fi_dllm": ["fi_attention"], "fi_moe": ["fi_gemm"]}
_FAMILIES = {"fi_attention", "fi_core", "fi_dllm", "fi_gemm", "fi_moe", "fi_trace"}


def _refuse_other_files(folder: Path) -> None:
    others = sorted(file.name for file in folder.glob("*.py") if file.name != "__init__.py")
    if others:
        raise ImportError(
            f"{folder} also holds files of the real FlashInfer, such as {others[0]}. "
            "Run `pip uninstall flashinfer-python`, delete that folder, and install one of the two again."
        )


def _import_source(source: str, wanted: str) -> ModuleType:
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if error.name not in _FAMILIES:
            raise
        needed = dict.fromkeys(["fi_core", *_ALSO_NEEDS.get(error.name, []), error.name])
        paths = " ".join(f"./packages/{name}" for name in needed).replace("_", "-")
        message = f"{wanted} needs the {error.name.replace('_', '-')} package: run `pip install {paths}` in a clone"
        raise ModuleNotFoundError(message, name=error.name) from None


def _fill(module: ModuleType) -> None:
    sources = EXPORTS[module.__name__]

    def look_up(name: str) -> Any:
        path = f"{module.__name__}.{name}"
        if name in sources:
            value = getattr(_import_source(sources[name], path), name)
        elif path in EXPORTS:
            value = importlib.import_module(path)
        else:
            raise AttributeError(f"{path} is not offered by the fi-* packages", name=name, obj=module)
        setattr(module, name, value)
        return value

    # An empty path keeps Python from finding the empty folders that uninstalling FlashInfer may leave.
    vars(module).update(__getattr__=look_up, __dir__=lambda: list(sources), __all__=list(sources), __path__=[])


class _Importer:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is None or name not in EXPORTS:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _fill(module)


def install(name: str) -> None:
    top = sys.modules[name]
    _refuse_other_files(Path(str(top.__file__)).parent)
    _fill(top)
    sys.meta_path.append(_Importer())
    # The first import of a submodule binds its name in the parent. Where a function shares that name, it must win.
    for shared in EXPORTS[name]:
        if f"{name}.{shared}" in EXPORTS:
            importlib.import_module(f"{name}.{shared}")
            delattr(top, shared)
