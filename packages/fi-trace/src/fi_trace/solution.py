"""Solutions: kernels that travel as source text. Calling one executes that text."""

import functools
import importlib
import json
import os
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from fi_trace import schema
from fi_trace.files import Folder, errors_naming, parse, write_whole
from fi_trace.schema import EXTENSION, Json, Node

INSTALLED_AUTHOR = "fi-trace"


class Solution:
    """The format's Solution object, given as a dict or as flashinfer-bench's model. Its language must run as Python."""

    def __init__(self, solution: Any) -> None:
        self.json: Json = solution if isinstance(solution, dict) else solution.model_dump(mode="json")
        schema.check_solution(self.json)
        Node(self.json)["spec"]["language"].among(schema.PYTHON_LANGUAGES)
        self.takes_outputs: bool = self.json["spec"].get("destination_passing_style", True)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        with errors_naming(path):
            return cls(parse(Path(path).read_bytes()))

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        # Real files, because Triton reads a kernel's source, in a package, so that they can import each other.
        self._directory = tempfile.TemporaryDirectory(prefix="fi_solution_")
        folder = Folder(self._directory.name)
        for source in self.json["sources"]:
            write_whole(folder.inside("sources.path", source["path"]), source["content"].encode())
        package = sys.modules[folder.root.name] = types.ModuleType(folder.root.name)
        package.__path__ = [str(folder.root)]
        file, name = self.json["spec"]["entry_point"].split("::")
        module = importlib.import_module(".".join([package.__name__, *Path(file).with_suffix("").parts]))
        function: Callable[..., Any] = getattr(module, name)
        return function


def installed_solution(definition: Json) -> Json:
    """The Solution that stands for the installed kernels, which a trace must name and flashinfer-bench can run."""
    signature = {key: definition[key] for key in ("axes", "inputs", "outputs", EXTENSION)}
    inputs = ", ".join(definition["inputs"])
    text = (
        "import json\n\nfrom fi_trace import installed_kernel\n\n"
        f"_kernel = installed_kernel(json.loads({json.dumps(signature)!r}))\n\n\n"
        f"def run({inputs}):\n    return _kernel({inputs})\n"
    )
    return {
        "name": f"installed_{definition['name']}",
        "definition": definition["name"],
        "author": INSTALLED_AUTHOR,
        "description": f"The installed fi-* packages' operator {definition[EXTENSION]['operator']}.",
        "spec": {
            "language": "python",
            "target_hardware": ["cuda", "cpu"],
            "entry_point": "main.py::run",
            "dependencies": ["fi-trace"],
            "destination_passing_style": False,
        },
        "sources": [{"path": "main.py", "content": text}],
    }
