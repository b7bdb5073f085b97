"""The reference's generator, on a small package. `hatch run docs` builds the real site."""

import subprocess
import sys

import pytest

from checkout import ROOT

pytest.importorskip("myst_parser")  # which brings Sphinx

FILES = {
    "toy/__init__.py": """
from toy.scale import LIMIT, scale
__all__ = ["LIMIT", "Lazy", "scale"]

def __getattr__(name):
    if name != "Lazy":
        raise AttributeError(name)
    from toy.late import Lazy
    return Lazy
""",
    "toy/scale.py": '''
import functools
__all__ = ["LIMIT", "scale"]
LIMIT = 4096

@functools.cache
def scale(x: float, factor: float = 2.5) -> float:
    """Multiply `x`s by *factor*, for any `a <b`."""
''',
    "toy/late.py": '''
class Base:
    def run(self):
        """An inherited method."""

class Lazy(Base):
    """Loaded on first use."""
''',
    "toy/new/part.py": '__all__ = ["found"]\ndef found():\n    """Listed nowhere."""',
    "toy/kernels.py": "import a_compiler_that_is_absent",
}


def build(folder, files=None, settings=""):
    configuration = f"""
import sys
sys.path += [{str(ROOT / "docs")!r}, {str(folder)!r} + "/src"]
extensions, api_sources = ["api_reference"], sys.path[-1:]
{settings}
"""
    sources = {f"src/{name}": text for name, text in (FILES | (files or {})).items()}
    pages = {"docs/conf.py": configuration, "docs/index.rst": "Toy\n===\n\n.. toctree::\n   :glob:\n\n   api/*\n"}
    for name, text in (sources | pages).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "docs", "site"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_lazy_decorated_and_new_names_each_appear_once(tmp_path):
    result = build(tmp_path)
    assert result.returncode == 0, result.stderr
    pages = {page.stem: page.read_text() for page in tmp_path.glob("site/api/*.html")}
    assert pages.keys() == {"toy", "toy.new.part"}
    for text in ('id="toy.scale"', "2.5", "<code>x</code>s", "a &lt;b", "4096", "on first use", "An inherited method"):
        assert text in pages["toy"]
    assert "Listed nowhere" in pages["toy.new.part"]


def test_a_missing_name_or_docstring_fails_the_build(tmp_path):
    bare = """
import dataclasses
__all__ = ["Fields", "bare"]
def bare(): ...
@dataclasses.dataclass
class Fields:
    size: int
"""
    result = build(tmp_path, {"toy/bare.py": bare}, 'exclude_patterns = ["api/toy.new.*"]')
    assert result.returncode != 0
    assert "toy.new.part.found is missing from the API reference" in result.stderr
    assert "toy.bare.bare has no docstring" in result.stderr and "toy.bare.Fields has no docstring" in result.stderr


def test_an_export_that_does_not_exist_fails_the_build(tmp_path):
    result = build(tmp_path, {"toy/wrong.py": '__all__ = ["absent"]'})
    assert result.returncode != 0 and "has no attribute 'absent'" in result.stderr
