"""A spec: everything that decides a kernel's machine code, as a frozen value that survives JSON."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

LONG = -2  # a size that may pass 2^31


class View(NamedTuple):
    """A tensor argument. A size of None is read at run time, as 32 bits, and one of `LONG` as 64."""

    dtype: str
    shape: tuple[int | None, ...]
    aligned: bool  # rows are contiguous and start on 16-byte boundaries


def view(dtype: object, *shape: int | None, aligned: bool = True) -> View:
    """Describe a tensor argument by its torch dtype and sizes. Pass `aligned=False` where wide loads gain nothing."""
    return View(str(dtype).removeprefix("torch."), shape, aligned)


# None is an absent argument, which compiles away.
Argument = View | Literal["int32", "int64", "float32"] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """`kernel` is "module:name". It takes `arguments` in order, and `constants` by name at compile time.

    A Triton kernel is a jitted function, and `options` are Triton's (`num_warps`, `num_stages`).
    A CuTe DSL kernel is a class built from the constants; calling it takes the grid, the arguments and a stream.
    """

    kernel: str
    arch: int
    arguments: Mapping[str, Argument]
    constants: Mapping[str, int | float | str] = dataclasses.field(default_factory=dict)
    options: Mapping[str, int] = dataclasses.field(default_factory=dict)
    compiler: Literal["triton", "cute"] = "triton"

    @property
    def module(self) -> str:
        return self.kernel.partition(":")[0]

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]

    @functools.cached_property
    def json(self) -> str:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            fields = json.loads(text)
            arguments = {
                name: View(kind[0], tuple(kind[1]), kind[2]) if isinstance(kind, list) else kind
                for name, kind in fields.pop("arguments").items()
            }
            return cls(arguments=arguments, **fields)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{text.strip()!r} is not the JSON of a spec ({error!r})") from error

    def __hash__(self) -> int:
        return hash(self.json)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self.json == other.json

    @functools.cache  # noqa: B019  # specs live as long as the process anyway
    def without_alignment(self, views: int) -> Self:
        """The same kernel for any address and strides in the arguments whose bits are set in `views`."""
        arguments = {
            name: kind._replace(aligned=False) if isinstance(kind, View) and views >> index & 1 else kind
            for index, (name, kind) in enumerate(self.arguments.items())
        }
        return dataclasses.replace(self, arguments=arguments)


def argument_code(name: str) -> int:
    """The positive int32 by which a kernel names a bad argument in the error record."""
    code = 0
    for byte in name.encode():  # Triton runs this too, and lets it call no library
        code = (257 * code + byte) % (2**31 - 1)
    return code | 1
