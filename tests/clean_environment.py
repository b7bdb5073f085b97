"""Virtual environments that see only what is declared, and download nothing.

Third-party distributions are links to those that run the tests, so there is one torch. pip has no index, and still
resolves every requirement.
"""

import importlib.metadata
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def third_party_closure(lines):
    """The installed distributions that these requirements bring, by name. Ours are left for pip to install."""
    found, seen, pending = {}, set(), [(line, "") for line in lines]
    while pending:
        line, asked_by_extra = pending.pop()
        requirement = Requirement(line)
        name = canonicalize_name(requirement.name)
        if name.startswith("fi-") or not (
            requirement.marker is None or requirement.marker.evaluate({"extra": asked_by_extra})
        ):
            continue
        found[name] = found.get(name) or importlib.metadata.distribution(name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                pending += [(line, extra) for line in found[name].requires or ()]
    return found


def link(lines, site_packages):
    for distribution in third_party_closure(lines).values():
        # Whole top-level folders, and single files outside site-packages, such as the program `ninja`.
        for entry in {str(file) if file.parts[0] == ".." else file.parts[0] for file in distribution.files}:
            target = Path(os.path.normpath(site_packages / entry))
            if entry != "__pycache__" and not target.is_symlink():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(distribution.locate_file(entry))


def _site_packages(prefix):
    return Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))


class Environment:
    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        venv.create(self.prefix, symlinks=True)
        self.site_packages = _site_packages(self.prefix)
        self._installer = _site_packages(folder / "installer")  # pip alone sees these
        link(["pip", "hatchling"], self._installer)
        ours = ("PIP_", "PYTHON", "FI_", "FLASHINFER_", "TRITON_")
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self._variables |= {"PIP_CONFIG_FILE": os.devnull, "FLASHINFER_WORKSPACE_BASE": str(folder)}

    def run(self, program, *arguments, cwd=None, **variables):
        """Run one of this environment's programs, and return all that it printed."""
        result = subprocess.run(
            [self.prefix / "bin" / program, *arguments],
            cwd=cwd or self.folder,
            env=self._variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode:
            raise RuntimeError(f"{program} ended with status {result.returncode}:\n{result.stdout}")
        return result.stdout

    def python(self, code):
        return self.run("python", "-c", code)

    def pip(self, *arguments, cwd=None):
        options = ("--disable-pip-version-check", "--no-cache-dir")
        return self.run("python", "-m", "pip", *options, *arguments, cwd=cwd, PYTHONPATH=str(self._installer))

    def install(self, arguments, declared=(), cwd=None):
        """`pip install`, with the third-party requirements `declared` already met."""
        link(declared, self.site_packages)
        self.pip("install", "--no-index", "--no-build-isolation", "--no-compile", *arguments, cwd=cwd)

    def installed(self):
        """The names of our distributions."""
        return {canonicalize_name(x.name.split("-")[0]) for x in self.site_packages.glob("fi_*.dist-info")}
