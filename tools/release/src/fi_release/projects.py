"""The repository's distributions: their versions, changelogs and pins on each other."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

# flashinfer-compat's version is FlashInfer's, then "+fi." and ours. Only ours is read and bumped.
_VERSION = re.compile(r'^((?:__version__|version) = "(?:[^"]*\+fi\.)?)([^"]+)', re.MULTILINE)
_SECTION = re.compile(r"^## +(.*?) *$", re.MULTILINE)
UNRELEASED = "Unreleased"


@dataclass(frozen=True)
class Project:
    name: str  # the folder's, if the distribution takes someone else's name
    folder: Path
    version_file: Path
    requirements: tuple[Requirement, ...]  # those of its extras too

    @classmethod
    def read(cls, folder: Path) -> "Project":
        config = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))
        project = config["project"]
        version_file = "pyproject.toml" if "version" in project else config["tool"]["hatch"]["version"]["path"]
        groups = [project.get("dependencies", []), *project.get("optional-dependencies", {}).values()]
        requirements = tuple(Requirement(line) for group in groups for line in group)
        name = project["name"] if project["name"].startswith("fi-") else folder.name
        return cls(name, folder, folder / version_file, requirements)

    @property
    def changelog(self) -> Path:
        return self.folder / "CHANGELOG.md"

    @property
    def version(self) -> Version:
        if found := _VERSION.search(self.version_file.read_text(encoding="utf-8")):
            return Version(found[2])
        raise ValueError(f"{self.version_file} sets no version")

    def changelog_faults(self, version: Version) -> list[str]:
        """The first section must describe `version`, under that heading or as unreleased."""
        _, *parts = _SECTION.split(self.changelog.read_text(encoding="utf-8"))
        headings, bodies = parts[::2], parts[1::2]
        subject = f"{self.name}'s changelog"
        if not headings or headings[0] not in (UNRELEASED, str(version)):
            return [f"{subject} must start with a section `## {UNRELEASED}` or `## {version}`"]
        if not bodies[0].strip():
            return [f"{subject} has nothing under `## {headings[0]}`"]
        if str(version) in headings[1:]:
            return [f"{subject} already has an older section `## {version}`"]
        return []

    def set_version(self, version: Version) -> None:
        """Write it into the version file, and over the changelog's first heading."""
        for file, pattern, new in (
            (self.version_file, _VERSION, rf"\g<1>{version}"),
            (self.changelog, _SECTION, f"## {version}"),
        ):
            file.write_text(pattern.sub(new, file.read_text(encoding="utf-8"), count=1), encoding="utf-8")


def read_projects(root: Path) -> dict[str, Project]:
    files = sorted([*root.glob("packages/*/pyproject.toml"), *root.glob("tools/*/pyproject.toml")])
    return {project.name: project for project in (Project.read(file.parent) for file in files)}


def pin_faults(projects: dict[str, Project]) -> list[str]:
    """An environment that exists runs on with such a pin, while a fresh install fails."""
    return [
        f"{project.name} requires {pin}, which excludes {sibling.name} {sibling.version}"
        for project in projects.values()
        for pin in project.requirements
        if (sibling := projects.get(canonicalize_name(pin.name)))
        and not pin.specifier.contains(sibling.version, prereleases=True)
    ]
