"""The scalar arguments of FlashInfer's attention calls: what they mean here, and which are refused."""

import functools
from numbers import Integral, Real
from typing import NamedTuple

import torch

from fi_attention.gqa import MAX_HEAD_SIZE
from fi_core.checks import FLOATS

DType = torch.dtype | str | None

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Besides None, the value with which an unimplemented option asks for nothing.
_OFF: dict[str, object] = {
    "args": (),
    "batch_invariant": False,
    "disable_split_kv": False,
    "fixed_split_size": -1,
    "logits_soft_cap": 0,
    "pos_encoding_mode": "NONE",
    "token_pos_in_items_len": 0,
    "window_left": -1,
    "window_right": 0,
}


def refuse_unimplemented(**options: object) -> None:
    """Raise unless every option is off: each would change the result, so none may be ignored."""
    for name, value in options.items():
        if value is not None and (name not in _OFF or value != _OFF[name]):
            got = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise NotImplementedError(f"{name} is {got}, but only {_OFF.get(name)!r} is implemented")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")


def as_float(name: str, value: object) -> float:
    if not isinstance(value, (float, Real)):  # float first: it is ten times faster to test
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a float")
    return float(value)


def as_count(name: str, value: object) -> int:
    if not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an int")
    if (count := int(value)) < 1:
        raise ValueError(f"{name} is {value}, but must be at least 1")
    return count


def _as_dtype(name: str, value: DType, default: torch.dtype) -> torch.dtype:
    dtype = default if value is None else getattr(torch, value, None) if isinstance(value, str) else value
    if dtype in _FP8:
        raise NotImplementedError(f"{name} is {dtype}, but FP8 attention is not implemented")
    if dtype not in FLOATS:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(str, FLOATS))}, or its name")
    return dtype


class Operands(NamedTuple):
    """What a plan expects of q, k and v. Shapes are token-major and leave out the first axis."""

    dtype: torch.dtype
    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]


@functools.lru_cache(typed=True)  # an engine repeats these arguments at every step
def planned_operands(
    q_data_type: DType, kv_data_type: DType, o_data_type: DType, num_qo_heads: int, num_kv_heads: int, **sizes: int
) -> Operands:
    """`sizes` holds `head_dim`, or `head_dim_qk` and `head_dim_vo`; and `page_size` if the cache is paged."""
    dtype = _as_dtype("q_data_type", q_data_type, torch.float16)
    if (kv_dtype := _as_dtype("kv_data_type", kv_data_type, dtype)) != dtype:
        raise ValueError(f"kv_data_type is {kv_dtype}, but must equal q_data_type, {dtype}")
    if (out_dtype := _as_dtype("o_data_type", o_data_type, dtype)) != dtype:
        raise NotImplementedError(f"o_data_type is {out_dtype}, but only q_data_type, {dtype}, is implemented")

    heads, kv_heads = as_count("num_qo_heads", num_qo_heads), as_count("num_kv_heads", num_kv_heads)
    if heads % kv_heads:
        raise ValueError(f"num_qo_heads is {heads}, but must be a multiple of num_kv_heads, {kv_heads}")
    sizes = {name: as_count(name, size) for name, size in sizes.items()}
    page = (sizes.pop("page_size"),) if "page_size" in sizes else ()
    for name, size in sizes.items():
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"{name} is {size}, but must be at most {MAX_HEAD_SIZE}")
    qk_size, v_size = (sizes["head_dim"],) * 2 if "head_dim" in sizes else (sizes["head_dim_qk"], sizes["head_dim_vo"])
    return Operands(dtype, (heads, qk_size), (*page, kv_heads, qk_size), (*page, kv_heads, v_size))
