"""The format's few dtypes. Any other is declared as the integer of its width, and `run` reinterprets the bits."""

import torch

_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
DECLARABLE: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in (*_FLOATS, "int64", "int32", "int16", "int8", "bool")
} | {"float4_e2m1": torch.float4_e2m1fn_x2}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named(name: object) -> torch.dtype:
    dtype = DECLARABLE.get(str(name)) or getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not the name of a torch dtype")
    return dtype


def declared(dtype: torch.dtype) -> str:
    """Packed FP4 counts as bytes too: its logical shape is not its real one, and the consumer cannot generate it."""
    return name_of(dtype) if name_of(dtype) in DECLARABLE else f"int{8 * dtype.itemsize}"
