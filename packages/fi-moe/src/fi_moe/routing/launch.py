"""A warp for each token."""

import functools

import torch
from torch import Tensor

from fi_core import Gpu, Spec, view
from fi_core.checks import MAX_HELD, check_size
from fi_core.jit.spec import Argument
from fi_core.sizes import ceil_div, next_power_of_2
from fi_moe.routing.reference import BIASED, formula_of

_WARP = 32
_TOKENS = 4  # in a block, so that a long input starts fewer blocks
_SPARE_BITS = 13  # that are zero in any 16-bit float, once it is fp32


@functools.cache
def _choose(
    arch: int,
    experts: int,
    method: str,
    top_k: int,
    groups: int,
    kept_groups: int,
    normalize: bool,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    weights_dtype: torch.dtype,
    replays: bool,
) -> tuple[Spec, int]:
    """The kernel, and the tokens in each of its blocks."""
    check_size("logits", experts, "experts", MAX_HELD)
    if kept_groups == groups:
        groups = kept_groups = 1
    lanes, slots = (max(next_power_of_2(count), _WARP) for count in (groups, top_k))
    group_lanes = lanes // next_power_of_2(groups)
    tokens = _TOKENS if lanes == slots == _WARP else 1  # Triton would spread a wider row over the warps
    arguments: dict[str, Argument] = dict(
        logits=view(dtype, None, experts, aligned=False),
        bias=view(bias_dtype, experts, aligned=False) if bias_dtype else None,
        ids=view(torch.int32, None, top_k, aligned=False),
        weights=view(weights_dtype, None, top_k, aligned=False),
        replay=view(torch.int16, None, top_k, aligned=False) if replays else None,
        scale="float32",
    )
    constants: dict[str, int | str] = dict(
        FORMULA=formula_of(method, normalize),
        BIASED=method in BIASED,
        SHORT=method not in BIASED and dtype.itemsize == 2 and experts <= 1 << _SPARE_BITS,
        GROUPS=groups,
        KEPT_GROUPS=kept_groups,
        DEPTH=next_power_of_2(ceil_div(experts // groups, group_lanes)),
        TOKENS=tokens,
        LANES=lanes,
        GROUP_LANES=group_lanes,
        SLOTS=slots,
    )
    kernel = "fi_moe.routing.kernels.route:route"
    return Spec(kernel, arch, arguments, constants, dict(num_warps=tokens)), tokens


def route(
    gpu: Gpu,
    logits: Tensor,
    bias: Tensor | None,
    method: str,
    top_k: int,
    groups: int,
    kept_groups: int,
    scale: float,
    normalize: bool,
    ids: Tensor,
    weights: Tensor,
    replay: Tensor | None,
    weights_dtype: torch.dtype,
) -> None:
    tokens, experts = logits.shape
    if tokens:
        spec, step = _choose(
            gpu.card.arch, experts, method, top_k, groups, kept_groups, normalize, logits.dtype,
            None if bias is None else bias.dtype, weights_dtype, replay is not None,
        )  # fmt: skip
        gpu.launch(spec, (ceil_div(tokens, step), 1, 1), logits, bias, ids, weights, replay, scale)
