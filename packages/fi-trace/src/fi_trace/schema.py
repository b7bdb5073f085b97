"""The rules of the format's four objects. Checking executes nothing."""

import ast
import keyword
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from fi_trace import dtypes

Json = dict[str, Any]
EXTENSION = "fi_trace"  # the one key that we add to definitions and workloads; other readers drop it
VERSION = 1  # of what is under that key, and of the manifest
PYTHON_LANGUAGES = ("python", "triton", "cutedsl", "tilelang")  # those of solutions that can be imported
_NUMBER = (int, float)
_KINDS = {
    str: "text that is not empty",
    int: "a whole number",
    dict: "an object",
    list: "a list",
    bool: "true or false",
}
_SOURCES = {"input", "output", "value", "dtype", "ones_between"}  # of an operator's argument
_BLOCKS = {
    "PASSED": ("correctness", "performance"),
    "INCORRECT_NUMERICAL": ("correctness",),
    **dict.fromkeys(["INCORRECT_SHAPE", "INCORRECT_DTYPE", "RUNTIME_ERROR", "COMPILE_ERROR", "TIMEOUT"], ()),
}
_FIGURES = {
    "correctness": ("max_relative_error", "max_absolute_error"),
    "performance": ("latency_ms", "reference_latency_ms", "speedup_factor"),
}


class FormatError(ValueError):
    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"{field} {complaint}")


