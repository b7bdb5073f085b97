"""Turns a definition's inputs back into a call of the installed operator. Executes nothing from the definition."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from fi_core import OPERATORS, Call, Operator
from fi_trace import dtypes, plugins
from fi_trace.description import template_of
from fi_trace.schema import EXTENSION, Json, Node, shape_of


class BoundCall(NamedTuple):
    operator: Operator
    arguments: list[Any]
    outputs: dict[str, torch.Tensor]  # views of the arguments, as the definition declares them

    def run(self) -> None:
        self.operator(*self.arguments)


def operator_of(definition: Json) -> Operator:
    plugins.templates()
    binding = Node(definition)[EXTENSION]
    name = binding["operator"]
    operator = OPERATORS[name.require(name.value in OPERATORS, "no installed package has that operator")]
    for key, argument in binding["arguments"].members().items():
        argument.require(key in operator.parameters, f"the installed {operator.name} has no such argument; upgrade it")
    return operator


def bind(definition: Json, inputs: dict[str, Any], unused_outputs: Collection[str] = ()) -> BoundCall:
    """Makes the outputs. An input that the operator overwrites is copied first."""
    operator, declared = operator_of(definition), definition["inputs"]
    tensors = {key: value for key, value in inputs.items() if declared[key]["shape"] is not None}
    axes = {
        name: size for key, x in tensors.items() for name, size in zip(declared[key]["shape"], x.shape, strict=True)
    }
    arguments, outputs, sources = dict.fromkeys(operator.parameters), {}, definition[EXTENSION]["arguments"]
    for name, source in sources.items():
        if "input" in source:
            value = inputs[source["input"]].clone() if name in operator.writes else inputs[source["input"]]
        elif "ones_between" in source:
            value = torch.ones_like(inputs[source["ones_between"]][1:])
        elif "output" in source and source["output"] not in unused_outputs:
            declaration = definition["outputs"][source["output"]]
            shape, dtype = shape_of(definition, declaration, axes), dtypes.named(declaration["dtype"])
            value = next(iter(tensors.values())).new_empty(shape, dtype=dtype)
        else:
            arguments[name] = dtypes.named(source["dtype"]) if "dtype" in source else source.get("value")
            continue
        if "output" in source:
            outputs[source["output"]] = value
        if "view" in source:
            value = value.view(dtypes.named(source["view"]))
        arguments[name] = value.transpose(*source["transpose"]) if "transpose" in source else value
    if (gained := arguments.keys() - sources.keys()) and (template := template_of(Call(operator, arguments))):
        # The definition is older than these arguments. The values that add no suffix to its name keep its meaning.
        arguments |= {name: template.fixed.get(name, template.defaults.get(name)) for name in gained}
    in_order = {key: outputs[key] for key in definition["outputs"] if key in outputs}
    return BoundCall(operator, list(arguments.values()), in_order)


def installed_kernel(definition: Json) -> Callable[..., Any]:
    """The installed operator as a function like the definition's `run`: it takes the inputs and returns the outputs."""

    def run(*inputs: Any) -> Any:
        call = bind(definition, dict(zip(definition["inputs"], inputs, strict=True)))
        call.run()
        outputs = tuple(call.outputs.values())
        return outputs if len(outputs) > 1 else outputs[0]

    return run
