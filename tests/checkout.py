"""The repository's distributions, and throw-away git repositories that hold them."""

import shutil
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = sorted(file.parent for file in ROOT.glob("packages/*/pyproject.toml"))


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def git(folder, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "Change")


def committed_copy(folder):
    """The sources as they are now, less what git ignores. It works where the checkout has no .git."""
    for name in ("packages", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "LICENSE", "README.md", "hatch.toml", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init", "--quiet")
    settings = {"user.name": "Test", "user.email": "test@example.com", "commit.gpgSign": "no", "tag.gpgSign": "no"}
    for name, value in settings.items():
        git(folder, "config", name, value)
    commit_all(folder)
    git(folder, "clean", "--quiet", "--force", "-dX")
    return folder
