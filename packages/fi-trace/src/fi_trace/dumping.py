"""Writes the definition of every call in a block."""

import contextlib
import os

from fi_core import Call, observe, settings
from fi_core.api import public_name
from fi_core.observers import Proceed
from fi_trace.definition import definition_of
from fi_trace.description import Description
from fi_trace.files import Folder, write_json
from fi_trace.schema import Json
from fi_trace.watcher import Watcher


def save_definition(folder: Folder, definition: Json) -> None:
    write_json(folder.file(f"{definition['name']}.json"), definition)


def dump(folder: str | os.PathLike[str] | None = None) -> contextlib.AbstractContextManager[None]:
    """Write each distinct definition of the block's calls to `<folder>/<name>.json`, once, before its kernel runs."""
    destination, written = Folder(folder or settings.definitions_folder()), set()

    def write(call: Call, description: Description) -> None:
        if description.name not in written:
            save_definition(destination, definition_of(description, public_name(call)))
            written.add(description.name)

    lookup = Watcher(write).lookup

    def dump_call(call: Call, proceed: Proceed) -> None:
        lookup(call)
        proceed()

    return observe(dump_call)
