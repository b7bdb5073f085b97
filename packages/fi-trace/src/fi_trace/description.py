"""One call, read through its template: its name, sizes and tensors. Nothing here reads a tensor's values."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch

from fi_core import Call, Operator
from fi_trace import dtypes, naming, plugins
from fi_trace.schema import check_name
from fi_trace.template import Const, Scalar, Tensor, TraceTemplate

Arguments = Mapping[str, Any]


class Field(NamedTuple):
    """An input or an output of a call."""

    spec: Tensor | Scalar
    param: str
    dtype: torch.dtype  # the real one, which the format may lack

    def value(self, arguments: Arguments) -> Any:
        """As the definition declares it. A tensor is a view of the argument."""
        value = _pick(self.spec, arguments.get(self.param))
        if not isinstance(value, torch.Tensor):
            return _plain(value)
        return value.detach().view(dtypes.named(dtypes.declared(self.dtype)))


def as_tuple(result: Any) -> tuple[Any, ...]:
    """What a `run` or a solution returned, with one value for each output."""
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _plain(value: Any) -> Any:
    """A NumPy number as Python's."""
    return value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value


def _pick(spec: Tensor | Scalar, value: Any) -> Any:
    if value is None or isinstance(spec, Scalar):
        return value
    if spec.tuple_idx is not None:
        value = value.select(1, spec.tuple_idx) if isinstance(value, torch.Tensor) else value[spec.tuple_idx]
    return value.transpose(*spec.transpose) if spec.transpose else value


def template_of(call: Call) -> TraceTemplate | None:
    """None for an index helper, or where a dispatch callable declines."""
    operator = call.operator
    if not isinstance(operator, Operator):
        template: Any = operator.template
    elif operator.name in plugins.templates():
        template = plugins.templates()[operator.name]
    else:
        raise ValueError(f"no installed package has a template for {operator.name} in the entry points {plugins.GROUP}")
    return cast(TraceTemplate | None, template(**call.arguments) if callable(template) else template)


def describe(call: Call) -> "Description | None":
    template = template_of(call)
    return None if template is None else Description(template, call)


