"""Installs outside the checkout, by the commands that the docs give."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from checkout import PACKAGES, ROOT, commit_all, committed_copy, project
from clean_environment import Environment

pytest.importorskip("hatchling")

FOLDERS = {folder.name: folder for folder in PACKAGES}
FAMILIES = [name for name in FOLDERS if name != "fi-trace"]
PLUGINS = {name: set(project(FOLDERS[name])["entry-points"]["fi_core.examples"]) for name in FAMILIES}

WITHOUT_TRACE = """
import importlib.util
from fi_core.ops import rmsnorm
assert importlib.util.find_spec("fi_trace") is None
try:
    rmsnorm.fi_trace(torch.ones(1, 8), torch.ones(8))
except ModuleNotFoundError as error:
    print(error)
"""
WITH_TRACE = """
import fi_core, fi_trace.plugins
assert fi_core.OPERATORS.keys() <= fi_trace.plugins.templates().keys()
"""
BUILD_KERNELS = """
import torch, fi_core
from fi_core.ops import rmsnorm, top_k
x = torch.empty(8, 4096, dtype=torch.bfloat16, device="meta")
with fi_core.dry_run("h100") as specs:
    rmsnorm(x, x[0])
    top_k(x, 16)
fi_core.build(specs, bundle="kernels")
print(sorted({spec.compiler for spec in specs}))
"""


def declared(*names):
    return [line for name in names for line in project(FOLDERS.get(name, ROOT))["dependencies"]]


def readme(name):
    return (FOLDERS.get(name, ROOT) / "README.md").read_text()


def example(name):
    return re.search(r"```python\n(.*?)```", readme(name), re.DOTALL)[1]


def named_in_readme(name):
    return re.findall(r"packages/([\w-]+)", re.search(r"pip install .*", readme(name))[0])


def documented(start, repository):
    """The arguments of the command in docs/install.md that starts so."""
    [line] = re.findall(rf"^pip install ({re.escape(start)}.*)", (ROOT / "docs/install.md").read_text(), re.MULTILINE)
    words = [word.replace("$REPO", repository.as_uri()) for word in shlex.split(line, comments=True)]
    return [str(path) for word in words for path in (repository.glob(word) if "*" in word else [word])]


def build(target, folder, destination):
    command = [sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", destination]
    subprocess.run(command, cwd=folder, check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """With wheels in dist/. They are built from the sdists, which tests both."""
    folder, unpacked = committed_copy(tmp_path_factory.mktemp("repository")), tmp_path_factory.mktemp("sdists")
    for name in FOLDERS:
        build("sdist", folder / "packages" / name, folder / "dist")
    for sdist in (folder / "dist").glob("*.tar.gz"):
        subprocess.run(["tar", "-xf", sdist], cwd=unpacked, check=True)
    for source in unpacked.iterdir():
        build("wheel", source, folder / "dist")
    return folder


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def install_wheels(environment, repository, *names):
    wheels = [wheel for name in names for wheel in repository.glob(f"dist/{name.replace('-', '_')}-*.whl")]
    environment.install(wheels, declared(*names))


def assert_check_passes(environment, names, command="fi-core"):
    """On the CPU: the kernels have their own tests, and would take minutes to compile here."""
    output = environment.run(command, "check", "--device", "cpu", COLUMNS="200")
    assert set(re.findall(r"^\W*(\w+): ", output, re.MULTILINE)) == set().union(*(PLUGINS[name] for name in names))
    assert re.search(r"^(\d+) of \1 passed", output, re.MULTILINE)


def assert_works_without_trace(environment, name, names):
    output = environment.python(example(name) + WITHOUT_TRACE)
    assert "needs the fi-trace package" in output
    assert_check_passes(environment, names)


def assert_works_with_trace(environment, name, names, commands=("fi-core", "fi-trace")):
    output = environment.run(
        commands[1], "record", "--", environment.prefix / "bin/python", "-c", example(name) + WITH_TRACE
    )
    assert "Warning" not in output
    assert list(environment.folder.glob("fi_trace_dataset/definitions/*/*.json"))
    assert_check_passes(environment, names, commands[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_from_wheels_alone_and_then_with_trace(name, repository, environment):
    names = named_in_readme(name)
    install_wheels(environment, repository, *names)
    assert environment.installed() == set(names)
    assert_works_without_trace(environment, name, names)
    install_wheels(environment, repository, "fi-trace")
    assert_works_with_trace(environment, name, names)


def test_a_family_from_git_alone_and_then_with_trace(repository, environment):
    names = ["fi-core", "fi-attention"]
    environment.install(documented('"git+$REPO#', repository), declared(*names))
    assert environment.installed() == set(names)
    assert_works_without_trace(environment, "fi-attention", names)
    environment.install([f"git+{repository.as_uri()}#subdirectory=packages/fi-trace"], declared("fi-trace"))
    assert_works_with_trace(environment, "fi-attention", names)
    printed = environment.python(example("fi-trace"))
    assert f"# {printed}" in readme("fi-trace")


def test_the_suite_from_git(repository, environment):
    environment.install(documented('"git+$REPO"', repository), declared("fi-suite"))
    assert environment.installed() == {"fi-suite"}
    assert_works_with_trace(environment, "fi-suite", FAMILIES, ("fi-suite", "fi-suite-trace"))


@pytest.mark.skipif(sys.platform != "linux", reason="the compilers serve Linux only")
@pytest.mark.parametrize(("start", "name"), [("dist/", "fi-attention"), (". ", "fi-suite")])
def test_both_compilers_build_from_an_install(start, name, repository, environment):
    environment.install(documented(start, repository), declared("fi-core", name), cwd=repository)
    output = environment.python(BUILD_KERNELS)
    assert output.strip() == "['cute', 'triton']"
    assert len(list(environment.folder.glob("kernels/*/*.so"))) >= 2


def test_a_family_without_its_sibling_is_refused(repository, environment):
    """This also shows that pip sees neither an index nor the checkout's packages."""
    with pytest.raises(RuntimeError, match="No matching distribution found for fi-gemm"):
        install_wheels(environment, repository, "fi-core", "fi-moe")


