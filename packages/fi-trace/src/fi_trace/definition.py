"""A description as the format's JSON object, with a `run` that calls the one reference."""

import ast
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fi_core import Operator
from fi_trace import dtypes
from fi_trace.description import Description, Field
from fi_trace.schema import EXTENSION, VERSION, Json, check_definition
from fi_trace.source import literal, self_contained
from fi_trace.template import Const, OnesBetween, Tensor


def definition_of(description: Description, api: str) -> Json:
    template, sizes = description.template, description.sizes
    axes = {
        name: ({"type": "const", "value": sizes[name]} if isinstance(axis, Const) else {"type": "var"}) | _about(axis)
        for name, axis in template.axes.items()
        if name in sizes
    }
    absent = {*template.axes, *template.inputs} - {*axes, *description.inputs}
    definition = {
        "name": description.name,
        "op_type": template.op_type,
        **_about(template),
        "tags": [f"fi_api:{api}", *template.tags],
        "axes": axes,
        "constraints": [text for text in template.constraints if absent.isdisjoint(_names_in(text))],
        "inputs": {key: _declaration(field) for key, field in description.inputs.items()},
        "outputs": {key: _declaration(field) for key, field in description.outputs.items()},
    }
    definition |= {key: self_contained(code) for key in ("check", "init") if (code := getattr(template, key))}
    operator = description.operator
    if isinstance(operator, Operator):
        definition["reference"] = _operator_source(description, operator)
        arguments = {name: _binding(description, name) for name in operator.parameters}
        definition[EXTENSION] = {"version": VERSION, "operator": operator.name, "arguments": arguments}
    else:
        definition["reference"] = _function_source(description)
    check_definition(definition)
    return definition


def _about(part: Any) -> Json:
    return {"description": part.description} if part.description else {}


def _names_in(expression: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}


def _declaration(field: Field) -> Json:
    shape = list(field.spec.dim_names) if isinstance(field.spec, Tensor) else None
    return {"shape": shape, "dtype": dtypes.declared(field.dtype), **_about(field.spec)}


def _reinterpreted(field: Field) -> str | None:
    real = dtypes.name_of(field.dtype)
    return real if isinstance(field.spec, Tensor) and real != dtypes.declared(field.dtype) else None


def _binding(description: Description, param: str) -> Json:
    """Where one argument of the operator comes from, as data: binding.py reads it without running anything."""
    binding: Json = {}
    for role, fields in ("input", description.inputs), ("output", description.outputs):
        for key, field in fields.items():
            if field.param == param:
                transpose = getattr(field.spec, "transpose", None)
                binding |= {role: key, "transpose": transpose and list(transpose), "view": _reinterpreted(field)}
    if binding:
        return {key: value for key, value in binding.items() if value}
    value = description.settings[param]
    if isinstance(value, torch.dtype):
        return {"dtype": dtypes.name_of(value)}
    return {"ones_between": value.indptr} if isinstance(value, OnesBetween) else {"value": value}


def _argument_text(binding: Json) -> str:
    if "ones_between" in binding:
        return f"torch.ones_like({binding['ones_between']}[1:])"
    if "dtype" in binding:
        return f"torch.{binding['dtype']}"
    if "input" not in binding:
        return literal(binding["value"])
    view = f".view(torch.{binding['view']})" if binding.get("view") else ""
    return f"{binding['input']}{view}{_transposed(binding.get('transpose'))}"


def _transposed(axes: Iterable[int] | None) -> str:
    return f".transpose{tuple(axes)}" if axes else ""


def _result_text(text: str, field: Field) -> str:
    text += _transposed(getattr(field.spec, "transpose", None))
    if _reinterpreted(field):
        return f"{text}.view(torch.{dtypes.declared(field.dtype)})"
    # Floats keep the precision of the inputs, so that fp32 inputs give the exact result.
    return text if field.dtype.is_floating_point else f"{text}.to({field.dtype})"


def _operator_source(description: Description, operator: Operator) -> str:
    arguments = []
    for name in operator.reads:
        binding = _binding(description, name)
        # A reference may update its arguments in place, and `run` must leave its inputs alone.
        is_overwritten = name in operator.writes and "input" in binding
        arguments.append(f"{name}={_argument_text(binding)}{'.clone()' * is_overwritten}")
    places = [operator.writes.index(field.param) for field in description.outputs.values()]
    return _source(description, operator.reference, arguments, places, len(operator.writes))


def _function_source(description: Description) -> str:
    """A function's reference takes the template's inputs in order, then any settings by name."""
    template = description.template
    if template.reference is None:
        raise ValueError(f"the template of {description.operator.name} needs a reference")
    texts = {key: _argument_text({"input": key, "view": _reinterpreted(x)}) for key, x in description.inputs.items()}
    arguments = [texts.get(key, "None") for key in template.inputs]
    signature = inspect.signature(template.reference)
    constants = {name: size for name, size in description.sizes.items() if name not in description.var_sizes}
    known = description.settings | constants
    settings = {name: known[name] for name in list(signature.parameters)[len(arguments) :] if name in known}
    signature.bind(*arguments, **settings)
    arguments += (f"{name}={literal(value)}" for name, value in settings.items())
    places = [list(template.outputs).index(key) for key in description.outputs]
    return _source(description, template.reference, arguments, places, len(template.outputs))


def _source(
    description: Description, reference: Callable[..., Any], arguments: list[str], places: list[int], results: int
) -> str:
    pairs = zip(places, description.outputs.values(), strict=True)
    returned = ", ".join(
        _result_text(f"_result[{place}]" if results > 1 else "_result", field) for place, field in pairs
    )
    lines = "".join(f"        {argument},\n" for argument in arguments)
    return (
        f"{self_contained(reference)}\n\n_definition = {reference.__name__}\n\n\n@torch.no_grad()\n"
        f"def run({', '.join(description.inputs)}):\n    _result = _definition(\n{lines}    )\n    return {returned}\n"
    )
