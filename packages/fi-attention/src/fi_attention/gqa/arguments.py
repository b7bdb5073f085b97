"""The checks that every form of attention shares."""

import torch
from torch import Tensor

from fi_core.callers import with_origin
from fi_core.checks import FLOATS, FP8S, check_or_allocate, check_shape, one_element

ROW_DTYPES = (*FLOATS, torch.float8_e4m3fn)  # of q and out
CACHE_DTYPES = {dtype: FP8S if dtype in FP8S else (dtype, *FP8S) for dtype in ROW_DTYPES}  # by the dtype of q


def check_rows(
    q: Tensor,
    shape: tuple[int, int, int],
    sharing_requests: int | None,
    sinks: Tensor | None,
    scale: float | Tensor,
    out_scale: float | Tensor,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    lse: Tensor | None,
    return_lse: bool,
) -> tuple[float, float, Tensor | None, Tensor | None, Tensor, torch.dtype | None, Tensor | None]:
    """Check what makes an output of `shape`, whose rows `sharing_requests` share equally unless that is None.

    Returns an operator's `scale`, `out_scale`, `device_scale`, `device_out_scale`, `out`, `out_dtype` and `lse`.
    """
    (tokens, heads, _), dtype = shape, q.dtype
    if sharing_requests is not None and (tokens % sharing_requests if sharing_requests else tokens):
        raise ValueError(
            f"{with_origin('q', q)} has {tokens} rows, but with no q_indptr "
            f"it needs the same number for each of {sharing_requests}"
        )
    if sinks is not None:
        check_shape("sinks", sinks, (torch.float32,), (heads,))
    device_scale = device_out_scale = None
    if not isinstance(scale, float) and isinstance(scale, Tensor):  # the first test is the quicker
        device_scale, scale = one_element("scale", scale), 1.0
    if not isinstance(out_scale, float) and isinstance(out_scale, Tensor):
        device_out_scale, out_scale = one_element("out_scale", out_scale), 1.0

    if out_dtype is None:
        out_dtype = dtype if out is None else getattr(out, "dtype", dtype)
    if out_dtype not in ROW_DTYPES:
        raise ValueError(f"out has dtype {out_dtype}, but needs {' or '.join(map(str, ROW_DTYPES))}")
    out = check_or_allocate("out", out, out_dtype, shape, q)
    if return_lse or lse is not None:
        lse = check_or_allocate("lse", lse, torch.float32, (tokens, heads), q)
    return scale, out_scale, device_scale, device_out_scale, out, None if out_dtype is dtype else out_dtype, lse
