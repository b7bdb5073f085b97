"""Reads a dataset's folder. A bad file or line becomes a problem in a list, and the rest is still read."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import safetensors
import torch

from fi_trace import dtypes, schema
from fi_trace.files import Folder, parse
from fi_trace.schema import EXTENSION, FormatError, Json, Node

MANIFEST = ("fi_trace", "manifest.json")


class Workload(NamedTuple):
    place: str  # its file and line
    definition: Json
    json: Json
    unused_outputs: list[str]  # those that the recorded call did not ask for


def read_manifest(folder: Folder) -> Json:
    file = folder.file(*MANIFEST)
    if not file.exists():
        return {"version": schema.VERSION, "bytes": 0, "workloads": 0, "calls": {}, "over_budget": 0}
    manifest = Node(parse(file.read_bytes()))
    manifest.version()
    for number in (
        manifest["bytes"],
        manifest["workloads"],
        manifest["over_budget"],
        *manifest["calls"].members().values(),
    ):
        number.count()
    return dict(manifest.value)


class Dataset(Folder):
    """A folder of flat definitions, as a dump leaves them, reads as a dataset without workloads."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        super().__init__(root)
        self.problems: list[str] = []
        self.definitions: dict[str, Json] = {}
        self.places: dict[str, str] = {}
        for place, definition in self._objects("definitions/**/*.json" if self.has("definitions") else "*.json"):
            with self.noting(place):
                schema.check_definition(definition)
                name = definition["name"]
                Node(definition)["name"].require(name not in self.places, f"{self.places.get(name)} has that name")
                self.definitions[name], self.places[name] = definition, place

    def has(self, name: str) -> bool:
        return (self.root / name).is_dir()

    @contextlib.contextmanager
    def noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            self.problems.append(f"{place}: {error}")

    def workloads(self) -> list[Workload]:
        found = []
        for place, line in self._objects("workloads/**/*.jsonl"):
            with self.noting(place):
                definition = self._definition_for(line)
                for result in Node(line)["solution"], Node(line)["evaluation"]:
                    result.require(result.value is None, "results belong under traces/")
                schema.check_workload(line, definition)
                workload = Workload(
                    place, definition, line["workload"], line.get(EXTENSION, {}).get("unused_outputs", [])
                )
                self.stored_tensors(workload, read=False)
                found.append(workload)
        return found

    def solutions(self) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for place, solution in self._objects("solutions/**/*.json"):
            with self.noting(place):
                schema.check_solution(solution)
                found[Node(solution)["name"].require(solution["name"] not in found, "another has that name")] = solution
        return found

    def traces(self, solutions: dict[str, Json]) -> list[Json]:
        found = []
        for place, line in self._objects("traces/**/*.jsonl"):
            with self.noting(place):
                schema.check_workload(line, self._definition_for(line))
                schema.check_evaluation(line)
                Node(line)["solution"].require(line["solution"] in solutions, "no valid solution has that name")
                found.append(line)
        return found

    def stored_tensors(self, workload: Workload, *, read: bool = True) -> dict[str, torch.Tensor]:
        """Check the workload's blobs against its definition and, if `read`, load them."""
        tensors = {}
        for key, source in Node(workload.json, "workload")["inputs"].members().items():
            if source["type"].value != "safetensors":
                continue
            path = self.inside(source["path"].path, source["path"].value)
            source["path"].require(path.is_file(), "there is no such file")
            declaration = workload.definition["inputs"][key]
            wanted = schema.shape_of(workload.definition, declaration, workload.json["axes"]), declaration["dtype"]
            try:
                with safetensors.safe_open(path, "pt") as blob:
                    tensor = blob.get_tensor(
                        source["tensor_key"].among(blob.keys())
                    )  # maps the file, and reads none of it
            except safetensors.SafetensorError as error:
                raise FormatError(source["path"].path, f"names a damaged file, {path.name}: {error}") from error
            if (list(tensor.shape), tensor.dtype) != (wanted[0], dtypes.named(wanted[1])):
                raise FormatError(
                    source.path, f"is stored as {list(tensor.shape)} {tensor.dtype}, but must be {wanted}"
                )
            if read:
                tensors[key] = tensor.clone()
        return tensors

    def _definition_for(self, line: Json) -> Json:
        name = Node(line)["definition"]
        return self.definitions[name.require(name.of(str) in self.definitions, "no valid definition has that name")]

    def _objects(self, pattern: str) -> Iterator[tuple[str, Json]]:
        for file in sorted(self.root.glob(pattern)):
            texts, place = {}, str(file.relative_to(self.root))
            with self.noting(place):
                content = self.inside("the file", place).read_bytes()
                lines = enumerate(content.removeprefix(b"\xef\xbb\xbf").splitlines(), 1)
                is_lines = file.suffix == ".jsonl"
                texts = {f"{place}:{number}": x for number, x in lines if x.strip()} if is_lines else {place: content}
            for place, text in texts.items():
                value = None
                with self.noting(place):
                    value = parse(text)
                if value is not None:
                    yield place, value
