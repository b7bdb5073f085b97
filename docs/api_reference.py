"""A Sphinx extension that writes a page for each module with an `__all__` in the folders `api_sources`.

It warns, and so fails a strict build, if an exported name is not on the site, or is code without a docstring.
"""

import importlib
import inspect
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

FOLDER = "api"
FOREIGN_BASES = "object, tuple, int, str, dict, Enum, BaseException, Module"  # whose members are left out
_markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
_logger = logging.getLogger(__name__)


def _module_names(source: Path) -> Iterator[str]:
    """From the files' text, since importing every module would load the compilers."""
    for file in source.rglob("*.py"):
        parts = file.relative_to(source).with_suffix("").parts
        if "__all__" in file.read_text(encoding="utf-8"):
            yield ".".join(parts).removesuffix(".__init__")


def exports(sources: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each module's exports, less those that a package above it exports under the same name."""
    found: dict[str, dict[str, Any]] = {}
    for name in sorted(name for source in sources for name in _module_names(Path(source))):
        module = importlib.import_module(name)
        above = {(key, id(value)) for x in found if name.startswith(f"{x}.") for key, value in found[x].items()}
        values = {key: getattr(module, key) for key in sorted(getattr(module, "__all__", ()), key=str.lower)}
        if own := {key: value for key, value in values.items() if (key, id(value)) not in above}:
            found[name] = own
    return found


def _is_function(value: object) -> bool:
    return inspect.isroutine(inspect.unwrap(value))


def _entry(module: str, name: str, value: object) -> str:
    if _is_function(value):
        return f".. autofunction:: {module}::{name}"
    if inspect.isclass(value):
        options = f":members:\n   :undoc-members:\n   :inherited-members: {FOREIGN_BASES}\n   :class-doc-from: both"
        return f".. autoclass:: {module}::{name}\n   {options}"
    # autodata would show the docstring of the value's type. The keys say most about a table.
    shown = f"{{{', '.join(f'{key!r}: ...' for key in value)}}}" if isinstance(value, dict) else repr(value)
    return f".. py:data:: {name}\n   :value: {textwrap.shorten(shown, 200)}"


def _write_pages(app: Sphinx) -> None:
    folder = Path(app.srcdir, FOLDER)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for module, values in exports(app.config.api_sources).items():
        entries = (_entry(module, name, value) for name, value in values.items())
        page = [f"{module}\n{'=' * len(module)}", f".. automodule:: {module}", *entries]
        (folder / f"{module}.rst").write_text("\n\n".join(page) + "\n", encoding="utf-8")


def _render_markdown(app: Sphinx, what: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Our docstrings are Markdown, which autodoc would read as reStructuredText."""
    if lines and lines[0].startswith(("Alias for field number", "Create new instance of")):  # a named tuple's filler
        lines.clear()
    if html := _markdown.render("\n".join(lines)):
        lines[:] = [".. raw:: html", "", *textwrap.indent(html, "   ").splitlines(), ""]


def _lacks_docstring(value: Any) -> bool:
    if inspect.isclass(value):  # dataclasses and named tuples make one up from their fields
        return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")
    return _is_function(value) and not value.__doc__


def _check(app: Sphinx, environment: BuildEnvironment) -> None:
    documented = environment.domains.python_domain.objects
    for module, values in exports(app.config.api_sources).items():
        for name, value in values.items():
            if f"{module}.{name}" not in documented:
                _logger.warning("%s.%s is missing from the API reference", module, name)
            elif _lacks_docstring(value):
                _logger.warning("%s.%s has no docstring", module, name)


def setup(app: Sphinx) -> None:
    app.setup_extension("sphinx.ext.autodoc")
    app.add_config_value("api_sources", [], "env")
    app.connect("builder-inited", _write_pages)
    app.connect("autodoc-process-docstring", _render_markdown)
    app.connect("env-check-consistency", _check)
