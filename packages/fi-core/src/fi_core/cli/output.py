"""Tables and messages that the commands share."""

from collections.abc import Iterable, Sequence

import rich.box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fi_core.jit.cache import Entry

OK, WARNING, FAILED = Text("ok", "green"), Text("warning", "yellow"), Text("FAILED", "bold red")
NO_EXAMPLES = "no package lists its examples; install the fi-* packages with pip, which PYTHONPATH does not replace"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=rich.box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a log or a pipe gets one line for each row
    console.print(table)


def print_entries(entries: Iterable[Entry]) -> None:
    print_table(
        ["Entry", "Compiler", "Registers", "Spilled bytes", "Shared bytes", "File KiB"],
        (
            [
                entry.folder.name,
                entry.compiler_version,
                str(entry.registers),
                str(entry.spilled_bytes),
                "-" if entry.shared_bytes is None else str(entry.shared_bytes),
                str(entry.library.stat().st_size // 1024),
            ]
            for entry in entries
        ),
    )


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
