"""Writes workloads into a dataset that several processes share, within one budget."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch

from fi_trace.dataset import MANIFEST, read_manifest
from fi_trace.files import Folder, append_line, errors_naming, parse, write_json, write_whole
from fi_trace.schema import EXTENSION, Json, check_definition


def lock(folder: Folder) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.file(MANIFEST[0], "lock"))


def _serialised(values: Mapping[str, Any]) -> bytes:
    tensors = {
        key: x.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, x in values.items()
        if isinstance(x, torch.Tensor)
    }
    return safetensors.torch.save(tensors) if tensors else b""


def _signature(definition: Json) -> list[object]:
    """What workloads depend on. The reference and the operator's arguments may differ from one release to the next."""
    tensors = definition["inputs"] | definition["outputs"]
    sizes = {name: axis.get("value") for name, axis in definition["axes"].items()}
    return [sizes, *((key, x["shape"], x["dtype"]) for key, x in tensors.items())]


class Store(Folder):
    """The budget covers `workloads/` and `blob/`, including what earlier runs left there."""

    def __init__(self, root: str | os.PathLike[str], budget_bytes: float, max_workloads: float = math.inf) -> None:
        super().__init__(root)
        self._budget, self._max_workloads = budget_bytes, max_workloads
        self._known: set[str] = set()
        with self._manifest() as manifest:
            lists = list(self.root.glob("workloads/**/*.jsonl"))
            manifest["bytes"] = sum(file.stat().st_size for file in (*lists, *self.root.glob("blob/**/*.safetensors")))
            manifest["workloads"] = sum(len(file.read_bytes().splitlines()) for file in lists)
        self._last_seen = manifest

    def has_room(self, size: int) -> bool:
        """As far as this process knows, so that a full store costs no lock and no copy from the GPU."""
        used = self._last_seen
        return bool(used["bytes"] + size <= self._budget and used["workloads"] < self._max_workloads)

    def add_definition(self, definition: Json) -> None:
        file = self.file("definitions", definition["op_type"], f"{definition['name']}.json")
        if not file.exists():
            return write_json(file, definition)
        with errors_naming(file):
            check_definition(stored := parse(file.read_bytes()))
        if _signature(stored) != _signature(definition):
            raise ValueError(f"{file} has other inputs or outputs than this call; record into another folder")

    def add_workload(
        self, definition: Json, axes: Json, values: Mapping[str, Any], unused: list[str]
    ) -> tuple[str, bool]:
        """`values` holds the inputs to keep. Returns the id, which hashes the content, and whether it was written."""
        name, blob = definition["name"], _serialised(values)
        scalars = {key: value for key, value in values.items() if not isinstance(value, torch.Tensor)}
        uuid = hashlib.sha256(json.dumps([name, axes, scalars, unused]).encode() + blob).hexdigest()[:32]
        if uuid in self._known:
            return uuid, False
        self._known.add(uuid)
        blob_file = self._blob_file("workloads", definition, uuid)
        inputs: Json = dict.fromkeys(definition["inputs"], {"type": "random"})
        for key, value in values.items():
            stored = {"type": "safetensors", "path": blob_file.relative_to(self.root).as_posix(), "tensor_key": key}
            inputs[key] = {"type": "scalar", "value": value} if key in scalars else stored
        line = {"definition": name, "workload": {"uuid": uuid, "axes": axes, "inputs": inputs}}
        line |= {"solution": None, "evaluation": None} | ({EXTENSION: {"unused_outputs": unused}} if unused else {})

        file = self.file("workloads", definition["op_type"], f"{name}.jsonl")
        with self._manifest() as manifest:
            if file.exists() and uuid.encode() in file.read_bytes():
                return uuid, False
            if not self._spend(manifest, len(blob) + len(json.dumps(line)) + 1, workloads=1):
                return uuid, False
            if blob:
                write_whole(blob_file, blob)
            append_line(file, line)
        return uuid, True

    def add_outputs(self, definition: Json, uuid: str, values: Mapping[str, Any]) -> None:
        blob = _serialised(values)
        with self._manifest() as manifest:
            if self._spend(manifest, len(blob), workloads=0):
                write_whole(self._blob_file("outputs", definition, uuid), blob)

    def add_counts(self, calls: Mapping[str, int], over_budget: int) -> None:
        with self._manifest() as manifest:
            manifest["calls"] |= {name: manifest["calls"].get(name, 0) + count for name, count in calls.items()}
            manifest["over_budget"] += over_budget

    def _spend(self, manifest: Json, size: int, workloads: int) -> bool:
        if manifest["bytes"] + size > self._budget or manifest["workloads"] + workloads > self._max_workloads:
            manifest["over_budget"] += 1
            return False
        manifest["bytes"] += size
        manifest["workloads"] += workloads
        return True

    def _blob_file(self, kind: str, definition: Json, uuid: str) -> Path:
        name = definition["name"]
        return self.file("blob", kind, definition["op_type"], name, f"{name}_{uuid}.safetensors")

    @contextlib.contextmanager
    def _manifest(self) -> Iterator[Json]:
        with lock(self):
            with errors_naming(self.file(*MANIFEST)):
                manifest = self._last_seen = read_manifest(self)
            yield manifest
            write_json(self.file(*MANIFEST), manifest)