def test_nothing_undeclared_can_be_imported(repository, environment):
    environment.install(documented("./packages", repository), declared("fi-core", "fi-attention"), cwd=repository)
    names = ["fi_attention", "fi_core", "fi_gemm", "hatchling", "pytest", "safetensors", "torch", "transformers"]
    output = environment.python(f"import importlib.util; print(*filter(importlib.util.find_spec, {names}))")
    assert output.split() == ["fi_attention", "fi_core", "torch"]


def test_the_module_flashinfer_serves_what_is_installed_and_names_what_is_not(repository, environment):
    compat = repository / "tools/flashinfer-compat"
    install_wheels(environment, repository, "fi-core")
    environment.install([compat], project(compat)["dependencies"])
    with pytest.raises(RuntimeError, match=r"(?s)\[2, 8\].*needs the fi-gemm package"):
        environment.python("""
import flashinfer, torch
print(flashinfer.rmsnorm(torch.ones(2, 8), torch.ones(8)).shape, flush=True)
flashinfer.mm_bf16(torch.ones(2, 8), torch.ones(8, 8))
""")


def test_another_series_over_the_suite_warns_until_the_suite_is_replaced(repository, environment, tmp_path):
    clone = shutil.copytree(repository, tmp_path / "clone")
    environment.install(documented('"git+$REPO"', clone), declared("fi-suite"))
    show_version = "import fi_core; print(fi_core.__version__)"

    def install_core(version):
        (clone / "packages/fi-core/src/fi_core/_version.py").write_text(f'__version__ = "{version}"\n')
        environment.install([clone / "packages/fi-core"])

    install_core("99.1.0")
    output = environment.python(show_version)
    assert "RuntimeWarning: fi-core 99.1.0 hides the fi-core" in output

    commit_all(clone)
    environment.install(documented("--force-reinstall", clone))
    install_core("99.1.7")
    output = environment.python(show_version)
    assert output == "99.1.7\n"

    environment.pip("uninstall", "--yes", "fi-core")
    output = environment.python(show_version)
    assert output == "99.1.0\n"