class Description:
    """Holds none of the call's tensors, and serves every call with the same shapes, dtypes and settings."""

    def __init__(self, template: TraceTemplate, call: Call) -> None:
        self.template, self.operator = template, call.operator
        self.inputs: dict[str, Field] = {}
        self.outputs: dict[str, Field] = {}
        self.sizes: dict[str, int] = {}
        self._suffixes = list(template.name_suffixes)
        self._read_inputs(call.arguments)
        carried = set(self.sizes)
        self._read_outputs(call.arguments)
        self._read_axes(call.arguments, carried)
        self.settings = self._read_settings(call.arguments)

        parts = [template.name_prefix or template.op_type]
        for name, axis in template.axes.items():
            if isinstance(axis, Const) and name in self.sizes and axis.abbrev != "":
                parts.append(f"{axis.abbrev or name}{self.sizes[name]}")
        self.name = check_name("name", naming.join(parts + self._suffixes))
        self.var_sizes = {name: size for name, size in self.sizes.items() if not isinstance(template.axes[name], Const)}
        if not self._suffixes:
            self.outputs = {key: x for key, x in self.outputs.items() if template.outputs[key].in_canonical}

    def input_values(self, arguments: Arguments) -> dict[str, Any]:
        return {key: field.value(arguments) for key, field in self.inputs.items()}

    def output_values(self, arguments: Arguments) -> dict[str, Any]:
        """After the call. An output that it did not ask for is None."""
        values = {key: field.value(arguments) for key, field in self.outputs.items()}
        if (result := arguments.get("return")) is not None:
            values |= dict(zip(self.outputs, as_tuple(result), strict=False))
        return values

    def _read_inputs(self, arguments: Arguments) -> None:
        found = {}
        for key, spec in self.template.inputs.items():
            value = _pick(spec, arguments.get(param := spec.param or key))
            if value is None and spec.optional:
                continue
            if isinstance(spec, Tensor):
                dtype = self._measure(key, spec, value)
                found[key] = dtype, dtypes.named(spec.dtype) if spec.dtype else None
            elif isinstance(value, numbers.Real):
                dtype = dtypes.named(spec.dtype)
            else:
                raise TypeError(f"{param} is a {type(value).__name__}, but the template's Scalar needs a number")
            self.inputs[key] = Field(spec, param, dtype)
            if spec.optional:
                self._suffixes.append(key)
        self._suffixes += naming.dtype_suffixes(found)

    def _read_outputs(self, arguments: Arguments) -> None:
        for key, spec in self.template.outputs.items():
            value = _pick(spec, arguments.get(param := spec.param or key))
            if value is None and spec.optional:
                continue
            usual = self._output_dtype(key, spec, arguments)
            dtype = usual if value is None else self._measure(key, spec, value)
            self.outputs[key] = Field(spec, param, dtype)
            self._suffixes += [key] * spec.optional + [naming.setting_suffix(key, dtype)] * (dtype is not usual)

    def _measure(self, key: str, spec: Tensor, value: object) -> torch.dtype:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{spec.param or key} is a {type(value).__name__}, but the template needs a tensor")
        if value.ndim != len(spec.dim_names):
            raise ValueError(f"{key} has shape {tuple(value.shape)}, but the template needs {list(spec.dim_names)}")
        for name, size in zip(spec.dim_names, value.shape, strict=True):
            if self.sizes.setdefault(name, size) != size:
                raise ValueError(f"{key} has {name} = {size}, but an earlier tensor has {self.sizes[name]}")
        return value.dtype

    def _output_dtype(self, key: str, spec: Tensor, arguments: Arguments) -> torch.dtype:
        source: Any = self.inputs.get(spec.dtype_from or "") or arguments.get(spec.dtype_from or "")
        if source is not None:
            return source if isinstance(source, torch.dtype) else cast(torch.dtype, source.dtype)
        if spec.dtype:
            return dtypes.named(spec.dtype)
        tensors = [(x.spec.dim_names, x.dtype) for x in self.inputs.values() if isinstance(x.spec, Tensor)]
        alike = {dtype for dims, dtype in tensors if list(dims) == list(spec.dim_names)}
        candidates = alike or {dtype for dims, dtype in tensors if set(dims) & set(spec.dim_names)}
        if len(candidates) != 1:
            raise ValueError(f"the inputs do not settle the dtype of {key}, so it needs dtype or dtype_from")
        return candidates.pop()

    def _read_axes(self, arguments: Arguments, carried: set[str]) -> None:
        used = {name for key in self.outputs for name in self.template.outputs[key].dim_names}
        for name, axis in self.template.axes.items():
            if not isinstance(axis, Const):
                if name in used - carried:
                    raise ValueError(f"{name} is a Var that no input has as a dimension; make it a Const")
                continue
            size = axis.extract(arguments) if axis.extract else axis.value
            if size is None:
                size = self.sizes.get(name, arguments.get(name))
            if size is None and name in used:
                raise ValueError(f"{name} is a Const that the call does not settle; give it a value or extract")
            if size is not None and self.sizes.setdefault(name, int(size)) != size:
                raise ValueError(f"{name} is {self.sizes[name]} in the call, but {size} in the template")

    def _read_settings(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments that are neither inputs nor outputs, and so belong to the definition."""
        defaults, is_operator = dict(self.template.defaults), isinstance(self.operator, Operator)
        if not isinstance(self.operator, Operator):
            defaults = self.operator.defaults | defaults
        fields = {field.param for field in (*self.inputs.values(), *self.outputs.values())}
        settings = dict(self.template.fixed)
        for name, value in arguments.items():
            if name in fields or name in settings:
                continue
            if value is None or isinstance(value, (numbers.Real, str, torch.dtype)):
                value = settings[name] = _plain(value)
                if value != defaults.get(name) and name not in self.sizes:
                    self._suffixes.append(naming.setting_suffix(name, value))
            elif is_operator:
                raise ValueError(f"the template of {self.operator.name} has no input or output for {name}")
        return settings
