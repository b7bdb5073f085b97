import torch

from fi_core.formats import FP4_FORMATS, dequantize_blocks, linear_scales, pack_fp4, shuffled_rows, unpack_fp4


def _decode(
    data: torch.Tensor, scales: torch.Tensor | None, format: str | None, layout: str | None = None
) -> torch.Tensor:
    return data.float() if format is None else dequantize_blocks(data, scales, format, layout or "linear")


def _in_linear_layout(
    data: torch.Tensor,
    scales: torch.Tensor | None,
    format: str | None,
    layout: str | None,
    indptr: torch.Tensor | None = None,
) -> torch.Tensor | None:
    if scales is None or format is None or layout is None:
        return scales
    shape = (*data.shape[:-1], data.shape[-1] * (2 if format in FP4_FORMATS else 1))
    return linear_scales(scales, shape, format, layout, indptr)


def _join_blocks(w: torch.Tensor, rank: int) -> torch.Tensor:
    return w.transpose(-3, -2).flatten(-2) if w.ndim > rank else w


def _activate(y: torch.Tensor, activation: str | None) -> torch.Tensor:
    if activation is None:
        return y
    gate, value = y.tensor_split(2, -1)
    if activation == "silu":
        return torch.nn.functional.silu(gate) * value
    return torch.nn.functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * value


def matmul(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scales: torch.Tensor | None,
    w_scales: torch.Tensor | None,
    x_factor: torch.Tensor | None,
    w_factor: torch.Tensor | None,
    bias: torch.Tensor | None,
    x_format: str | None,
    w_format: str | None,
    x_layout: str | None,
    w_layout: str | None,
    w_order: str | None,
    activation: str | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
) -> torch.Tensor:
    """`x [.., M, K]` by `w [.., N, K]`, with or without a leading axis of groups."""
    w = _join_blocks(w, x.ndim)
    if w_order == "packed":
        w = pack_fp4(torch.unflatten(unpack_fp4(w), -1, (w.shape[-1] // 16, 8, 4)).mT.flatten(-3))
    rows, weights = _decode(x, x_scales, x_format, x_layout), _decode(w, w_scales, w_format, w_layout)

    def finish(rows: torch.Tensor) -> torch.Tensor:
        y = rows @ weights.mT
        if w_factor is not None:
            y = y * (w_factor[:, None] if y.ndim == 3 else w_factor)
        if x_factor is not None:
            y = y * (x_factor[:, None, None] if y.ndim == 3 else x_factor)
        if bias is not None:
            y = y + bias.float()[..., None, :]
        if w_order == "shuffled":
            y = y[..., shuffled_rows(y.shape[-1], device=y.device).argsort()]
        return _activate(y, activation).to(out_dtype or x.dtype)

    if batch_invariant:  # PyTorch sums in an order that depends on the number of rows
        return torch.cat(
            [finish(row.clone(memory_format=torch.contiguous_format)) for row in torch.split(rows, 1, -2)], -2
        )
    return finish(rows)


def _bounds(x: torch.Tensor, indptr: torch.Tensor | None, counts: torch.Tensor | None) -> list[tuple[int, int]]:
    rows = x.shape[-2]
    if indptr is not None:
        name, bounds = "indptr", list(zip(indptr[:-1].tolist(), indptr[1:].tolist(), strict=True))
    else:
        name, bounds = "counts", [(0, count) for count in ([rows] * len(x) if counts is None else counts.tolist())]
    for group, (start, end) in enumerate(bounds):
        if not 0 <= start <= end <= rows:
            raise ValueError(f"{name} gives group {group} the rows {start}:{end}, which must lie in 0:{rows}")
    return bounds


def _pick(tensor: torch.Tensor | None, index: int) -> torch.Tensor | None:
    return None if tensor is None else tensor[index]


def _factor_of(factor: torch.Tensor | None, index: int) -> torch.Tensor | None:
    return factor if factor is None or len(factor) == 1 else factor[index : index + 1]


def grouped_matmul(
    x: torch.Tensor,
    w: torch.Tensor,
    out: torch.Tensor,
    x_scales: torch.Tensor | None,
    w_scales: torch.Tensor | None,
    x_factor: torch.Tensor | None,
    w_factor: torch.Tensor | None,
    bias: torch.Tensor | None,
    indptr: torch.Tensor | None,
    counts: torch.Tensor | None,
    weight_ids: torch.Tensor | None,
    x_format: str | None,
    w_format: str | None,
    x_layout: str | None,
    w_layout: str | None,
    w_order: str | None,
    activation: str | None,
    batch_invariant: bool,
) -> torch.Tensor:
    """`out`, with each group's rows replaced by their product with the group's weight."""
    bounds, result = _bounds(x, indptr, counts), out.clone()
    if not any(start < end for start, end in bounds):
        return result
    w = _join_blocks(w, 3)
    w_scales = _in_linear_layout(w, w_scales, w_format, w_layout)
    values = _decode(x, _in_linear_layout(x, x_scales, x_format, x_layout, indptr), x_format)
    for group, (start, end) in enumerate(bounds):
        if start == end:
            continue
        weight = group if weight_ids is None else int(weight_ids[group])
        if not 0 <= weight < len(w):
            raise ValueError(f"weight_ids gives group {group} weight {weight}, but there are {len(w)}")
        rows = (slice(start, end),) if indptr is not None else (group, slice(start, end))
        result[rows] = matmul(
            values[rows], w[weight], None, _pick(w_scales, weight), _factor_of(x_factor, group),
            _factor_of(w_factor, weight), _pick(bias, weight), None, w_format, None, None, w_order, activation,
            out.dtype, batch_invariant,
        )  # fmt: skip
    return result
