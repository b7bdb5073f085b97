from collections.abc import Callable
from functools import partial

import torch

from fi_core.formats import dequantize_blocks, quantize_blocks, shuffled_rows, to_fp8
from fi_gemm.parts import grouped_matmul

FP8_BLOCKS = ("fp8_1x128", "fp8_128x128")


def inner_formats(hidden_format: str | None, w_format: str | None) -> tuple[str | None, str | None]:
    """What the inputs of the two products are quantised to. None leaves one as it is.

    The intermediate is rounded to the output's dtype first. "fp8" is a saturating cast to e4m3.
    """
    if w_format in FP8_BLOCKS:
        return None if hidden_format else "fp8_1x128", "fp8_1x128"
    return None, "fp8" if hidden_format == "fp8" else None


def _round_to(x: torch.Tensor, format: str | None, dtype: torch.dtype) -> torch.Tensor:
    if format is None:
        return x
    if format == "fp8":
        return to_fp8(x.to(dtype), torch.float8_e4m3fn).float()
    return dequantize_blocks(*quantize_blocks(x.to(dtype), format), format)


def _unshuffle(y: torch.Tensor, order: str | None) -> torch.Tensor:
    if order not in ("shuffled", "shuffled_64"):
        return y
    return y[:, shuffled_rows(y.shape[1], 128 if order == "shuffled" else 64, y.device).argsort()]


def _up_and_gate(y: torch.Tensor, pairing: str) -> tuple[torch.Tensor, torch.Tensor]:
    run = {"up_1": 1, "up_32": 32}.get(pairing, y.shape[1] // 2)
    first, second = (x.flatten(1) for x in y.reshape(len(y), y.shape[1] // (2 * run), 2, run).unbind(2))
    return (second, first) if pairing == "gate_first" else (first, second)


def _row_by_row(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """The last bit of PyTorch's result depends on an element's place in the tensor."""
    return torch.cat([function(row.clone(memory_format=torch.contiguous_format)) for row in torch.split(x, 1)])


def _nonlinearity(gate: torch.Tensor, activation: str, alpha: torch.Tensor | float) -> torch.Tensor:
    if activation == "relu2":
        return gate.relu().square()
    if activation == "silu":
        return gate * _row_by_row(torch.sigmoid, alpha * gate)
    return _row_by_row(partial(torch.nn.functional.gelu, approximate="none" if activation == "gelu" else "tanh"), gate)


def experts(
    hidden: torch.Tensor,
    hidden_scales: torch.Tensor | None,
    hidden_factor: torch.Tensor | None,
    hidden_format: str | None,
    hidden_layout: str | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    w1: torch.Tensor,
    w1_scales: torch.Tensor | None,
    w1_factor: torch.Tensor | None,
    b1: torch.Tensor | None,
    w2: torch.Tensor,
    w2_scales: torch.Tensor | None,
    w2_factor: torch.Tensor | None,
    b2: torch.Tensor | None,
    alpha: torch.Tensor | None,
    beta: torch.Tensor | None,
    limit: torch.Tensor | None,
    gate_factor: torch.Tensor | None,
    mid_factor: torch.Tensor | None,
    out_factor: torch.Tensor | None,
    w_format: str | None,
    w1_layout: str | None,
    w2_layout: str | None,
    w1_order: str | None,
    w2_order: str | None,
    pairing: str,
    activation: str,
    first_expert: int,
    out_dtype: torch.dtype,
    is_summed: bool,
    weights_on_input: bool,
    batch_invariant: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the weighted sum or the unweighted rows, and each slot's row."""
    (tokens, top_k), count = ids.shape, len(w1)
    local = ids.long().flatten() - first_expert
    owners, slots = local.where((local >= 0) & (local < count), count).sort(stable=True)
    indptr = torch.searchsorted(owners, torch.arange(count + 1, device=ids.device))
    owners, slots = owners[: indptr[-1]], slots[: indptr[-1]]

    def by_row(numbers: torch.Tensor | None, default: float) -> torch.Tensor:
        numbers = torch.full((1,), default, device=ids.device) if numbers is None else numbers
        return numbers.expand(count)[owners, None]

    def multiply(
        x: torch.Tensor, w: torch.Tensor, *extras: torch.Tensor | None, layout: str | None, order: str | None
    ) -> torch.Tensor:
        (scales, factor, bias), packing = extras, order if order == "packed" else None
        y = grouped_matmul(
            x, w, x.new_empty(len(x), w.shape[-2]), None, scales, None, factor, bias, indptr, None, None, None,
            w_format, None, layout, packing, None, batch_invariant,
        )  # fmt: skip
        return _unshuffle(y, order)

    x_format, mid_format = inner_formats(hidden_format, w_format)
    if hidden_format is None:
        x = _round_to(hidden.float(), x_format, torch.float32)
    else:
        x = dequantize_blocks(hidden, hidden_scales, hidden_format, hidden_layout or "linear")
    x = x if hidden_factor is None else x * hidden_factor
    x = x * weights.float() if weights_on_input else x

    y = multiply(x[slots // top_k], w1, w1_scales, w1_factor, b1, layout=w1_layout, order=w1_order)
    up, gate = (None, y) if activation == "relu2" else _up_and_gate(y, pairing)
    most = by_row(limit, torch.inf)
    mid = _nonlinearity(by_row(gate_factor, 1.0) * gate.clamp(max=most), activation, by_row(alpha, 1.0))
    mid = mid if up is None else mid * (up.clamp(-most, most) + by_row(beta, 0.0))
    mid = _round_to(mid * by_row(mid_factor, 1.0), mid_format, out_dtype)
    y = multiply(mid, w2, w2_scales, w2_factor, b2, layout=w2_layout, order=w2_order) * by_row(out_factor, 1.0)

    slot_rows = torch.full_like(local, -1).index_put((slots,), torch.arange(len(slots), device=ids.device))
    rows, slot_rows = torch.nn.functional.pad(y, (0, 0, 0, len(local) - len(y))), slot_rows.view(tokens, top_k)
    if not is_summed:
        return rows.to(out_dtype), slot_rows.int()
    total = y.new_zeros(tokens, y.shape[1])
    for row, weight in zip(slot_rows.T, weights.T.float(), strict=True):
        total += (rows[row] if weights_on_input else rows[row] * weight[:, None]).where(row[:, None] >= 0, 0)
    return total.to(out_dtype), slot_rows.int()
