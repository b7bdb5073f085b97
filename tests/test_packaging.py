import ast
import importlib
import subprocess
import sys
import zipfile
from importlib.metadata import EntryPoint, packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from checkout import PACKAGES, ROOT, project

CORE_MODULES = ["fi_core.ops", "fi_core.comm", "fi_core.transformers"]
PUBLIC_MODULES = [*(package.name.replace("-", "_") for package in PACKAGES), *CORE_MODULES]
each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)


def version(name):
    return importlib.import_module(name.replace("-", "_")).__version__


def entry_points(folder):
    groups = project(folder).get("entry-points", {})
    return {EntryPoint(name, value, group) for group, entries in groups.items() for name, value in entries.items()}


def sources(package):
    files = (file for file in (package / "src").rglob("*") if file.suffix in (".py", ".j2", ".typed"))
    return {file.relative_to(package / "src").as_posix() for file in files}


def imported_modules(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def allowed_without_declaring(file):
    """fi-core chooses the compilers for all. Only those who have fi-trace or transformers load the files for them."""
    path = file.as_posix()
    optional = {"fi_trace": "trace" in path, "transformers": "transformers" in path}
    return {"cutlass", "triton", *(module for module, is_for_it in optional.items() if is_for_it)}


def wheel_contents(folder, destination):
    pytest.importorskip("hatchling")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", destination], cwd=folder, check=True
    )
    [wheel] = destination.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_the_bundle_repeats_its_packages_metadata():
    bundle, members = project(ROOT), list(map(project, PACKAGES))
    needed = {line for member in members for line in member["dependencies"] if not line.startswith("fi-")}
    assert set(bundle["dependencies"]) == needed
    assert entry_points(ROOT) == set().union(*map(entry_points, PACKAGES))
    assert {member["requires-python"] for member in members} == {bundle["requires-python"]}
    scripts = {name: target for member in members for name, target in member.get("scripts", {}).items()}
    assert set(bundle["scripts"].values()) == set(scripts.values())
    assert not bundle["scripts"].keys() & scripts.keys()


@each_package
def test_a_package_declares_what_it_imports(package):
    """Running an install misses what a sibling happens to bring, and imports that only a GPU reaches."""
    declared = {package.name, *(canonicalize_name(Requirement(x).name) for x in project(package)["dependencies"])}
    providers = packages_distributions()
    undeclared = set()
    for file in (package / "src").rglob("*.py"):
        for module in imported_modules(file) - allowed_without_declaring(file.relative_to(package)):
            names = [module] if module.startswith("fi_") else providers.get(module, [module])
            if declared.isdisjoint(map(canonicalize_name, names)):
                undeclared.add(f"{file.relative_to(package)}: {module}")
    assert undeclared == set()


@each_package
def test_the_changelog_has_this_version(package):
    assert f"## {version(package.name)}\n" in (package / "CHANGELOG.md").read_text()


def test_entry_points_load():
    assert all(entry_point.load() for entry_point in entry_points(ROOT))


@each_package
def test_a_wheel_holds_every_source_and_nothing_else(package, tmp_path):
    contents = wheel_contents(package, tmp_path)
    assert contents == sources(package)
    assert f"{package.name.replace('-', '_')}/py.typed" in contents


def test_the_bundles_wheel_holds_every_package_in_its_private_folder(tmp_path):
    folder = (ROOT / "tools/fi_suite.pth").read_text().strip()
    expected = {f"{folder}/{name}" for package in PACKAGES for name in sources(package)}
    assert wheel_contents(ROOT, tmp_path) == expected | {"fi_suite.pth"}


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_every_public_name_imports(name):
    module = importlib.import_module(name)
    assert module.__all__
    assert [public for public in module.__all__ if not hasattr(module, public)] == []


def test_importing_loads_no_compiler_and_leaves_cuda_alone():
    script = f"""
import sys, torch
before = set(sys.modules)
import {", ".join(PUBLIC_MODULES)}
heavy = {{"triton", "cutlass", "tvm_ffi", "transformers"}}
print(sorted(heavy & (set(sys.modules) - before)), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[] False"
