"""The routing methods, and the checks of their settings."""

import enum
from numbers import Integral, Real
from typing import NamedTuple

from torch import Tensor

from fi_core.checks import FLOATS, check_integer, check_shape, check_tensor
from fi_moe.routing.reference import BIASED


class RoutingMethodType(enum.IntEnum):
    """FlashInfer's numbers for the ways to choose and weight experts."""

    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10
    LogitBiasSigmoidRenorm = 11
    LogitBiasSigmoid = 12


# In the order of their numbers.
METHODS = (
    "softmax", "renormalize", "deepseek_v3", "llama4", "renormalize_naive", "top_k", "sigmoid_renormalize", "minimax2",
    "sigmoid", "top_k_sigmoid",
)  # fmt: skip


class Router(NamedTuple):
    """Checked arguments, in the operators' order. What the method has no use for holds its default."""

    logits: Tensor
    bias: Tensor | None
    method: str
    top_k: int
    groups: int
    kept_groups: int
    scale: float
    normalize: bool


class Names(NamedTuple):
    """What errors call the arguments."""

    logits: str = "logits"
    top_k: str = "top_k"
    method: str = "method"
    bias: str = "bias"
    groups: str = "groups"
    kept_groups: str = "kept_groups"
    scale: str = "scale"


def check_router(
    logits: Tensor,
    top_k: int,
    method: str | int,
    bias: Tensor | None = None,
    groups: int | None = None,
    kept_groups: int | None = None,
    scale: float | None = None,
    normalize: bool = True,
    names: Names = Names(),  # noqa: B008  # immutable
) -> Router:
    """Drops the settings that the method has no use for, as FlashInfer does."""
    _, experts = check_tensor(names.logits, logits, FLOATS, 2)
    method = _name_of(names.method, method)
    if method == "deepseek_v3" and groups is not None and check_integer(names.groups, groups, 0) > 1:
        if experts % groups or experts < 2 * groups:
            raise ValueError(f"{names.groups} is {groups}, but must split {experts} experts evenly, at least 2 to each")
        groups, kept_groups = int(groups), check_integer(names.kept_groups, kept_groups, 1, groups)
    else:
        groups = kept_groups = 1
    keepable = experts // groups * kept_groups
    top_k = check_integer(names.top_k, top_k, 1, min(keepable, 1) if method == "llama4" else keepable)
    if method not in BIASED:
        return Router(logits, None, method, top_k, 1, 1, 1.0, bool(normalize) or method != "sigmoid_renormalize")
    if bias is not None:
        check_shape(names.bias, bias, FLOATS, (experts,))
    if not (scale is None or isinstance(scale, (float, Real))):
        raise TypeError(f"{names.scale} is a {type(scale).__name__}, but must be a float")
    return Router(logits, bias, method, top_k, groups, kept_groups, 1.0 if scale is None else float(scale), True)


def _name_of(name: str, method: str | int) -> str:
    if isinstance(method, str):
        if method in METHODS:
            return method
    elif isinstance(method, (int, Integral)) and 0 <= int(method) < len(METHODS):
        return METHODS[int(method)]
    elif isinstance(method, Integral) and RoutingMethodType.Unspecified < int(method) < len(RoutingMethodType):
        raise NotImplementedError(f"{name} is {RoutingMethodType(int(method)).name}, which is not implemented")
    raise ValueError(f"{name} is {method!r}, but must be a RoutingMethodType up to 9 or one of {', '.join(METHODS)}")
