"""A card's recorded results: `<card>.csv`, `<card>.json` for how they came about, and `<card>.notes.md` by hand."""

import csv
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from fi_bench.measure import Measurement


class Result(NamedTuple):
    """One line of the CSV. `peer` is the fastest peer whose output was right."""

    group: str
    row: str
    floor_us: float
    ours_us: float | None
    peer: str | None
    peer_us: float | None

    @classmethod
    def of(cls, measured: Measurement, card: str) -> Self:
        row, peer = measured.row, measured.fastest_peer
        peer_us = measured.times_us[peer] if peer else None
        return cls(row.group, row.name, row.floor_us(card), measured.ours_us, peer, peer_us)

    @property
    def ratio(self) -> float | None:
        """Above 1 where we are faster."""
        return self.peer_us / self.ours_us if self.peer_us and self.ours_us else None


def by_group(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return groups


def mean_ratio(results: Sequence[Result]) -> str:
    ratios = [result.ratio for result in results if result.ratio]
    if not ratios:
        return "no row has both our time and a peer's"
    return f"geometric mean {statistics.geometric_mean(ratios):.2f} over {len(ratios)} of {len(results)} rows"


@dataclass
class Record:
    folder: Path
    card: str
    full_name: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    untimed: dict[str, str] = field(default_factory=dict)
    peak_mib: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path, card: str) -> Self:
        """What `folder` holds for `card`, which may be nothing yet."""
        record = cls(folder, card)
        if record._path("csv").exists():
            about = json.loads(record._path("json").read_text())
            record.full_name, record.versions, record.untimed = about["card"], about["versions"], about["untimed"]
            record.peak_mib = about.get("peak_mib", {})
            with record._path("csv").open(newline="") as file:
                _, *lines = csv.reader(file)
            for group, row, floor, ours, peer, peer_us in lines:
                record.results[row] = Result(group, row, float(floor), _time(ours), peer or None, _time(peer_us))
        return record

    @property
    def notes(self) -> str:
        path = self._path("notes.md")
        return path.read_text(encoding="utf-8").strip() if path.exists() else ""

    def update(self, measured: Measurement) -> None:
        name = measured.row.name
        self.results[name] = Result.of(measured, self.card)
        self.untimed[name] = ", ".join(f"{label} {why.reason}" for label, why in measured.untimed.items())
        self.peak_mib[name] = measured.peak_memory

    def save(self, order: Sequence[str]) -> None:
        """Writes the rows in `order`, then any that it does not name."""
        names = [name for name in dict.fromkeys([*order, *self.results]) if name in self.results]
        untimed, peak_mib = ({name: x[name] for name in names if x.get(name)} for x in (self.untimed, self.peak_mib))
        self.folder.mkdir(parents=True, exist_ok=True)
        about = {"card": self.full_name, "versions": self.versions, "untimed": untimed, "peak_mib": peak_mib}
        self._path("json").write_text(json.dumps(about, indent=2) + "\n")
        with self._path("csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(Result._fields)
            for name in names:
                writer.writerow(f"{cell:.2f}" if isinstance(cell, float) else cell for cell in self.results[name])

    def _path(self, extension: str) -> Path:
        return self.folder / f"{self.card}.{extension}"


def _time(cell: str) -> float | None:
    return float(cell) if cell else None
