"""Paths that stay inside their folder, and files that appear whole."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from fi_trace.schema import FormatError, Json, check_name


class Folder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).resolve()

    def file(self, *names: str) -> Path:
        """The path with these components, each of which must be a plain name."""
        return self.inside("name", Path(*(check_name("name", name) for name in names)))

    def inside(self, field: str, path: str | Path) -> Path:
        """Refuses a path that leads outside, even through a link."""
        if "\0" in str(path) or not Path(os.path.realpath(self.root / path)).is_relative_to(self.root):
            raise FormatError(field, f"is {str(path)!r}, which leads outside {self.root}")
        return self.root / path


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Json) -> None:
    write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def append_line(path: Path, value: Json) -> None:
    """The caller holds the dataset's lock. A write that fails leaves no part of the line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        unfinished = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        line = b"\n" * unfinished + json.dumps(value).encode() + b"\n"
        if file.write(line) < len(line):
            file.truncate(size)
            raise OSError(f"no room for another line in {path}")


@contextlib.contextmanager
def errors_naming(file: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise ValueError(f"{file}: {error}") from error


def parse(content: bytes) -> Json:
    try:
        value = json.loads(content)  # takes a byte order mark and any line ending
    except (ValueError, RecursionError) as error:
        raise FormatError("JSON", f"is malformed or cut short: {error}") from error
    if not isinstance(value, dict):
        raise FormatError("JSON", f"holds a {type(value).__name__}, but must hold an object")
    return value
