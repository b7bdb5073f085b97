"""The reasoned list of what engines use and we do not offer."""

import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from fi_compat.scan.check import Gap

KNOWN = Path(__file__).with_name("excuses.toml")


class Excuse(NamedTuple):
    why: str
    reached: bool
    names: Sequence[str] = ("*",)
    files: Sequence[str] = ()

    def covers(self, gap: Gap) -> bool:
        in_scope = any(fnmatchcase(gap.use.file, x) for x in self.files) if self.files else not gap.use.at_import
        return in_scope and any(fnmatchcase(gap.what.removeprefix("flashinfer."), x) for x in self.names)


def read_excuses(path: Path = KNOWN) -> list[Excuse]:
    return [Excuse(**entry) for entry in tomllib.loads(path.read_text())["excuse"]]
