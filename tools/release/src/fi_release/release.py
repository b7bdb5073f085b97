"""A release is made in a temporary work tree, so the checkout changes only once everything has passed."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from packaging.version import InvalidVersion, Version

from fi_release.projects import pin_faults, read_projects


class Refusal(click.ClickException):
    def __init__(self, *reasons: str) -> None:
        super().__init__("nothing was released:\n" + "\n".join(f"  {reason}" for reason in reasons))


def _run(folder: Path, *command: str | Path) -> str:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        raise Refusal(f"`{' '.join(map(str, command))}` failed", *(result.stdout + result.stderr).splitlines())
    return result.stdout.rstrip()


def next_version(current: Version, wanted: str) -> Version:
    major, minor, patch = current.major, current.minor, current.micro
    steps = {"major": f"{major + 1}.0.0", "minor": f"{major}.{minor + 1}.0", "patch": f"{major}.{minor}.{patch + 1}"}
    try:
        version = Version(steps.get(wanted, wanted))
    except InvalidVersion:
        raise Refusal(f"VERSION is {wanted!r}, but must be major, minor, patch or a version such as 1.2.0") from None
    if version < current:
        raise Refusal(f"VERSION is {version}, but must be at least the current {current}")
    return version


@contextlib.contextmanager
def _work_tree(root: Path) -> Iterator[Path]:
    """It holds only what is committed, and shares the checkout's settings, objects and tags."""
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "release")
        _run(root, "git", "worktree", "add", "--detach", tree, "HEAD")
        try:
            yield tree
        finally:
            _run(root, "git", "worktree", "remove", "--force", tree)


def _prepare(tree: Path, name: str, wanted: str, built: Path) -> str:
    """Bump, check and build in `tree`, and return the tag to make."""
    projects = read_projects(tree)
    released = [project.name for project in projects.values() if project.changelog.exists()]
    if name not in released:
        raise Refusal(f"PACKAGE is {name!r}, but must be one with a changelog: {', '.join(released)}")
    project = projects[name]
    version = next_version(project.version, wanted)
    tags = _run(tree, "git", "tag", "--list", f"{name}-v*").split()
    faults = [f"the tag {tag} exists" for tag in tags if _is_tag_of(tag, name, version)]
    faults += project.changelog_faults(version)
    project.set_version(version)
    if faults := faults + pin_faults(projects):
        raise Refusal(*faults)
    _run(project.folder, sys.executable, "-m", "hatchling", "build", "--directory", built)
    return f"{name}-v{version}"


def _is_tag_of(tag: str, name: str, version: Version) -> bool:
    """By value, since pip takes 1.2 and 1.2.0 for one version."""
    try:
        return Version(tag.removeprefix(f"{name}-v")) == version
    except InvalidVersion:
        return False


def release(folder: Path, name: str, wanted: str, dry_run: bool) -> tuple[str, list[Path]]:
    """Release a package of the repository around `folder`. Return its tag, and its files in dist/."""
    root = Path(_run(folder, "git", "rev-parse", "--show-toplevel"))
    if changes := _run(root, "git", "status", "--porcelain", "--untracked-files=normal"):
        raise Refusal("commit or remove these changes first:", *changes.splitlines())

    with _work_tree(root) as tree, contextlib.ExitStack() as undo:
        built = tree.parent / "built"
        tag = _prepare(tree, name, wanted, built)
        files = [root / "dist" / file.name for file in sorted(built.iterdir())]
        if dry_run:
            return tag, files
        if _run(tree, "git", "diff", "--name-only"):  # a first release may keep its version
            _run(tree, "git", "commit", "--all", "--message", f"Release {tag}")
        _run(tree, "git", "tag", "--annotate", tag, "--message", tag)
        undo.callback(_run, root, "git", "tag", "--delete", tag)
        (root / "dist").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root / "dist") as staged:  # so that only renames follow the merge
            shutil.copytree(built, staged, dirs_exist_ok=True)
            _run(root, "git", "merge", "--ff-only", f"{tag}^{{commit}}")
            undo.pop_all()
            for file in files:
                Path(staged, file.name).replace(file)
    return tag, files
