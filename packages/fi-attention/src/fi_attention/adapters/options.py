"""The scalar arguments of FlashInfer's attention calls: what they mean here, and which are refused."""

import functools
import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from fi_attention.gqa import MAX_HEAD_SIZE
from fi_attention.gqa.arguments import CACHE_DTYPES, ROW_DTYPES
from fi_core.checks import FLOATS, check_integer, one_element

DType = torch.dtype | str | None
Scale = float | Tensor
Scoring = tuple[bool, int, float, float | None]  # causal, window_left, logits_soft_cap and sm_scale

# Besides None, the value with which an unimplemented option asks for nothing.
_OFF: dict[str, object] = {
    "args": (),
    "batch_invariant": False,
    "chunked_attention_size": 0,
    "cp_rank": 0,
    "cp_world": 1,
    "enable_block_sparse_attention": False,
    "enable_dcp": False,
    "kv_scale_format": "auto",
    "pos_encoding_mode": "NONE",
    "save_softmax_stats": False,
    "skip_softmax_threshold_scale_factor": 0,
    "token_pos_in_items_len": 0,
    "use_fp16_softmax": False,
    "use_profiler": False,
    "uses_shared_paged_kv_idx": True,
    "uses_spcompress": False,
    "window_left": -1,
    "window_right": 0,
}


def refuse_unimplemented(**options: object) -> None:
    """Raise unless every option is off: each would change the result, so none may be ignored."""
    for name, value in options.items():
        if value is not None and (name not in _OFF or value != _OFF[name]):
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise NotImplementedError(f"{name} is {got}, but only {_OFF.get(name)!r} is implemented")


def refuse_rope(pos_encoding_mode: str, rope_scale: float | None, rope_theta: float | None, suffix: str = "") -> None:
    if pos_encoding_mode != "NONE" or rope_scale is not None or rope_theta is not None:
        options = {"pos_encoding_mode": pos_encoding_mode, "rope_scale": rope_scale, "rope_theta": rope_theta}
        refuse_unimplemented(**{name + suffix: value for name, value in options.items() if value != "NONE"})


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")


def as_float(name: str, value: object) -> float:
    if not isinstance(value, (float, Real)):  # float first: it is ten times faster to test
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a float")
    return float(value)


def as_cap(logits_soft_cap: object) -> float:
    """0.0 when there is none."""
    if not 0 <= (cap := 0.0 if logits_soft_cap is None else as_float("logits_soft_cap", logits_soft_cap)) < math.inf:
        raise ValueError(f"logits_soft_cap is {cap}, but must be positive and finite, or 0 or None for no cap")
    return cap


def window_of(window_left: int | None) -> int | None:
    return None if window_left is None or check_integer("window_left", window_left) < 0 else window_left


def product(**scales: Scale | None) -> Scale:
    """Leaves out those that are None. A tensor passes through if it is the only factor that is not 1."""
    number, tensor = 1.0, None
    for name, scale in scales.items():
        if type(scale) is float:  # first, because engines pass floats at every layer
            number *= scale
        elif scale is None:
            continue
        elif not isinstance(scale, Tensor):
            number *= as_float(name, scale)
        else:
            tensor = one_element(name, scale) if tensor is None else tensor * one_element(name, scale)
    return number if tensor is None else tensor if number == 1 else tensor * number


def checked_scoring(causal: bool, window_left: object, logits_soft_cap: object, sm_scale: object) -> Scoring:
    """Check a plan's options for the scores, and return them in their plain form."""
    return (
        bool(causal),
        -1 if window_left is None else check_integer("window_left", window_left),
        as_cap(logits_soft_cap),
        None if sm_scale is None else as_float("sm_scale", sm_scale),
    )


def fixes_splits(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Both of FlashInfer's ways to ask that a request's bits do not depend on its batch."""
    return (fixed_split_size is not None and check_integer("fixed_split_size", fixed_split_size) > 0) or bool(
        disable_split_kv
    )


def as_dtype(name: str, value: DType, default: torch.dtype, choices: tuple[torch.dtype, ...]) -> torch.dtype:
    dtype = default if value is None else getattr(torch, value, None) if isinstance(value, str) else value
    if dtype not in choices:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(str, choices))}, or its name")
    return dtype


class Operands(NamedTuple):
    """What a plan expects of q, k and v. Shapes are token-major and leave out the first axis."""

    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype
    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]


@functools.lru_cache(typed=True)  # an engine repeats these arguments at every step
def planned_operands(
    q_data_type: DType,
    kv_data_type: DType,
    o_data_type: DType,
    num_qo_heads: int | None,
    num_kv_heads: int | None,
    **sizes: int | None,
) -> Operands:
    """`sizes` holds `head_dim`, or `head_dim_qk` and `head_dim_vo`; and `page_size` if the cache is paged."""
    dtype = as_dtype("q_data_type", q_data_type, torch.float16, ROW_DTYPES)
    kv_dtype = as_dtype("kv_data_type", kv_data_type, dtype, CACHE_DTYPES[dtype])
    if o_data_type is None and dtype not in FLOATS:
        raise ValueError(f"q_data_type is {dtype}, but without an o_data_type it must have 16 bits")
    out_dtype = as_dtype("o_data_type", o_data_type, dtype, ROW_DTYPES)

    heads, kv_heads = check_integer("num_qo_heads", num_qo_heads, 1), check_integer("num_kv_heads", num_kv_heads, 1)
    if heads % kv_heads:
        raise ValueError(f"num_qo_heads is {heads}, but must be a multiple of num_kv_heads, {kv_heads}")
    page = (check_integer("page_size", sizes.pop("page_size"), 1),) if "page_size" in sizes else ()
    if sizes.get("head_dim_vo") is None:
        sizes.pop("head_dim_vo", None)
    head_sizes = [check_integer(name, size, 1) for name, size in sizes.items()]
    for name, size in zip(sizes, head_sizes, strict=True):
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"{name} is {size}, but must be at most {MAX_HEAD_SIZE}")
    qk_size, v_size = head_sizes[0], head_sizes[-1]
    return Operands(dtype, kv_dtype, out_dtype, (heads, qk_size), (*page, kv_heads, qk_size), (*page, kv_heads, v_size))
