"""The experts of a layer, on tokens that are already routed."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_core import Operator, public
from fi_core.checks import FLOATS, INDICES, check_or_allocate, check_shape, check_tensor
from fi_core.formats import BYTE_SCALE_FORMATS
from fi_core.memory import allocate
from fi_gemm import Quantized
from fi_moe.experts import launch, reference
from fi_moe.experts.weights import Experts
from fi_moe.routing import Routing

_experts = Operator("experts", reference=reference.experts, launcher=launch.experts, writes=["out", "slot_rows"])

_IDS = (*INDICES, torch.int16)
# For each format of weights, the formats that quantised hidden states may have.
_HIDDEN_FORMATS: dict[str | None, tuple[str, ...]] = {
    None: (),
    "fp8": ("fp8",),
    **dict.fromkeys(reference.FP8_BLOCKS, ("fp8_1x128",)),
    **dict.fromkeys(BYTE_SCALE_FORMATS, BYTE_SCALE_FORMATS),
}


class ExpertRows(NamedTuple):
    """Slot `j` of token `t` has its unweighted result in `rows[slot_rows[t, j]]`, or -1 if its expert is not local."""

    rows: Tensor
    slot_rows: Tensor


class Hidden(NamedTuple):
    """Checked hidden states, in the operators' order."""

    data: Tensor
    scales: Tensor | None = None
    factor: Tensor | None = None
    format: str | None = None
    layout: str | None = None


@public
def moe(
    hidden: Tensor | Quantized,
    routing: Routing | tuple[Tensor, Tensor],
    experts: Experts,
    *,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Return the weighted sum of each token's experts, for `hidden [tokens, H]`. Ids that are not local add nothing.

    The result has the dtype of `out`, or of `hidden`, or is bf16 if that is quantised. `out` may be `hidden`.
    """
    states = check_hidden(hidden, experts)
    ids, weights = check_routing(routing, states)
    out = make_sum(states, experts, out)
    run_experts(states, ids, weights, experts, out, None, False, batch_invariant)
    return out


@public
def expert_rows(
    hidden: Tensor | Quantized,
    routing: Routing | tuple[Tensor, Tensor],
    experts: Experts,
    *,
    batch_invariant: bool = False,
) -> ExpertRows:
    """`moe` without its weighted sum. `rows` is `[tokens * top_k, H]`, and a row that no slot names holds anything."""
    states = check_hidden(hidden, experts)
    ids, weights = check_routing(routing, states)
    result = make_rows(states, experts, ids.shape[1])
    run_experts(states, ids, weights, experts, *result, False, batch_invariant)
    return result


def run_experts(
    hidden: Hidden,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    out: Tensor,
    slot_rows: Tensor | None = None,
    weights_on_input: bool = False,
    batch_invariant: bool = False,
) -> None:
    """Fill `out` from `make_sum`, or `out` and `slot_rows` from `make_rows`."""
    is_summed = slot_rows is None
    _experts(
        *hidden, ids, weights, *experts.operands, out, slot_rows, out.dtype, is_summed, weights_on_input,
        batch_invariant, experts.total_experts,
    )  # fmt: skip


def check_hidden(hidden: Tensor | Quantized, experts: Experts, name: str = "hidden") -> Hidden:
    if not isinstance(experts, Experts):
        raise TypeError(f"experts is a {type(experts).__name__}, but must come from prepare_experts")
    if isinstance(hidden, Quantized):
        shape, states = hidden.shape, _check_quantized(name, hidden, experts.format)
    else:
        dtypes = FLOATS if experts.format else (experts.operands.w1.dtype,)
        shape, states = check_tensor(name, hidden, dtypes), Hidden(hidden)
    if len(shape) != 2 or shape[1] != experts.hidden_size:
        raise ValueError(f"{name} has shape {tuple(shape)}, but needs (tokens, {experts.hidden_size})")
    return states


def _check_quantized(name: str, hidden: Quantized, w_format: str | None) -> Hidden:
    if hidden.format not in _HIDDEN_FORMATS[w_format]:
        needed = " or ".join(("a plain tensor", *_HIDDEN_FORMATS[w_format]))
        raise ValueError(f"{name} is {hidden.format}, but {w_format or 'plain'} weights need {needed}")
    if hidden.layout == "128x4_groups":
        raise ValueError(f"{name} has the layout 128x4_groups, but needs linear, 128x4 or 8x4")
    factor = hidden.factor
    if factor is not None:
        if factor.numel() != 1:
            raise ValueError(f"{name} has a factor of shape {tuple(factor.shape)}, but needs one element")
        factor = factor if factor.ndim == 1 else factor.view(1)
    layout = None if hidden.layout == "linear" else hidden.layout
    return Hidden(hidden.data, hidden.scales, factor, hidden.format, layout)


def check_routing(
    routing: tuple[Tensor, Tensor], hidden: Hidden, names: tuple[str, str] = ("routing.ids", "routing.weights")
) -> tuple[Tensor, Tensor]:
    if not isinstance(routing, (tuple, list)) or len(routing) != 2:
        raise TypeError(f"routing is a {type(routing).__name__}, but must be a Routing or a pair (ids, weights)")
    ids, weights = routing
    shape, tokens = check_tensor(names[0], ids, _IDS), hidden.data.shape[0]
    if len(shape) != 2 or shape[0] != tokens or shape[1] == 0:
        raise ValueError(f"{names[0]} has shape {tuple(shape)}, but needs {tokens} rows of at least one id")
    check_shape(names[1], weights, FLOATS, shape)
    return ids, weights


def make_sum(
    hidden: Hidden, experts: Experts, out: Tensor | None, dtype: torch.dtype | None = None, name: str = "out"
) -> Tensor:
    """`out`, checked, or a new tensor."""
    if dtype is None and out is not None:
        check_tensor(name, out, FLOATS)
        dtype = out.dtype
    shape = hidden.data.shape[0], experts.hidden_size
    return check_or_allocate(name, out, dtype or _usual_dtype(hidden), shape, hidden.data)


def make_rows(hidden: Hidden, experts: Experts, top_k: int, dtype: torch.dtype | None = None) -> ExpertRows:
    data, tokens = hidden.data, hidden.data.shape[0]
    rows = allocate(data, (tokens * top_k, experts.hidden_size), dtype or _usual_dtype(hidden))
    return ExpertRows(rows, allocate(data, (tokens, top_k), torch.int32))


def _usual_dtype(hidden: Hidden) -> torch.dtype:
    return hidden.data.dtype if hidden.format is None else torch.bfloat16