class Node:
    """A place in a JSON object, which knows its own path for error messages."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value, self.path = value, path

    def __getitem__(self, key: str) -> "Node":
        return Node(self.of(dict).get(key), f"{self.path}.{key}".lstrip("."))

    def require(self, holds: object, need: str) -> Any:
        if not holds:
            raise FormatError(self.path, f"is {'missing' if self.value is None else repr(self.value)[:80]}, but {need}")
        return self.value

    def of(self, *kinds: type) -> Any:
        holds = type(self.value) in kinds and self.value != ""
        return self.require(holds, f"must be {_KINDS.get(kinds[-1], 'a number')}")

    def among(self, choices: Collection[str]) -> Any:
        return self.require(
            isinstance(self.value, str) and self.value in choices, f"must be one of: {', '.join(choices)}"
        )

    def count(self) -> Any:
        return self.require(self.of(int) >= 0, "must not be negative")

    def name(self) -> str:
        return check_name(self.path, self.of(str))

    def members(self) -> dict[str, "Node"]:
        return {key: self[key] for key in self.of(dict)}

    def elements(self) -> list["Node"]:
        return [Node(value, f"{self.path}[{index}]") for index, value in enumerate(self.of(list))]

    def optional_list(self, key: str) -> list["Node"]:
        """It may be left out, but flashinfer-bench refuses a null."""
        return self[key].elements() if key in self.value else []

    def description(self) -> None:
        self["description"].require(isinstance(self["description"].value, str | None), "must be text")

    def python(self, mode: str) -> Any:
        try:
            return ast.parse(self.of(str), mode=mode)
        except (SyntaxError, RecursionError) as error:
            raise FormatError(self.path, f"is not valid Python: {error}") from error

    def version(self) -> None:
        version = self["version"]
        version.require(0 < version.of(int) <= VERSION, f"this fi-trace reads 1 to {VERSION}; upgrade it")


def check_name(field: str, name: str) -> str:
    """Names become files and folders."""
    if name in ("", ".", "..") or any(character in name for character in "/\\\0"):
        raise FormatError(field, f"is {name!r}, but must be a plain name, not a path")
    return name


def shape_of(definition: Json, declaration: Json, axes: Json) -> list[int]:
    return [definition["axes"][name].get("value", axes.get(name)) for name in declaration["shape"]]


def check_definition(definition: Json) -> None:
    root = Node(definition)
    for key in "name", "op_type":
        root[key].name()
    axes, inputs, outputs = root["axes"].members(), root["inputs"].members(), root["outputs"].members()
    for part in root, *axes.values(), *inputs.values(), *outputs.values():
        part.description()
    for tensor in (*inputs.values(), *outputs.values()):
        tensor["dtype"].among(dtypes.DECLARABLE)
        tensor["shape"].require("shape" in tensor.value, "must be a list of axes, or null for a scalar")
        for dimension in [] if tensor["shape"].value is None else tensor["shape"].elements():
            dimension.among(axes)
    for key, tensor in inputs.items():
        tensor.require(key not in outputs, "an output has the same name")
        tensor.require(key.isidentifier() and not keyword.iskeyword(key), "its name must suit a Python argument")
    carried = {name for tensor in inputs.values() for name in tensor["shape"].value or ()}
    for name, axis in axes.items():
        if axis["type"].among(("const", "var")) == "const":
            axis["value"].count()
        else:
            axis.require(name in carried and "value" not in axis.value, "a var axis takes its size from an input")
    for constraint in root.optional_list("constraints"):
        constraint.python("eval")
    for tag in root.optional_list("tags"):
        tag.of(str)
    functions = {node.name: node for node in root["reference"].python("exec").body if isinstance(node, ast.FunctionDef)}
    root["reference"].require("run" in functions, "needs a top-level `def run`")
    taken = [argument.arg for argument in functions["run"].args.args]
    if set(taken) == inputs.keys() and taken != list(inputs):  # as after an editor sorts the keys
        raise FormatError("inputs", f"has the order {', '.join(inputs)}, but `run` takes {', '.join(taken)}")
    if EXTENSION in definition:
        _check_binding(root[EXTENSION], inputs, outputs)


def _check_binding(binding: Node, inputs: Collection[str], outputs: Collection[str]) -> None:
    binding.version()
    binding["operator"].of(str)
    unbound = {*inputs, *outputs}
    for argument in binding["arguments"].members().values():
        parts = argument.members()
        argument.require(parts.keys() & _SOURCES, "must say where it comes from")
        for role, part in parts.items():
            if role == "transpose":
                part.require([type(axis.value) for axis in part.elements()] == [int, int], "must be two axes")
            elif role == "value":
                part.require(not isinstance(part.value, (list, dict)), "must be a number, text, a bool or null")
            elif role in ("view", "dtype"):
                part.of(str)
            else:
                unbound.discard(part.among(outputs if role == "output" else inputs))
    if unbound:
        raise FormatError(binding["arguments"].path, f"has no argument for {', '.join(sorted(unbound))}")


def check_workload(line: Json, definition: Json) -> None:
    """Check the workload in a line of `workloads/` or `traces/`."""
    workload = Node(line)["workload"]
    workload["uuid"].name()
    variable = [name for name, axis in definition["axes"].items() if axis["type"] == "var"]
    for part, names in (workload["axes"], variable), (workload["inputs"], list(definition["inputs"])):
        part.require(part.of(dict).keys() == set(names), f"must have exactly: {', '.join(names)}")
    for axis in workload["axes"].members().values():
        axis.count()
    for key, source in workload["inputs"].members().items():
        is_scalar = definition["inputs"][key]["shape"] is None
        kind = source["type"].among(("scalar",) if is_scalar else ("random", "safetensors"))
        if kind == "scalar":
            source["value"].of(bool, *_NUMBER)
        for part in [source["path"], source["tensor_key"]] if kind == "safetensors" else []:
            part.of(str)
    for output in Node(line)[EXTENSION]["unused_outputs"].elements() if EXTENSION in line else ():
        output.among(definition["outputs"])


def check_evaluation(line: Json) -> None:
    evaluation = Node(line)["evaluation"]
    for part in Node(line)["solution"], evaluation["timestamp"], evaluation["environment"]["hardware"]:
        part.of(str)
    status = evaluation["status"].among(_BLOCKS)
    for block, figures in _FIGURES.items():
        if block not in _BLOCKS[status]:
            evaluation[block].require(evaluation[block].value is None, f"{status} has none")
        for figure in (evaluation[block][name] for name in figures if block in _BLOCKS[status]):
            figure.require(not figure.of(*_NUMBER) < 0, "must not be negative")


def check_solution(solution: Json) -> None:
    root, paths = Node(solution), list[str]()
    for key in "name", "definition", "author":
        root[key].name()
    for source in root["sources"].elements():
        source["content"].of(str)
        path = PurePosixPath(text := source["path"].of(str))
        is_inside = path.parts and not path.is_absolute() and ".." not in path.parts
        paths.append(source["path"].require(is_inside and text not in paths, "must be unique, relative and free of .."))
    root.description()
    spec = root["spec"]
    spec["language"].among((*PYTHON_LANGUAGES, "cpp", "cuda"))
    for entry in *spec["target_hardware"].elements(), *spec.optional_list("dependencies"):
        entry.of(str)
    spec["target_hardware"].require(spec["target_hardware"].value, "must not be empty")
    file, *function = spec["entry_point"].of(str).split("::")
    spec["entry_point"].require(file in paths and len(function) == 1, "must be <a file of sources>::<function>")
    if "destination_passing_style" in spec.value:
        spec["destination_passing_style"].of(bool)
