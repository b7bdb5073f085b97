import shutil
import zipfile

import pytest
from click.testing import CliRunner
from packaging.version import Version

from checkout import ROOT, commit_all, committed_copy, git

pytest.importorskip("hatchling")
pytest.importorskip("fi_release")

from fi_release.__main__ import main
from fi_release.projects import pin_faults, read_projects
from fi_release.release import next_version

NOTES = "# Changelog\n\n## Unreleased\n\n- New.\n\n## 0.0.1\n\n- Old.\n"
CHANGELOG = "packages/fi-gemm/CHANGELOG.md"


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    folder = committed_copy(tmp_path_factory.mktemp("origin"))
    for project in read_projects(folder).values():
        if project.name in ("fi-gemm", "flashinfer-compat"):
            project.changelog.write_text(NOTES)
    commit_all(folder)
    return folder


@pytest.fixture
def clone(origin, tmp_path, monkeypatch):
    folder = shutil.copytree(origin, tmp_path / "a clone")
    git(folder, "remote", "add", "origin", origin)
    monkeypatch.chdir(folder / "packages")
    return folder


def release(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def version_of(name, folder):
    return read_projects(folder)[name].version


def state(folder):
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and ".git" not in file.parts}
    return files, git(folder, "show-ref", "--head"), git(folder, "worktree", "list"), git(folder, "ls-files", "--stage")


def assert_refused(folder, reason, *arguments):
    before = state(folder)
    result = release(*arguments)
    assert result.exit_code == 1 and reason in result.output
    assert state(folder) == before


def commit(folder, name, text):
    (folder / name).write_text(text)
    commit_all(folder)


def test_every_pin_on_a_sibling_admits_its_version():
    faults = pin_faults(read_projects(ROOT))
    assert faults == []


@pytest.mark.parametrize(
    ("wanted", "expected"), [("major", "2.0.0"), ("minor", "1.3.0"), ("patch", "1.2.4"), ("1.3.0-rc1", "1.3.0rc1")]
)
def test_the_next_version(wanted, expected):
    version = next_version(Version("1.2.3"), wanted)
    assert str(version) == expected


def test_a_release_bumps_builds_commits_and_tags_but_does_not_push(clone, origin):
    version, pushed = next_version(version_of("fi-gemm", clone), "patch"), git(origin, "show-ref")
    result = release("fi-gemm", "patch")
    assert result.exit_code == 0, result.output

    tag = f"fi-gemm-v{version}"
    assert git(clone, "describe", "--exact-match", "HEAD") == tag and git(clone, "branch", "--show-current")
    changed = git(clone, "diff", "--name-only", "HEAD~").splitlines()
    assert changed == [CHANGELOG, "packages/fi-gemm/src/fi_gemm/_version.py"]
    assert (clone / CHANGELOG).read_text() == NOTES.replace("Unreleased", str(version))
    assert git(clone, "status", "--porcelain") == "" and len(git(clone, "worktree", "list").splitlines()) == 1
    assert git(origin, "show-ref") == pushed

    wheel, sdist = sorted((clone / "dist").iterdir())
    assert (wheel.name, sdist.name) == (f"fi_gemm-{version}-py3-none-any.whl", f"fi_gemm-{version}.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("fi_gemm/_version.py").decode() == f'__version__ = "{version}"\n'


def test_a_version_that_has_no_tag_is_released_as_it_is_and_only_once(clone):
    version = version_of("fi-gemm", clone)
    commit(clone, CHANGELOG, NOTES.replace("Unreleased", str(version)))
    head = git(clone, "rev-parse", "HEAD")
    result = release("fi-gemm", str(version))
    assert result.exit_code == 0, result.output
    assert git(clone, "rev-parse", "HEAD") == git(clone, "rev-parse", f"fi-gemm-v{version}^{{commit}}") == head
    assert_refused(clone, f"the tag fi-gemm-v{version} exists", "fi-gemm", f"{version}.0")


def test_the_module_flashinfer_keeps_the_version_of_its_interface(clone):
    interface = read_projects(clone)["flashinfer-compat"].version_file.read_text().split(' = "')[1].split("+")[0]
    result = release("flashinfer-compat", "99.0.0")
    assert result.exit_code == 0, result.output
    assert git(clone, "tag") == "flashinfer-compat-v99.0.0"
    assert (clone / f"dist/flashinfer_python-{interface}+fi.99.0.0-py3-none-any.whl").exists()


def test_a_dry_run_keeps_nothing(clone):
    before = state(clone)
    result = release("fi-gemm", "patch", "--dry-run")
    assert result.exit_code == 0 and "Would tag fi-gemm-v" in result.output
    assert state(clone) == before


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("fi-gem", "patch"), "PACKAGE is 'fi-gem', but must be one with a changelog: fi-attention"),
        (("fi-bench", "patch"), "must be one with a changelog"),
        (("fi-gemm", "next"), "VERSION is 'next'"),
        (("fi-gemm", "0.0.2"), "must be at least the current"),
        (("fi-gemm", "99.0.0"), "fi-moe requires fi-gemm"),
        (("fi-gemm", "99.0.0"), "fi-bench requires fi-gemm"),
    ],
)
def test_a_wrong_request_changes_nothing(clone, arguments, reason):
    assert_refused(clone, reason, *arguments)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("# Changelog\n", "must start with a section"),
        ("## 0.0.1\n\n- Old.\n", "must start with a section"),
        ("## Unreleased\n\n## 0.0.1\n\n- Old.\n", "has nothing under `## Unreleased`"),
        ("## Unreleased\n\n- New.\n\n## {version}\n\n- Old.\n", "already has an older section"),
    ],
)
def test_a_wrong_changelog_changes_nothing(clone, text, reason):
    commit(clone, CHANGELOG, text.format(version=next_version(version_of("fi-gemm", clone), "patch")))
    assert_refused(clone, reason, "fi-gemm", "patch")


def test_a_stale_pin_in_an_extra_is_found(clone):
    name = "packages/fi-gemm/pyproject.toml"
    commit(clone, name, (clone / name).read_text() + '[project.optional-dependencies]\nold = ["FI_trace<0.0.1"]\n')
    assert_refused(clone, "which excludes fi-trace", "fi-gemm", "patch")


@pytest.mark.parametrize("name", ["README.md", "packages/fi-gemm/src/fi_gemm/new.py"])
def test_a_dirty_tree_is_refused(clone, name):
    (clone / name).write_text("# unsaved\n")
    assert_refused(clone, name, "fi-gemm", "patch")


def test_a_failed_build_changes_nothing(clone):
    (clone / "packages/fi-gemm/README.md").unlink()
    commit_all(clone)
    assert_refused(clone, "README.md", "fi-gemm", "patch")


def test_a_commit_without_an_author_changes_nothing(clone, monkeypatch):
    monkeypatch.setenv("GIT_AUTHOR_NAME", "")
    assert_refused(clone, "`git commit", "fi-gemm", "patch")


def test_a_failure_after_tagging_takes_the_tag_back(clone):
    (clone / ".git/index.lock").touch()  # as while another git command runs
    assert_refused(clone, "`git merge", "fi-gemm", "patch")


def test_outside_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    result = release("fi-gemm", "patch")
    assert result.exit_code == 1 and "git rev-parse" in result.output
