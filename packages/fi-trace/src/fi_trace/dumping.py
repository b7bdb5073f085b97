"""Writes the definition of every call in a block."""

import contextlib
import os

from fi_core import Call, Operator, observe, settings
from fi_core.api import public_name
from fi_core.observers import Proceed
from fi_trace.definition import definition_of
from fi_trace.description import Description
from fi_trace.files import Folder, write_json
from fi_trace.schema import Json
from fi_trace.seen import Seen
from fi_trace.template import Scalar
from fi_trace.watcher import Watcher


def save_definition(folder: Folder, definition: Json) -> None:
    write_json(folder.file(f"{definition['name']}.json"), definition)


class _Dump:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._watcher, self._seen = folder, Watcher(self._write), Seen()
        self._written: set[str] = set()
        self.ignores = self._seen.has

    def __call__(self, call: Call, proceed: Proceed) -> None:
        numbers = self._watcher.lookup(call)
        if isinstance(call.operator, Operator) and not self.ignores(call.operator, tuple(call.arguments.values())):
            self._seen.add(call, free=numbers or set())
        proceed()

    def _write(self, call: Call, description: Description) -> set[str]:
        """Returns the numbers that are inputs, such as a seed: their values are no part of the definition."""
        if description.name not in self._written:
            save_definition(self._folder, definition_of(description, public_name(call)))
            self._written.add(description.name)
        return {x.param for x in description.inputs.values() if isinstance(x.spec, Scalar) and not x.spec.optional}


def dump(folder: str | os.PathLike[str] | None = None) -> contextlib.AbstractContextManager[None]:
    """Write each distinct definition of the block's calls to `<folder>/<name>.json`, once, before its kernel runs."""
    return observe(_Dump(Folder(folder or settings.definitions_folder())))
