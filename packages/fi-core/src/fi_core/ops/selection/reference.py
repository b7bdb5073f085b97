import math

import torch
from torch import Tensor


def descending_order(scores: Tensor) -> Tensor:
    """Each row's columns, from its largest score down. NaN ranks as `-inf`, and equal scores keep their order."""
    ranked = scores.float().nan_to_num(-math.inf, math.inf, -math.inf) + 0.0  # the sum turns -0.0 into 0.0
    return ranked.argsort(dim=1, descending=True, stable=True)


def _refuse(name: str, values: Tensor, is_bad: Tensor, need: str) -> None:
    if is_bad.any():
        raise ValueError(f"{name} is {int(values[is_bad][0])} for row {int(is_bad.nonzero()[0, 0])}, but {need}")


def _slots(page_table: Tensor, rows: Tensor, starts: Tensor, page_size: int, indices: Tensor) -> Tensor:
    height, width = page_table.shape
    _refuse("row_to_batch", rows, (rows < 0) | (rows >= height), f"src_page_table has {height} rows")
    columns, used = starts[:, None] + indices // page_size, indices >= 0
    _refuse("a column of src_page_table", columns, used & ((columns < 0) | (columns >= width)), f"it has {width}")
    pages = page_table[rows[:, None].expand_as(used)[used], columns[used]]
    pages = indices.masked_scatter(used, pages.long())
    slots = (pages * page_size + indices % page_size).where(used, -1)
    is_too_far = (pages.int() != pages) | (slots.int() != slots)
    _refuse("a page of src_page_table", pages, is_too_far, f"with page_size {page_size} its slots must fit int32")
    return slots


def select(
    scores: Tensor,
    starts: Tensor | None,
    lengths: Tensor | None,
    last_wins: bool,
    offsets: Tensor | None,
    page_table: Tensor | None,
    table_rows: Tensor | None,
    table_starts: Tensor | None,
    page_size: int,
    k: int,
    largest_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The selected values, their indices from the row's start, and those after the offsets or the page table."""
    (rows, width), device = scores.shape, scores.device
    zeros = torch.zeros(rows, dtype=torch.int64, device=device)
    starts = zeros if starts is None else starts.long()
    lengths = width - starts if lengths is None else lengths.long()
    _refuse("row_starts", starts, (starts < 0) | (starts > width), f"must be from 0 to {width}")
    _refuse("lengths", lengths, (lengths < 0) | (lengths > width - starts), f"must end within the {width} columns")
    if offsets is not None:
        shifts = offsets.long()
        _refuse("offsets", shifts, (shifts < -(2**31)) | (shifts > 2**31 - lengths), "the row's indices must fit int32")

    # A row's scores move to its front, with the winners of ties first. The padding behind them then loses every tie.
    padded = torch.nn.functional.pad(scores, (0, 1), value=-math.inf)
    places = torch.arange(max(width, k), device=device).expand(rows, -1)
    indices = (lengths[:, None] - 1 - places if last_wins else places).where(places < lengths[:, None], width)

    def scores_at(indices: Tensor) -> Tensor:
        return padded.gather(1, (starts[:, None] + indices).clamp(max=width))

    indices = indices.gather(1, descending_order(scores_at(indices))[:, :k]).sort(1).values
    if largest_first:
        indices = indices.gather(1, descending_order(scores_at(indices)))
    values, indices = scores_at(indices), indices.where(indices < width, -1)

    if page_table is None:
        return values, indices, indices if offsets is None else (indices + offsets[:, None]).where(indices >= 0, -1)
    table_rows = torch.arange(rows, device=device) if table_rows is None else table_rows
    table_starts = zeros if table_starts is None else table_starts
    return values, indices, _slots(page_table, table_rows, table_starts, page_size, indices)
