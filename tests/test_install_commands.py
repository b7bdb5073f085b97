"""The fi-* names are on no index, so no command in the docs may make an installer look one up."""

import re

import pytest
from packaging.requirements import Requirement

from checkout import PACKAGES, ROOT, project

PAGES = [page for pattern in ("*.md", "docs/*.md", "packages/**/*.md", "tools/**/*.md") for page in ROOT.glob(pattern)]
COMMAND = re.compile(
    r"\b(?:(?:pip[\d.x]*|conda|mamba|tool) (?:install|download|wheel|inject|run)|(?:uv|poetry|pdm) add|uvx) "
)
# A requirement that starts with the name, and is not `name @ url`.
BARE_NAME = re.compile(r"""(?:^|\s)["']?(fi[-_]\w+)(?![\w/-]|(?:\[.*?\])?\s*@)""", re.IGNORECASE)


def siblings(folder):
    return {Requirement(line).name for line in project(folder)["dependencies"] if line.startswith("fi-")}


def by_path(command):
    """The projects that a command names by folder or by file."""
    for folder in (file.parent for file in ROOT.glob("[pt]*/*/pyproject.toml")):
        file = project(folder)["name"].replace("-", "_") + "-"
        path = folder.relative_to(ROOT).as_posix()
        if path in command or file in command or f"{folder.parent.name}/*" in command:
            yield folder


def looked_up(text):
    """The fi-* names that the commands in `text` ask for, or need and leave out."""
    names, text = set(), text.replace("\\\n", " ")
    for start in COMMAND.finditer(text):
        is_inline = text[text.rfind("\n", 0, start.start()) + 1 : start.start()].count("`") % 2
        command = re.split("`|&&|;" if is_inline else r"\n|&&|;|\s#", text[start.end() :], maxsplit=1)[0]
        names |= set(BARE_NAME.findall(command))
        if "--no-deps" not in command:
            folders = list(by_path(command))
            names |= set().union(*map(siblings, folders)) - {project(folder)["name"] for folder in folders}
    return names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pip install fi-core", {"fi-core"}),
        ("Run `python -m pip install -U\n'fi_gemm>=0.1'` first", {"fi_gemm"}),
        ("uv pip install torch \\\n  fi-suite[all]", {"fi-suite"}),
        ("uv add fi-moe", {"fi-moe"}),
        ("pip install --find-links dist fi-attention", {"fi-attention"}),
        ("pip install ./packages/fi-core ./packages/fi-moe", {"fi-gemm"}),
        ("pip install dist/fi_trace-*.whl", {"fi-core"}),
        ('pip install "fi-gemm @ git+$REPO#subdirectory=packages/fi-gemm"', {"fi-core"}),
        ("pip install --no-deps ./packages/fi-moe", set()),
        ("pip install packages/* && fi-core check", set()),
        ("pip install .   # then fi-suite works\nfi-suite check", set()),
        ("Run `pip install hatch`, and fi-core is there", set()),
    ],
)
def test_what_counts_as_a_look_up(text, expected):
    names = looked_up(text)
    assert names == expected


def test_no_page_looks_a_package_up_by_name():
    found = {str(page.relative_to(ROOT)): names for page in PAGES if (names := looked_up(page.read_text()))}
    assert ROOT / "docs/install.md" in PAGES and found == {}


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_a_readme_installs_no_more_than_its_package_needs(package):
    command = re.search(r"pip install .*", (package / "README.md").read_text())[0]
    assert {folder.name for folder in by_path(command)} == {package.name, *siblings(package)}
