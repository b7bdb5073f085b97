"""Templates: how the inputs and outputs of a definition correspond to the arguments of a call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Var:
    """An axis whose size each workload gives. It must be a dimension of some input."""

    description: str = ""


@dataclass(frozen=True)
class Const:
    """An axis whose size is part of the definition, and of its name unless `abbrev` is empty.

    The size is `value`, `extract(arguments)`, the tensors' dimension, or the argument that has the axis's name.
    """

    description: str = ""
    abbrev: str | None = None
    value: int | None = None
    _: KW_ONLY
    extract: Callable[[Mapping[str, Any]], int] | None = None


@dataclass(frozen=True)
class Tensor:
    """A tensor input or output: the argument `param`, by default the one with the same name."""

    dim_names: Sequence[str]
    _: KW_ONLY
    param: str | None = None
    tuple_idx: int | None = None  # picks from a pair, or from axis 1 of a stacked pair
    transpose: tuple[int, int] | None = None  # two axes of the argument that `dim_names` has swapped
    dtype: str | None = None  # the usual one; another gives the name a suffix
    dtype_from: str | None = None  # for an output: an input, or an argument that is a dtype
    optional: bool = False  # left out when the argument is None; otherwise its name becomes a suffix
    save: bool | None = None  # whether every workload stores its values; by default, if they are int32 or int64
    in_canonical: bool = True  # False for an output that the definition whose name has no suffix lacks
    description: str = ""


@dataclass(frozen=True)
class Scalar:
    """A Python number or bool, which each workload gives."""

    dtype: str = "float32"
    _: KW_ONLY
    param: str | None = None
    optional: bool = False
    description: str = ""


@dataclass(frozen=True)
class OnesBetween:
    """A value for `fixed`: a tensor with a 1 for each span of the input `indptr`."""

    indptr: str


@dataclass(frozen=True)
class TraceTemplate:
    """Describes the calls of an operator, or of a function under `flashinfer_api`.

    Axes that no tensor of a call has are left out, along with the constraints that name them. A setting that is no
    input is written into `run`, and into the name unless it equals its entry in `defaults`. `fixed` replaces arguments
    that cannot change the result, or that the name already implies.

    A stored definition that is older than an argument is replayed with that argument's entry in `fixed` or `defaults`,
    or else None. To choose the template for that, a dispatch callable is given None in its place.

    `judges` are for outputs that jump when the last bits of a sum change. In a replay, each takes the output, the
    reference's and the operator's arguments, and returns the error over what is allowed.
    """

    op_type: str
    axes: Mapping[str, Var | Const]
    inputs: Mapping[str, Tensor | Scalar]
    outputs: Mapping[str, Tensor]
    _: KW_ONLY
    name_prefix: str | None = None
    name_suffixes: Sequence[str] = ()
    reference: Callable[..., Any] | None = None  # a function's; an operator brings its own
    check: Callable[..., Any] | None = None
    init: Callable[..., Any] | None = None
    defaults: Mapping[str, object] = field(default_factory=dict)
    fixed: Mapping[str, object] = field(default_factory=dict)
    judges: Mapping[str, Callable[[Any, Any, Mapping[str, Any]], float]] = field(default_factory=dict)
    constraints: Sequence[str] = ()
    tags: Sequence[str] = ()
    description: str = ""

    def __post_init__(self) -> None:
        if shared := self.inputs.keys() & self.outputs.keys():
            raise ValueError(
                f"{min(shared)} is both an input and an output, but an in-place result needs a second name"
            )
        for key, spec in {**self.inputs, **self.outputs}.items():
            if isinstance(spec, Tensor) and (unknown := [dim for dim in spec.dim_names if dim not in self.axes]):
                raise ValueError(f"{key} has the dimension {unknown[0]!r}, but axes has only {', '.join(self.axes)}")


# A dispatch callable gets the call's arguments by keyword. None means that the call has no definition.
Dispatch = Callable[..., TraceTemplate | None]
